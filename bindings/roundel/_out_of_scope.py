"""Horovod's names for TensorFlow and Keras that Roundel lacks, and what to do about each."""

_NO_SESSIONS = (
    "is for TF1 sessions, which Roundel does not support. Use broadcast_variables(model.variables, "
    "root_rank), or pass callbacks.BroadcastGlobalVariablesCallback to fit()"
)
_REASONS = {
    "elastic": "is not available: Roundel has elastic state for PyTorch and NumPy only. Save "
    "checkpoints, and start the job again from the newest one",
    "broadcast_global_variables": _NO_SESSIONS,
    "BroadcastGlobalVariablesHook": _NO_SESSIONS,
}


def missing(module: str, name: str) -> AttributeError:
    if name in _REASONS:
        return AttributeError(f"{module}.{name} {_REASONS[name]}")
    return AttributeError(f"module {module!r} has no attribute {name!r}")

"""Collects the tests that only ranks may import, and shares all tests among pytest's workers."""

import ast

import pytest

pytest.register_assert_rewrite("support")

from support import launch  # noqa: E402
from support.ranks import Job, RankItem, job_of  # noqa: E402


def _jobs_with_keras_on(backend):
    # With one thread, a kernel that waited in TensorFlow's executor would deadlock.
    quick = "TF_NUM_INTEROP_THREADS=1 TF_NUM_INTRAOP_THREADS=1 JAX_DISABLE_MOST_OPTIMIZATIONS=1"
    keras = f"KERAS_BACKEND={backend}"
    return [
        Job(2, f"{keras} {quick} ROUNDEL_BUCKET_SIZE=16", name=backend),
        Job(3, f"{keras} TF_NUM_INTEROP_THREADS=4", is_full=True, name=backend),
        Job((2, 1), keras, is_full=True, name=backend),
    ]


def _fastai_job(ranks, **options):
    settings = "MPLBACKEND=agg ROUNDEL_BUCKET_SIZE=64"
    return Job(ranks, settings, has_torch_for_fastai=True, name="fastai", **options)


# Each test in these folders of tests/bindings runs on these jobs, with no decorator. pytest's own
# process cannot import them: Keras has one back end in a process, and fastai patches PyTorch.
RANKS_ONLY = {
    "tensorflow": _jobs_with_keras_on("tensorflow"),
    "jax": _jobs_with_keras_on("jax"),
    "keras": [job for name in ("tensorflow", "jax", "torch") for job in _jobs_with_keras_on(name)],
    "fastai": [_fastai_job(2), _fastai_job(3, is_full=True)],
}


class RanksOnlyModule(pytest.File):
    """A module whose tests are found in its text."""

    def collect(self):
        module = ast.parse(self.path.read_text())
        for node in ast.walk(module):
            is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
            if not (is_function and node.name.startswith("test_")):
                continue
            is_marked = any("pytest." in ast.unparse(one) for one in node.decorator_list)
            if node not in module.body or is_marked:
                raise self.CollectError(f"{node.name} must be at the top level, and have no mark")
            calls = (one for one in node.decorator_list if ast.unparse(one).startswith("first_on("))
            back_ends = [argument.value for call in calls for argument in call.args]
            for job in RANKS_ONLY[self.path.parent.name]:
                if not back_ends or job.name in back_ends or job.is_full:
                    yield RankItem.from_parent(self, function_name=node.name, job=job)


def pytest_pycollect_makemodule(module_path, parent):
    folder = module_path.parent
    if folder.parent == launch.ROOT / "tests/bindings" and folder.name in RANKS_ONLY:
        return RanksOnlyModule.from_parent(parent, path=module_path)
    return None


def _worker_group_of(item):
    """Tests with the same group run one after another, on one of pytest's workers."""
    if job := job_of(item):
        return f"job-{job}"  # they share a launch
    # These two mostly wait. Large groups are started first, so they then overlap the jobs.
    folder = item.path.parent.name
    return folder if folder in ("faults", "launcher") else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_worker_group_of(item)))

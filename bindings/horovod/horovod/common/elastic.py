from roundel._recovery.run import run_fn
from roundel._recovery.state import ObjectState, State

__all__ = ["ObjectState", "State", "run_fn"]

from roundel._horovod.elastic import ObjectState
from roundel._recovery.run import run_fn
from roundel._recovery.state import State

__all__ = ["ObjectState", "State", "run_fn"]

"""Jobs that resume after a failure or a change of hosts. See docs/recovery.md."""

from roundel._recovery.run import run
from roundel._recovery.state import ObjectState, State

__all__ = ["ObjectState", "State", "run"]

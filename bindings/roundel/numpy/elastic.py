"""Elastic training: jobs that resume after a failure or a change of hosts."""

from roundel._recovery.run import run
from roundel._recovery.state import ObjectState, State

__all__ = ["ObjectState", "State", "run"]

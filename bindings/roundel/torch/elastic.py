"""Jobs that resume after a failure or a change of hosts. See docs/recovery.md."""

from roundel._recovery.run import run
from roundel._recovery.state import ObjectState, State
from roundel.torch._recovery.sampler import ElasticSampler
from roundel.torch._recovery.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]

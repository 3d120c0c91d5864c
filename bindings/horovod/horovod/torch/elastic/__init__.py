from horovod.torch.elastic import sampler as sampler
from horovod.torch.elastic import state as state
from roundel._horovod.torch_elastic import ObjectState, TorchState
from roundel.torch.elastic import ElasticSampler, State, run

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]

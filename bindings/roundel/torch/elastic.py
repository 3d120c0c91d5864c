"""Elastic training for PyTorch: jobs that resume after a failure or a change of hosts.

Put what the job must not lose in a `TorchState`, decorate the training function with `run`, and
call `state.commit()` from time to time. After a failure the launcher starts the script again from
the top, and the function resumes from the last commit.

```python
state = hvd.elastic.TorchState(model, optimizer, epoch=0)


@hvd.elastic.run
def train(state):
    while state.epoch < 90:
        train_one_epoch()
        state.epoch += 1
        state.commit()


train(state)
```
"""

from roundel._recovery.run import run
from roundel._recovery.state import ObjectState, State
from roundel.torch._recovery.sampler import ElasticSampler
from roundel.torch._recovery.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]

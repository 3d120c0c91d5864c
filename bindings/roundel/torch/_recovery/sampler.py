"""The sampler of an elastic job, which can resume an epoch on another number of ranks."""

import itertools
import random
from collections.abc import Iterator, Sized

from torch.utils.data import Sampler

from roundel import _basics
from roundel.torch._data.samplers import KeepsOwnEpoch


class ElasticSampler(Sampler[int], KeepsOwnEpoch):
    """A sampler that can resume an epoch part-way, even with a different number of ranks.

    It divides the samples that are left in the epoch among the ranks, and repeats a few if needed
    to give all the same number. Create it after `init()`, and pass it to `TorchState`.

    ```python
    sampler = hvd.elastic.ElasticSampler(dataset)
    loader = DataLoader(dataset, batch_size=32, sampler=sampler)
    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0)
    ...
    for index, batch in enumerate(loader):
        train_step(batch)
        sampler.record_batch(index, 32)
    state.epoch += 1
    sampler.set_epoch(state.epoch)
    ```

    Args:
        dataset: The data set. Only its length is used.
        shuffle: Whether to shuffle the samples, in a new order for each epoch.
        seed: The seed of the shuffle. It must be the same on every rank.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0  # by all ranks, in this epoch
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Start an epoch from its beginning, and forget the recorded batches.

        Call it at the end of each epoch. At the start of one, it would discard the position that a
        restart has just restored.

        Args:
            epoch: The number of the next epoch, which selects the order of the shuffle.
        """
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Record that every rank has trained on one more batch. Call it after each batch.

        Args:
            batch_idx: Ignored. It is accepted for compatibility with Horovod.
            batch_size: The number of samples in one rank's batch.
        """
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        """Return the epoch, and the number of samples that all ranks have processed in it."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        """Continue from a saved position, and divide the remaining samples among the ranks.

        Args:
            state_dict: What `state_dict()` returned.
        """
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Divide the samples that have not been recorded among the job's current ranks."""
        self.rank, self.num_replicas = _basics.rank(), _basics.size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(int(self.seed + self.epoch)).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas
        lacking = self.total_size - len(self.remaining_indices)
        self._pad_with(list(itertools.islice(itertools.cycle(self.remaining_indices), lacking)))

    def _pad_with(self, padding: list[int]) -> None:
        """Set the samples that are repeated to give every rank the same number.

        A resumed epoch gets the saved padding, because reset() would now choose other samples.
        """
        if len(self.remaining_indices) + len(padding) == self.total_size:
            self._padding = padding
            self.indices = (self.remaining_indices + padding)[self.rank :: self.num_replicas]

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return self.num_samples

"""The sampler of an elastic job, which can resume an epoch on another number of ranks."""

import itertools
import random
from collections.abc import Iterator, Sized

from torch.utils.data import Sampler

from roundel import _basics
from roundel.torch._data.samplers import KeepsOwnEpoch


class ElasticSampler(Sampler[int], KeepsOwnEpoch):
    """Shares what is left of an epoch among the ranks, however many there are now.

    Call `record_batch()` after each batch, and `set_epoch()` at the end of each epoch.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0  # by all ranks, in this epoch
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Start that epoch from its beginning."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Note that every rank has been through `batch_size` more samples."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Share out the samples that have not been recorded."""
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
        """Set the padding.

        A resumed epoch is given the saved one, as it would choose other samples.
        """
        if len(self.remaining_indices) + len(padding) == self.total_size:
            self._padding = padding
            self.indices = (self.remaining_indices + padding)[self.rank :: self.num_replicas]

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return self.num_samples

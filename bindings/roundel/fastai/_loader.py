"""This rank's share of one of fastai's loaders, which are not PyTorch's."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from fastai.data.load import DataLoader
from fastai.data.transforms import Normalize

import roundel.torch as hvd
from roundel.torch._data import loader as torch_loader
from roundel.torch._data.dealing import Dealer
from roundel.torch._data.fingerprint import Fingerprint
from roundel.torch._data.order import first_ranks_order
from roundel.torch._data.randomness import shared_randomness
from roundel.torch._data.sameness import first_rank_unlike_0
from roundel.torch._data.samplers import length_of


def shard(loader: Any, is_training: bool) -> Any:
    """Return a loader that yields this rank's share of `loader`. It is collective."""
    if isinstance(loader, DataLoader) and loader.indexed and loader.n is not None:
        return _Shard(loader, is_training)
    if torch_loader.is_sharded(loader):
        return loader
    if isinstance(loader, torch.utils.data.DataLoader):
        return torch_loader.shard(loader, is_training, "interleaved")
    raise TypeError(
        f"this {type(loader).__name__} has no indices, so it cannot be divided among the ranks. "
        "For an iterable data set, give DataLoaders a torch.utils.data.DataLoader"
    )


class _Shard:
    """Wraps a fastai loader, and gives it only this rank's indices in each pass."""

    def __init__(self, loader: Any, is_training: bool) -> None:
        self._loader = loader
        batch_size = loader.bs or 1
        carries_state = hasattr(loader, "seq_len")  # a language model's
        options = is_training, loader.drop_last, carries_state
        self._dealer = Dealer(hvd.rank(), hvd.size(), batch_size, *options)
        samples = getattr(loader, "partial_n", None) or loader.n
        self._count = samples - (samples % batch_size if loader.drop_last else 0)
        if is_training:
            self._dealer.check_enough(samples, "sample(s)", "")
        _check_same_items(loader)
        _share_statistics(loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_loader":  # as while it is being copied
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return self._dealer.steps(self._count)

    def __iter__(self) -> Iterator[Any]:
        attributes = vars(self._loader)
        before = {name: attributes[name] for name in ["get_idxs"] if name in attributes}
        draw = self._loader.get_idxs

        def own_indices() -> list[Any]:
            del attributes["get_idxs"]
            attributes.update(before)
            with shared_randomness():  # a language model's loader shuffles its texts, and not these
                order = list(first_ranks_order(itertools.islice(draw(), self._count)))
            return [index for batch in self._dealer.deal(order) for index in batch]

        attributes["get_idxs"] = own_indices
        if not self._dealer.is_training or hvd.size() == 1:
            yield from self._loader
            return
        own_loading = {name: attributes[name] for name in ["do_item"] if name in attributes}
        attributes["do_item"] = functools.partial(_never_skipped, self._loader.do_item)
        try:
            yield from self._loader
        finally:
            attributes.pop("do_item", None)
            attributes.update(own_loading)


def _never_skipped(load: Callable[[Any], Any], index: Any) -> Any:
    if (item := load(index)) is None:
        raise ValueError(
            f"item {index} was skipped, as by SkipItemException, which would leave the ranks with "
            "different numbers of steps. Take such items out before you make the loaders"
        )
    return item


def _share_statistics(loader: Any) -> None:
    """Give every Normalize() the statistics of rank 0, since each took them from a random batch."""
    for transform in getattr(loader.after_batch, "fs", ()):
        if isinstance(transform, Normalize) and isinstance(transform.mean, torch.Tensor):
            own = transform.mean, transform.std
            firsts = hvd.broadcast_object([one.tolist() for one in own], 0, "Normalize")
            for tensor, values in zip(own, firsts, strict=True):
                tensor.copy_(torch.tensor(values, dtype=tensor.dtype))


def _check_same_items(loader: Any) -> None:
    items = getattr(loader.dataset, "items", loader.dataset)
    own = loader.n, Fingerprint(items).of_rows(length_of(items) or 0)
    if other := first_rank_unlike_0(own, "the items of a loader"):
        raise ValueError(
            f"ranks 0 and {other} have different items in their loaders, so one rank could train "
            "on another's validation data. Give the splitter a seed, as in "
            "RandomSplitter(seed=42)"
        )

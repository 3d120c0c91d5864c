"""The copy of a DataLoader that prepare() returns."""

import contextlib
import copy
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, get_args

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from roundel import _basics
from roundel._objects import allgather_object
from roundel.torch._data.dealing import Dealer
from roundel.torch._data.fingerprint import digest_of_indices
from roundel.torch._data.moving import moved
from roundel.torch._data.order import ShardedSampler, has_plain_batches, refuse_rebuilding
from roundel.torch._data.samplers import samplers_of, shards_itself
from roundel.torch._data.streams import SharedStream, in_step
from roundel.torch._gpu import device
from roundel.torch._recovery.position import is_followed
from roundel.torch._recovery.sampler import ElasticSampler

Split = Literal["interleaved", "contiguous", "own"]

_KEY = "_roundel_shard"


def is_sharded(loader: object) -> bool:
    return _KEY in getattr(loader, "__dict__", ())


def check_loader(loader: DataLoader[Any], split: Split) -> None:
    if split not in get_args(Split):
        raise ValueError(f"split is {split!r}, but must be one of {get_args(Split)}")
    if is_sharded(loader):
        raise ValueError("this loader has been prepared already; pass the one that it came from")
    if is_followed(loader):
        raise ValueError(
            "a Checkpoint or TorchState follows this loader, and would miss the one that prepare() "
            "returns; call prepare() first, and give them that one"
        )
    if split == "contiguous" and isinstance(loader.dataset, IterableDataset):
        raise ValueError(
            'split="contiguous" needs a map-style data set. Make the iterable one read this '
            'rank\'s part, and pass split="own"'
        )


def shard(
    loader: DataLoader[Any], is_training: bool, split: Split, models: Sequence[torch.nn.Module] = ()
) -> DataLoader[Any]:
    """Collective. `models` tell when a loader for training is being used to evaluate."""
    sharded = copy.copy(loader)
    sharded._iterator = None
    vars(sharded)[_KEY] = _Shard(sharded, is_training, split, models)
    sharded.__class__ = _sharded_class(type(loader))  # type: ignore[arg-type]
    return sharded


class _Shard:
    def __init__(
        self,
        loader: DataLoader[Any],
        is_training: bool,
        split: Split,
        models: Sequence[torch.nn.Module],
    ) -> None:
        self._models = [weakref.ref(model) for model in models]
        self._passes = 0
        self._stream: SharedStream | None = None
        self._is_kept_in_step = False
        self._is_exact = not is_training or _basics.size() == 1
        self.length: int | None = None  # if it is not what the loader's sampler says
        if not is_training and type(loader.sampler) is DistributedSampler:  # which pads
            _replace_sampler(loader, SequentialSampler(loader.dataset))  # type: ignore[arg-type]
        if split == "own" or any(map(shards_itself, samplers_of(loader))):
            self._keep_own_data(loader, is_training)
        elif isinstance(loader.dataset, IterableDataset):
            dealer = _dealer_for(loader, is_training, split)
            self._stream = SharedStream(loader, dealer)
            with contextlib.suppress(TypeError):
                self.length = dealer.steps(len(loader.dataset))  # type: ignore[arg-type]
        else:
            self._share_indices(loader, _dealer_for(loader, is_training, split))

    def begin_pass(self, loader: DataLoader[Any], start: Callable[[], Any]) -> Iterator[Any]:
        self._warn_if_evaluating()
        if self._stream is not None:
            return self._batches(loader, self._stream.begin_pass())
        if self._is_kept_in_step:
            return self._batches(loader, in_step(start, _drops_last(loader)))
        return self._batches(loader, start())

    def _batches(self, loader: DataLoader[Any], source: Iterator[Any]) -> Iterator[Any]:
        """The epoch moves on as a pass ends, so that a checkpoint made after it has the next."""
        owners: list[Any] = [loader.dataset, *samplers_of(loader)]
        epochs = [(one, getattr(one, "epoch", None)) for one in owners if _needs_epochs(one)]
        place = device()
        try:
            for batch in source:
                yield batch if place.type == "cpu" else moved(batch, place)
        finally:
            self._passes += 1
            for one, epoch in epochs:
                if getattr(one, "epoch", None) == epoch:  # or else the program sets it
                    one.set_epoch(self._passes if epoch is None else epoch + 1)

    def _keep_own_data(self, loader: DataLoader[Any], is_training: bool) -> None:
        self._is_kept_in_step = is_training
        lengths = allgather_object(_length_of(loader), "the length of a prepared loader")
        if None in lengths:
            return
        if not any(lengths):
            raise ValueError("the loader is empty on every rank")
        if type(loader.sampler) is DistributedSampler:  # which would pad a single sample
            count = len(loader.sampler.dataset)  # type: ignore[arg-type]
            Dealer(0, _basics.size(), 1, is_training).check_enough(count, "sample(s)")
        if len(set(lengths)) > 1 and is_training:
            self.length = (min if _drops_last(loader) else max)(lengths)

    def _share_indices(self, loader: DataLoader[Any], dealer: Dealer) -> None:
        slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        original = getattr(loader, slot)
        sampler = ShardedSampler(original, dealer)
        _check_same_data(loader)
        vars(loader)[slot] = sampler
        if _length_of(sampler) is not None:
            count = sampler.count_units()
            self._is_exact |= dealer.is_exact(count)
            if has_plain_batches(original):
                dealer.check_enough(len(original.sampler), "sample(s)")
            dealer.check_enough(count, "sample(s)" if has_plain_batches(original) else "batch(es)")

    def _warn_if_evaluating(self) -> None:
        modes = [model.training for one in self._models if (model := one()) is not None]
        if not self._is_exact and (not torch.is_grad_enabled() or (modes and not any(modes))):
            self._is_exact = True
            warnings.warn(
                "this loader was prepared for training, so it may repeat or drop samples to give "
                "all ranks as many. To evaluate, use prepare(loader, evaluation=True).",
                RuntimeWarning,
                stacklevel=4,
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_models": []}


def _dealer_for(loader: DataLoader[Any], is_training: bool, split: Split) -> Dealer:
    batches: Any = loader.batch_sampler
    batch_size = batches.batch_size if has_plain_batches(batches) else 1
    if batches is None and has_plain_batches(loader.sampler):  # the data set takes lists of indices
        batch_size = loader.sampler.batch_size  # type: ignore[attr-defined]
    options = is_training, _drops_last(loader), split == "contiguous"
    return Dealer(_basics.rank(), _basics.size(), batch_size, *options)


def _drops_last(loader: DataLoader[Any]) -> bool:
    return bool(getattr(loader._index_sampler, "drop_last", False))


def _needs_epochs(owner: object) -> bool:
    """An ElasticSampler's epoch is part of the state that the program commits."""
    is_ours = isinstance(owner, ElasticSampler | ShardedSampler)
    return not is_ours and callable(getattr(owner, "set_epoch", None))


def _replace_sampler(loader: DataLoader[Any], sampler: SequentialSampler) -> None:
    vars(loader)["sampler"] = sampler
    if loader.batch_size is not None:
        vars(loader)["batch_sampler"] = BatchSampler(sampler, loader.batch_size, loader.drop_last)


def _length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def _check_same_data(loader: DataLoader[Any]) -> None:
    selections = [one for one in samplers_of(loader) if isinstance(one, SubsetRandomSampler)]
    dataset: Any = loader.dataset
    while isinstance(dataset, Subset):
        selections.append(dataset)  # type: ignore[arg-type]
        dataset = dataset.dataset
    own = _length_of(loader.dataset), [digest_of_indices(one.indices) for one in selections]
    every = allgather_object(own, "the data of a prepared loader")
    other = next((rank for rank, one in enumerate(every) if one != every[0]), None)
    if other is not None:
        raise ValueError(
            f"ranks 0 and {other} have different data sets, of {every[0][0]} and {every[other][0]} "
            "samples. If they come from random_split() or the like, seed it alike on all ranks, or "
            "one rank trains on what another holds out. If each rank has its own part already, "
            'pass split="own"'
        )


@functools.cache
def _sharded_class(base: Any) -> Any:
    class Sharded(base):  # type: ignore[misc]
        _roundel_maker = _new_sharded, (base,)  # since pickle cannot find this class by name

        def __init__(self, *_args: object, **_options: object) -> None:
            refuse_rebuilding()

        def __iter__(self) -> Iterator[Any]:
            own: _Shard = vars(self)[_KEY]
            return own.begin_pass(self, super().__iter__)

        def __len__(self) -> int:
            length: int | None = vars(self)[_KEY].length
            return super().__len__() if length is None else length

        def __reduce_ex__(self, _protocol: object) -> Any:
            return *self._roundel_maker, vars(self) | {"_iterator": None}

    Sharded.__name__ = Sharded.__qualname__ = base.__name__
    return Sharded


def _new_sharded(base: Any) -> Any:
    return object.__new__(_sharded_class(base))

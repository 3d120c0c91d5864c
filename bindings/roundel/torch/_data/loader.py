"""The copy of a DataLoader that prepare() returns."""

import contextlib
import copy
import functools
import math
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
)

from roundel import _basics, _callers, _session
from roundel._compat.torch import KEPT_ITERATOR, index_sampler_of
from roundel._objects import allgather_object
from roundel.torch._data.dealing import Dealer
from roundel.torch._data.moving import moved
from roundel.torch._data.order import ShardedSampler, has_plain_batches, refuse_rebuilding
from roundel.torch._data.sameness import check_same_data
from roundel.torch._data.samplers import (
    KeepsOwnEpoch,
    is_followed,
    length_of,
    samplers_of,
    shard_count,
)
from roundel.torch._data.streams import SharedStream, in_step
from roundel.torch._gpu import device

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
    loader: DataLoader[Any],
    is_training: bool,
    split: Split,
    models: Sequence[torch.nn.Module] = (),
    moves_batches: bool = True,
) -> DataLoader[Any]:
    """Collective. `models` tell when a loader for training is being used to evaluate."""
    sharded = copy.copy(loader)
    setattr(sharded, KEPT_ITERATOR, None)
    vars(sharded)[_KEY] = _Shard(sharded, is_training, split, models, moves_batches)
    sharded.__class__ = _sharded_class(type(loader))  # type: ignore[arg-type]
    return sharded


class _Shard:
    def __init__(
        self,
        loader: DataLoader[Any],
        is_training: bool,
        split: Split,
        models: Sequence[torch.nn.Module],
        moves_batches: bool,
    ) -> None:
        self._number = _session.current.names.next_loader()
        self._is_training = is_training
        self._moves_batches = moves_batches
        self._models = [weakref.ref(model) for model in models]
        self._passes = 0
        self._stream: SharedStream | None = None
        self._is_kept_in_step = False
        self._is_exact = not is_training or _basics.size() == 1
        self.length: int | None = None  # if it is not what the loader's sampler says
        if not is_training and _remove_padding(loader):
            split = "interleaved"
        is_iterable = isinstance(loader.dataset, IterableDataset)
        shards_itself = any(shard_count(one) > 1 for one in samplers_of(loader))
        if split == "own" or shards_itself or (is_iterable and _basics.size() == 1):
            self._keep_own_data(loader)
        elif is_iterable:
            dealer = _dealer_for(loader, is_training, split)
            self._stream = SharedStream(loader, dealer)
            with contextlib.suppress(TypeError):
                self.length = dealer.steps(len(loader.dataset))  # type: ignore[arg-type]
        else:
            self._share_indices(loader, _dealer_for(loader, is_training, split))

    def begin_pass(self, loader: DataLoader[Any], start: Callable[[], Any]) -> Iterator[Any]:
        self._warn_if_evaluating()
        # So that a rank which goes through it alone does not take its share for the whole.
        allgather_object(None, f"a pass over prepared loader {self._number}")
        if self._stream is not None:
            return self._batches(loader, self._stream.begin_pass())
        if self._is_kept_in_step:
            return self._batches(loader, in_step(start, _drops_last(loader)))
        return self._batches(loader, start())

    def _batches(self, loader: DataLoader[Any], source: Iterator[Any]) -> Iterator[Any]:
        """The epoch moves on as a pass ends, so that a checkpoint made after it has the next."""
        owners: list[Any] = [loader.dataset, *samplers_of(loader)]
        owners = [one for one in owners if self._is_training and _needs_epochs(one)]
        epochs = [(one, getattr(one, "epoch", None)) for one in owners]
        place = device() if self._moves_batches else torch.device("cpu")
        try:
            for batch in source:
                yield batch if place.type == "cpu" else moved(batch, place)
        finally:
            self._passes += 1
            for one, epoch in epochs:
                if getattr(one, "epoch", None) == epoch:  # or else the program sets it
                    one.set_epoch(self._passes if epoch is None else epoch + 1)

    def _keep_own_data(self, loader: DataLoader[Any]) -> None:
        self._is_kept_in_step = is_training = self._is_training
        if not is_training:
            _check_unpadded(loader)
        lengths = allgather_object(length_of(loader), "the length of a prepared loader")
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
        sampler = ShardedSampler(original, dealer, length_of(loader.dataset))
        check_same_data(loader)
        vars(loader)[slot] = sampler
        if length_of(sampler) is not None:
            count = sampler.count_units()
            self._is_exact |= dealer.is_exact(count)
            if has_plain_batches(original):
                dealer.check_enough(len(original.sampler), "sample(s)")
            dealer.check_enough(count, "sample(s)" if has_plain_batches(original) else "batch(es)")

    def _warn_if_evaluating(self) -> None:
        modes = [model.training for one in self._models if (model := one()) is not None]
        if not self._is_exact and (not torch.is_grad_enabled() or (modes and not any(modes))):
            self._is_exact = True
            _callers.warn(
                "this loader was prepared for training, so it may repeat or drop samples to give "
                "all ranks as many. To evaluate, use prepare(loader, evaluation=True)."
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
    return bool(getattr(index_sampler_of(loader), "drop_last", False))


def _needs_epochs(owner: object) -> bool:
    """An ElasticSampler's epoch is part of the state that the program commits."""
    is_ours = isinstance(owner, KeepsOwnEpoch | ShardedSampler)
    return not is_ours and callable(getattr(owner, "set_epoch", None))


def _remove_padding(loader: DataLoader[Any]) -> bool:
    """Takes a DistributedSampler out, and returns whether there was one."""
    batches: Any = loader.batch_sampler
    sampler: Any = batches.sampler if has_plain_batches(batches) else loader.sampler
    if type(sampler) is not DistributedSampler or sampler.num_replicas != _basics.size():
        return False
    vars(loader)["sampler"] = whole = SequentialSampler(sampler.dataset)  # type: ignore[arg-type]
    if batches is not None:
        vars(loader)["batch_sampler"] = BatchSampler(whole, batches.batch_size, batches.drop_last)
    return True


def _check_unpadded(loader: DataLoader[Any]) -> None:
    """Collective."""
    sharding = [one for one in samplers_of(loader) if shard_count(one) == _basics.size() > 1]
    sampler = next((one for one in sharding if one is not loader.batch_sampler), None)
    if sampler is None:
        return
    lengths = allgather_object(length_of(sampler) or 0, "the length of a sampler")
    if sum(lengths) > (length_of(loader.dataset) or math.inf):
        raise ValueError(
            f"this {type(sampler).__name__} pads the data set to {sum(lengths)} samples, so some "
            "would count twice. For evaluation leave the sampler out, since prepare() shards"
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
            return *self._roundel_maker, vars(self) | {KEPT_ITERATOR: None}

    Sharded.__name__ = Sharded.__qualname__ = base.__name__
    return Sharded


def _new_sharded(base: Any) -> Any:
    return object.__new__(_sharded_class(base))

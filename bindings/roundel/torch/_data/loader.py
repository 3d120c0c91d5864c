"""Subclasses of DataLoader that iterate through a Position, and prepare()'s copy of a loader."""

import copy
import copyreg
import functools
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import torch
from torch.utils.data import DataLoader, IterableDataset

from roundel._compat.torch import INDEX_SAMPLER, KEPT_ITERATOR, batches_in_torchdata_state
from roundel.torch._data.order import refuse_rebuilding
from roundel.torch._data.position import Position
from roundel.torch._data.samplers import is_from, plain_class_of
from roundel.torch._data.shares import Share, Split, share_for

_SHARE, _POSITION = "_roundel_share", "_roundel_position"


def is_sharded(loader: object) -> bool:
    return _SHARE in getattr(loader, "__dict__", ())


def check_loader(loader: DataLoader[Any], split: Split) -> None:
    if split not in get_args(Split):
        raise ValueError(f"split is {split!r}, but must be one of {get_args(Split)}")
    if is_sharded(loader):
        raise ValueError(
            "this loader has been prepared already. To prepare it in another way, pass the "
            "original loader to prepare()"
        )
    if _POSITION in vars(loader):
        raise ValueError(
            "this loader has already been given to a Checkpoint or TorchState, which would not "
            "track the copy that prepare() returns. Call prepare() first, and give them the loader "
            "that it returns"
        )
    if split == "contiguous" and isinstance(loader.dataset, IterableDataset):
        raise ValueError(
            'split="contiguous" needs a map-style data set. Make your IterableDataset read only '
            'the part for this rank, and pass split="own". Keep any state that the model carries '
            "between batches in a plain attribute, or in a buffer with persistent=False"
        )


def shard(
    loader: DataLoader[Any],
    is_training: bool,
    split: Split,
    models: Sequence[torch.nn.Module] = (),
    moves_batches: bool = True,
) -> DataLoader[Any]:
    """Return a copy of the loader that yields this rank's share. It is collective.

    The mode of the `models` shows when a loader that was prepared for training is used to evaluate.
    """
    sharded = copy.copy(loader)
    setattr(sharded, KEPT_ITERATOR, None)
    if is_from("torchdata", type(loader)):
        sharded.load_state_dict({})  # type: ignore[attr-defined]  # since it has no iterator now
    vars(sharded)[_SHARE] = share_for(sharded, is_training, split, models, moves_batches)
    sharded.__class__ = _prepared_class(plain_class_of(loader))
    return sharded


def position_of(loader: DataLoader[Any]) -> Position:
    """Return the loader's Position. The first call also makes a plain loader use it."""
    if _POSITION not in vars(loader):
        vars(loader)[_POSITION] = Position(loader, vars(loader).get(_SHARE) or Share())
        if not is_sharded(loader):
            loader.__class__ = _followed_class(plain_class_of(loader))
    position: Position = vars(loader)[_POSITION]
    return position


def load_position(loader: DataLoader[Any], state: dict[str, Any]) -> bool:
    """Load a saved position, and return whether the loader still has a Position afterwards.

    In a file of format 1, a stateful loader's entry may be that loader's own `state_dict()`.
    """
    plain, position = plain_class_of(loader), position_of(loader)
    if "global_batch" in state:
        position.load_state_dict(state)
    elif not is_sharded(loader):
        loader.__class__ = plain
        del vars(loader)[_POSITION]
        plain.load_state_dict(loader, state)
        return False
    elif is_from("torchdata", plain):
        position.resume_after(batches_in_torchdata_state(state))
    else:
        plain.load_state_dict(loader, state)
    return True


class _Order:
    """Replaces a loader's index sampler, so that its Position chooses the indices."""

    def __init__(self, position: Position, index_sampler: Any) -> None:
        self._position, self._wrapped = position, index_sampler

    def __iter__(self) -> Iterator[Any]:
        return self._position.order(self._wrapped)

    def __len__(self) -> int:
        return len(self._wrapped)


@functools.cache
def _followed_class(base: Any) -> Any:
    """Return a subclass of `base` that reports each pass to its Position.

    The loader's class is changed because the program keeps using the object that it already has,
    and would bypass a wrapper.
    """

    class Followed(base):  # type: ignore[misc]
        _roundel_base = base

        def __iter__(self) -> Iterator[Any]:
            return position_of(self).begin_pass(super().__iter__)

        def __reduce_ex__(self, _protocol: object) -> Any:
            state = vars(self) | {KEPT_ITERATOR: None}
            state.pop(_POSITION, None)
            # Pickle would refuse a bare __newobj__, since the class is not this object's.
            new_plain = functools.partial(copyreg.__newobj__)  # type: ignore[attr-defined]
            return _new_prepared if is_sharded(self) else new_plain, (base,), state

    def index_sampler(loader: Any) -> _Order:
        return _Order(position_of(loader), getattr(super(Followed, loader), INDEX_SAMPLER))

    setattr(Followed, INDEX_SAMPLER, property(index_sampler))
    Followed.__name__ = Followed.__qualname__ = base.__name__
    return Followed


@functools.cache
def _prepared_class(base: Any) -> Any:
    class Prepared(_followed_class(base)):  # type: ignore[misc]
        def __init__(self, *_args: object, **_options: object) -> None:
            refuse_rebuilding()

        def __len__(self) -> int:
            length: int | None = vars(self)[_SHARE].measure()
            return super().__len__() if length is None else length

        def state_dict(self) -> dict[str, Any]:
            """Return this rank's order, epoch, position and seeds."""
            return position_of(self).state_dict()

        def load_state_dict(self, state: dict[str, Any]) -> None:
            """Make the next pass continue from the position that `state_dict()` returned."""
            load_position(self, state)

    Prepared.__name__ = Prepared.__qualname__ = base.__name__
    return Prepared


def _new_prepared(base: Any) -> Any:
    """Create a prepared loader for pickle, which cannot find the generated class by name."""
    prepared = _prepared_class(base)
    return prepared.__new__(prepared)

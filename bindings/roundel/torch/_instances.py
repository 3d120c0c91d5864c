"""Weak lists of the program's schedulers, gradient scalers and data loaders.

An optimizer has no link to its scheduler or scaler, nor a sampler to its loader. So from the import
of roundel.torch on, these classes report each new instance. That is done in `__new__`, which also
runs for a copy, for an unpickled object, and for a subclass that skips its base's `__init__`.
"""

import functools
import gc
import weakref
from typing import Any, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from roundel._compat.torch import LoaderIterator, has_scaled

T = TypeVar("T")

GradScaler: type[Any] = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
_CLASSES = DataLoader, GradScaler, LoaderIterator, LRScheduler

# It lasts as long as the process, since a program makes these before init(). It is keyed by id,
# since a subclass may not be hashable.
_alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def instances_of(cls: type[T]) -> list[T]:
    """Return the live instances of a tracked class. Some may not have run `__init__` yet."""
    # The references are copied in one step, since another thread may be making a loader.
    return [one for reference in _alive.valuerefs() if isinstance(one := reference(), cls)]


def scaler_in_use() -> bool:
    """Whether any GradScaler has scaled a loss. Which optimizers it will step is not yet known."""
    return any(map(has_scaled, instances_of(GradScaler)))


def install() -> None:
    """Start tracking instances. Call it only once."""
    for cls in _CLASSES:
        _report_new(cls)
    # Instances that were created before this import can only be found on the heap.
    _alive.update({id(one): one for one in gc.get_objects() if issubclass(type(one), _CLASSES)})


def _report_new(cls: Any) -> None:
    own = vars(cls).get("__new__")

    @functools.wraps(cls.__init__, assigned=())  # so that the class keeps its signature
    def new(subclass: Any, /, *args: Any, **kwargs: Any) -> Any:
        make = own or super(cls, subclass).__new__
        one = make(subclass) if make is object.__new__ else make(subclass, *args, **kwargs)
        _alive[id(one)] = one
        return one

    cls.__new__ = staticmethod(new)

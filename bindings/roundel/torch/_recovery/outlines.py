"""Splits a state into an outline and the contents of its tensors, and joins the two again.

The outline is the state with a Form in each tensor's place. It is small enough to send whole. The
contents travel as records, one for each tensor, so a rank never holds more than one extra tensor.
"""

import functools
import hashlib
import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from roundel._recovery import records
from roundel.torch._gpu import device
from roundel.torch._recovery.dtensors import is_dtensor, whole_of

Keys = tuple[Any, ...]  # that lead to a place in a state

_MARK = "roundel tensor"


class Form(NamedTuple):
    """A tensor without its contents. An outline has it as a plain tuple, which any load accepts."""

    mark: str
    record: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype_name: str
    is_cuda: bool

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype


def is_form(value: object) -> bool:
    return type(value) is tuple and len(value) > 0 and type(value[0]) is str and value[0] == _MARK


def mapped(value: Any, convert: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """`value` with each tensor and form in its dicts, lists and tuples converted, in a copy."""
    if isinstance(value, torch.Tensor) or is_form(value):
        return convert(keys, value)
    if isinstance(value, dict):
        items = {key: mapped(item, convert, (*keys, key)) for key, item in value.items()}
        if all(map(operator.is_, items.values(), value.values())):
            return value
        if type(value) is not OrderedDict:
            return items
        ordered = OrderedDict(items)
        vars(ordered).update(vars(value))  # a model's has the versions of its modules
        return ordered
    if _is_sequence(value):
        return type(value)(mapped(item, convert, (*keys, at)) for at, item in enumerate(value))
    return value


def has(state: Any, is_wanted: Callable[[object], bool]) -> bool:
    """Whether there is such a thing in the dicts, lists and tuples of `state`."""
    seen, stack = set(), [state]
    while stack:
        if is_wanted(value := stack.pop()):
            return True
        if id(value) not in seen and (isinstance(value, dict) or _is_sequence(value)):
            seen.add(id(value))
            stack.extend(value.values() if isinstance(value, dict) else value)
    return False


def found_at(state: Any, keys: Keys) -> Any:
    """What `state` has at that place, or None."""
    for key in keys:
        if isinstance(state, dict):
            state = state.get(key)
        elif isinstance(state, list | tuple) and isinstance(key, int) and key < len(state):
            state = state[key]
        else:
            return None
    return state


class Packer:
    """Makes outlines, and collects the records that they name.

    A record's name is a hash of its contents, so that a file stores only once what several ranks
    have in common. If the records stay on this rank, `is_local` numbers them instead.
    """

    def __init__(self, is_local: bool = False) -> None:
        self._is_local = is_local
        self.sources: records.Sources = {}
        self._forms: dict[object, tuple[Any, ...]] = {}  # so that tied weights are stored once

    def outline_of(self, state: Any, name: str) -> Any:
        """It is collective if there are DTensors."""
        return mapped(state, self._form_of, (name,))

    def _form_of(self, keys: Keys, value: Any) -> Any:
        if is_form(value):
            return value
        tensor = value.detach()
        if is_dtensor(tensor):
            return self._add(keys, _Source(tensor))
        is_ordinary = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        if not is_ordinary or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
            return tensor if tensor.is_meta else tensor.cpu()  # it stays in the outline
        tensor = tensor.resolve_conj().resolve_neg()
        place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if place not in self._forms:
            self._forms[place] = self._add(keys, _Source(tensor))
        return self._forms[place]

    def _add(self, keys: Keys, source: "_Source") -> tuple[Any, ...]:
        looks, contents = source.survey(with_hash=not self._is_local)
        if self._is_local:
            record = str(len(self.sources))
        else:  # other ranks get the same name if they have the same tensor at the same place
            record = hashlib.sha256(repr((keys, looks, contents)).encode()).hexdigest()[:32]
        self.sources[record] = source
        return _MARK, record, *looks


class Unpacker:
    """Collects the destination of each record, before any record arrives."""

    def __init__(self) -> None:
        self.sinks: records.Sinks = {}

    def when_arrived(self, form: Any, action: Callable[[torch.Tensor], object]) -> None:
        """Call `action` with the tensor, on the device of its kind if this rank has one."""
        if is_form(form):
            self.sinks.setdefault(Form(*form).record, []).append(_Sink(Form(*form), action))
        else:
            action(form)

    def expect(self, outline: Any, place: Callable[[Keys, torch.Tensor], Any]) -> Callable[[], Any]:
        """Return a function that gives the state, once the records have been through `place`."""
        placed: dict[Keys, Any] = {}

        def keep(keys: Keys, tensor: torch.Tensor) -> None:
            placed[keys] = place(keys, tensor)

        mapped(outline, lambda keys, form: self.when_arrived(form, functools.partial(keep, keys)))
        return lambda: mapped(outline, lambda keys, _: placed.pop(keys))


class _Source:
    """A tensor's record. A DTensor is gathered when its turn comes, and let go after it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._bytes: torch.Tensor | None = None
        self.size = tensor.numel() * tensor.element_size()

    def survey(self, with_hash: bool) -> tuple[tuple[Any, ...], bytes]:
        """The fields of its Form that follow the record's name, and a hash of its contents."""
        whole, contents = _dense(whole_of(self._tensor)), hashlib.sha256()
        for piece in _bytes_of(whole).split(records.BUFFER_SIZE) if with_hash else ():
            contents.update(piece.cpu().numpy().data)
        dtype_name = str(whole.dtype).removeprefix("torch.")
        return (tuple(whole.shape), whole.stride(), dtype_name, whole.is_cuda), contents.digest()

    def read(self, start: int, stop: int) -> memoryview:
        if self._bytes is None:
            self._bytes = _bytes_of(_dense(whole_of(self._tensor)))
        piece = self._bytes[start:stop]
        if stop == self.size:
            self._bytes = None
        return piece.cpu().numpy().data

    def take_part(self) -> None:
        whole_of(self._tensor)


class _Sink:
    """Fills a tensor on the host, and then hands it on."""

    def __init__(self, form: Form, action: Callable[[torch.Tensor], object]) -> None:
        self._form, self._action = form, action

    def write(self, start: int, data: memoryview) -> None:
        form = self._form
        if start == 0:
            self._tensor = torch.empty_strided(
                form.shape, form.strides, dtype=form.dtype, device="cpu"
            )
        room = _bytes_of(self._tensor).numpy().data
        room[start : start + len(data)] = data
        if start + len(data) == len(room):
            tensor = vars(self).pop("_tensor")
            self._action(tensor.to(device()) if form.is_cuda else tensor)


def _is_sequence(value: Any) -> bool:
    """Whether it is a list or tuple that may hold tensors. Lists of plain values are skipped."""
    return type(value) in (list, tuple) and not set(map(type, value)) <= {int, float, str}


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if its memory has gaps or repeats."""
    if (
        tensor.is_contiguous()
        or tensor.stride() == torch.empty_like(tensor, device="meta").stride()
    ):
        return tensor
    return tensor.clone()


def _bytes_of(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)

"""Takes the state out of a model, an optimizer or another object, and loads one into it."""

from collections.abc import Callable
from typing import Any

import torch

from roundel.torch._data.samplers import is_stateful
from roundel.torch._recovery.dtensors import is_dtensor, laid_out_like
from roundel.torch._recovery.outlines import Keys, Packer, Unpacker, found_at
from roundel.torch._recovery.plain import like
from roundel.torch._sharding.shards import Owners, shards_of
from roundel.torch._training.options import params_of


def own_state_dict(value: Any) -> Any:
    """`value.state_dict()`, or with shard=True this rank's part of it."""
    shards = shards_of(value)
    return value.state_dict() if shards is None else shards.own_state_dict()


def whole_outline_of(value: Any, name: str, packer: Packer) -> Any:
    """Return the outline of an object's state, with all ranks' shards. It is collective."""
    outline, shards = packer.outline_of(own_state_dict(value), name), shards_of(value)
    return outline if shards is None else shards.with_all_parts(outline)


def optimizers_in(value: object) -> dict[str, torch.optim.Optimizer]:
    """Return the optimizer that `value` is, or those that it wraps, keyed by a name suffix."""
    if isinstance(value, torch.optim.Optimizer):
        return {"": value}
    is_wrapper = is_stateful(value) and not hasattr(value, "get_last_lr")  # as a scheduler has
    attributes = getattr(value, "__dict__", {}).items() if is_wrapper else ()
    return {f".{key}": one for key, one in attributes if isinstance(one, torch.optim.Optimizer)}


def buffers_in(value: object) -> set[Keys]:
    """The places in its `state_dict()` of a model's buffers, such as batch norm's statistics."""
    if not isinstance(value, torch.nn.Module):
        return set()
    buffers = set(map(id, value.buffers()))
    return {(key,) for key, one in value.state_dict(keep_vars=True).items() if id(one) in buffers}


def expect_state(
    value: Any, outline: Any, unpacker: Unpacker, owners: Owners | None = None
) -> Callable[[], None]:
    """Return the function that loads the state, to be called once its records have arrived.

    A sharded optimizer loads only its part, according to `owners`, or else to a new assignment.
    """
    if (shards := shards_of(value)) is not None:
        part, dealt = shards.make_room_for(outline, owners)
        state = unpacker.expect(part, _beside_parameters(value, outline))
        return lambda: shards.load_own(state(), dealt)
    live = value.state_dict()
    if isinstance(value, torch.nn.Module):
        state = unpacker.expect(outline, lambda keys, tensor: _into(found_at(live, keys), tensor))
    elif isinstance(value, torch.optim.Optimizer):
        state = unpacker.expect(outline, _beside_parameters(value, outline))
    else:
        state = expect_value(live, outline, unpacker)
    return lambda: value.load_state_dict(like(live, state()))


def expect_value(live: Any, outline: Any, unpacker: Unpacker) -> Callable[[], Any]:
    """Return the function that gives a new value, which has DTensors where `live` does.

    Parameters in it stay the same objects, since an optimizer may have them.
    """

    def place(keys: Keys, tensor: torch.Tensor) -> torch.Tensor:
        old = found_at(live, keys)
        is_parameter = isinstance(old, torch.Tensor) and old.requires_grad and old.is_leaf
        if is_parameter and (old.shape, old.layout) == (tensor.shape, tensor.layout):
            old.detach().copy_(laid_out_like(old, tensor))
            return old  # type: ignore[no-any-return]
        return laid_out_like(old, tensor) if is_dtensor(old) else tensor

    return unpacker.expect(outline, place)


def _into(live: Any, tensor: torch.Tensor) -> Any:
    """Write straight into a model, to spare a copy of it. What does not fit is returned."""
    if not isinstance(live, torch.Tensor) or live.is_meta or tensor.layout is not torch.strided:
        return tensor
    if is_dtensor(live):
        tensor = laid_out_like(live, tensor)
    elif type(live) is not torch.Tensor or live.is_quantized or 0 in live.stride():
        return tensor
    fits = (live.shape, live.dtype, live.layout) == (tensor.shape, tensor.dtype, tensor.layout)
    return live.detach().copy_(tensor) if fits else tensor


def _beside_parameters(
    optimizer: torch.optim.Optimizer, outline: Any
) -> Callable[[Keys, torch.Tensor], torch.Tensor]:
    """Return a function that gives each state tensor the device and sharding of its parameter."""
    groups = found_at(outline, ("param_groups",)) or ()
    numbers = [number for group in groups for number in group["params"]]
    params = dict(zip(numbers, params_of(optimizer), strict=False))

    def place(keys: Keys, tensor: torch.Tensor) -> torch.Tensor:
        # A count of steps stays where the optimizer has chosen to keep it.
        is_of_parameter = tensor.dim() > 0 and keys[0] == "state" and keys[1] in params
        return laid_out_like(params[keys[1]], tensor) if is_of_parameter else tensor

    return place

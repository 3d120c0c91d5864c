"""Copies tensors from one rank to the others, in place."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from roundel import _core
from roundel._compat.torch import increment_versions
from roundel._process_sets import ProcessSet, global_process_set, id_of
from roundel.torch._framework import FRAMEWORK

NamedTensors = Sequence[tuple[str, torch.Tensor]]


def broadcast_parameters(
    params: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor] | torch.Tensor],
    root_rank: int,
    *,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrite every rank's tensors, in place, with those of `root_rank`.

    Call it on every rank before training, and after one rank has loaded weights.

    ```python
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    ```

    Args:
        params: A `state_dict()`, `named_parameters()`, or any iterable of tensors.
        root_rank: The rank whose values are sent.
        process_set: The ranks that take part.

    Raises:
        ValueError: `params` is the model itself, or holds something that is not a tensor.
    """
    entries: Iterable[object]
    if isinstance(params, Mapping):
        entries = sorted(params.items(), key=lambda item: str(item[0]))
    elif isinstance(params, Iterable) and not isinstance(params, torch.nn.Module | torch.Tensor):
        entries = params
    else:
        raise ValueError(f"params is a {type(params).__name__}; pass model.state_dict()")
    named = []
    for index, entry in enumerate(entries):
        name, tensor = entry if isinstance(entry, tuple) else (f"entry {index}", entry)
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(
                f"'{name}' is a {type(tensor).__name__}, and only tensors can be overwritten in "
                "place; leave it out of params"
            )
        named.append((str(name), tensor))
    broadcast_named(named, root_rank, "broadcast_parameters", id_of(process_set))
    increment_versions([tensor for _, tensor in named])


def broadcast_named(tensors: NamedTensors, root_rank: int, name: str, set_id: int) -> None:
    """Broadcast in place. Unlike the public calls, it does not tell autograd."""
    exported = [FRAMEWORK.writable(tensor, False) for _, tensor in tensors]
    labels = [label for label, _ in tensors]
    _core.broadcast(exported, root_rank, name, set_id, labels=labels).wait()

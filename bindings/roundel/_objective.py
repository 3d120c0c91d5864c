"""Objective: a function and its gradient, summed over data sets that the ranks share out."""

import hashlib
import heapq
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from roundel import _basics, _core
from roundel._objects import allgather_object

_NAME = "Objective"


class Objective:
    """Call it with `x` for the sum of `fn(x, data)` over all data sets, as (value, gradient).

    Every rank makes it, which calls `init()`, and makes the same calls. All get the same bits, so
    an optimizer that runs on every rank takes the same path on each.

    Args:
        fn: Returns a data set's value and gradient. Further arguments of a call are passed on.
        datasets: The data sets, or with `load` whatever names them. There may be any number.
        cost: For balance: a number for each data set, or a function that gives it from an item of
            `datasets`. By default they cost the same.
        load: Turns an item into the data set. It is called once, and only by the item's owner.

    Attributes:
        owned: The places in `datasets` of those that this rank evaluates.
    """

    def __init__(
        self,
        fn: Callable[..., tuple[Any, Any]],
        datasets: Iterable[Any],
        *,
        cost: Iterable[float] | Callable[[Any], float] | None = None,
        load: Callable[[Any], Any] | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function, not {fn!r}")
        items = list(datasets)
        if not items:
            raise ValueError("datasets is empty, so there is nothing to sum")
        _init()
        self._fn = fn
        self.owned = _assign(_agree_on(_costs_of(items, cost)), _basics.size())[_basics.rank()]
        self._data: dict[int, Any] = {}
        failure = None
        try:
            for index in self.owned:
                self._data[index] = items[index] if load is None else load(items[index])
        except Exception as error:
            failure = index, error
        _raise_everywhere(failure, "load")

    def __call__(self, x: Any, *args: Any) -> tuple[float, Any]:
        """The gradient has the shape of `x`, and its kind: a tensor on its device, or an array."""
        gradient = _zeros_like(x)
        value, failure = np.zeros(1), None
        digest = _digest_of(x)  # before fn can change it
        try:
            for index in self.owned:
                term, slope = _checked(self._fn(x, self._data[index], *args), gradient)
                value += term
                gradient += slope
        except Exception as error:
            failure = index, error
        checks = np.array([failure is not None, digest], np.int64)
        parts, labels = [value, gradient, checks], ["value", "gradient", "checks"]
        _core.allreduce(parts, None, _basics.Sum, 1, 1, _NAME, 0, True, labels).wait()
        if checks[0]:
            _raise_everywhere(failure, "fn")
        if checks[1] != digest * _basics.size():
            raise _core.CollectiveError(
                "the ranks have called the objective with different values of x, so the sum means "
                "nothing. Seed a random x0 alike on all ranks, or take it from broadcast_object()"
            )
        return float(value[0]), gradient


def _init() -> None:
    if "torch" in sys.modules:
        from roundel.torch import init  # which also chooses the GPU

        init()
    else:
        _basics.init()


def _costs_of(items: Sequence[Any], cost: Any) -> list[float]:
    costs = (
        [1.0] * len(items) if cost is None else [*(map(cost, items) if callable(cost) else cost)]
    )
    if len(costs) != len(items):
        raise ValueError(f"cost has {len(costs)} numbers, for {len(items)} data sets")
    for index, one in enumerate(costs):
        if not (isinstance(one, numbers.Real) and 0 <= float(one) < math.inf):
            raise ValueError(f"data set {index} costs {one!r}, which is not a number from 0 up")
    return list(map(float, costs))


def _agree_on(costs: list[float]) -> list[float]:
    """Rank 0's, since costs may have been measured."""
    counts = allgather_object(len(costs), _NAME)
    if len(set(counts)) > 1:
        raise ValueError(f"every rank must pass all of the data sets, but they pass {counts}")
    agreed: list[float] = _basics.broadcast_object(costs, 0, _NAME)
    return agreed


def _assign(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """The dearest first, each to the rank that has least: within 4/3 of the best."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, 0, rank) for rank in range(ranks)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, count, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], count + 1, rank))
    return [sorted(share) for share in shares]


def _raise_everywhere(failure: tuple[int, Exception] | None, function: str) -> None:
    own = failure and f"data set {failure[0]}: {type(failure[1]).__name__}: {failure[1]}"
    reports = allgather_object(own, f"{_NAME}.errors")
    if failure is not None:
        raise failure[1]
    for rank, report in enumerate(reports):
        if report is not None:
            raise _core.CollectiveError(f"on rank {rank}, {function} failed for {report}")


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _zeros_like(x: Any) -> Any:
    if _is_tensor(x):
        if x.is_cuda:
            import roundel.torch  # noqa: F401 - it tells the runtime of PyTorch's streams
        is_whole = not (x.is_floating_point() or x.is_complex())
        return (x.double() if is_whole else x).new_zeros(x.shape)
    array = np.asarray(x)
    if array.dtype.kind not in "iufc":
        raise TypeError(f"x must be an array or a tensor of numbers, not {x!r}")
    return np.zeros(array.shape, array.dtype if array.dtype.kind in "fc" else np.float64)


def _digest_of(x: Any) -> int:
    """40 bits, so that the sum over ranks cannot overflow."""
    if _is_tensor(x):
        flat = x.detach().resolve_conj().cpu().contiguous().view(-1)
        x = flat.view(sys.modules["torch"].uint8).numpy()
    return int.from_bytes(hashlib.sha1(np.ascontiguousarray(x).data).digest()[:5], "little")


def _checked(result: Any, like: Any) -> tuple[float, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2 or result[1] is None:
        raise TypeError(f"fn must return (value, gradient), but returned {result!r:.200}")
    value, slope = (one.detach() if _is_tensor(one) else one for one in result)
    if _is_tensor(like):
        slope = sys.modules["torch"].as_tensor(slope, device=like.device)
    else:
        slope = np.asarray(slope.cpu() if _is_tensor(slope) else slope)
    if tuple(slope.shape) != tuple(like.shape):
        raise ValueError(
            f"fn returned a gradient of shape {list(slope.shape)}, for an x of {list(like.shape)}"
        )
    return float(value.item() if hasattr(value, "item") else value), slope

"""Objective: a function and its gradient, summed over data sets that the ranks share out."""

import math
import numbers
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from roundel import _basics, _core
from roundel._balance import assign
from roundel._objects import allgather_object

_NAME = "Objective"
_MARKS = 4  # how many parts of a data set's array or list the ranks compare


class Objective:
    """A function and its gradient, summed over data sets that are divided among the ranks.

    Every rank constructs it with the same arguments, which also calls `init()`, and then calls it
    with the same `x`. All ranks get identical results, so an optimizer such as SciPy's can run on
    every rank and takes the same path on each.

    ```python
    objective = roundel.Objective(misfit, paths, cost=os.path.getsize, load=np.load)
    best = scipy.optimize.minimize(objective, x0, jac=True)
    ```

    Args:
        fn: Is called as `fn(x, data, *args)`, and returns the value and the gradient for one data
            set, in NumPy or PyTorch.
        datasets: All of the data sets, in the same order on every rank. With `load`, they are
            whatever identifies a data set, such as paths. There may be any number of them.
        cost: The relative cost of each data set, by which the work is balanced: a list of numbers,
            or a function or a dict that gives the number for an item of `datasets`. By default all
            cost the same.
        load: Turns an item of `datasets` into its data. It is called once for each item, and only
            on the rank that evaluates that item.

    Attributes:
        owned: The indices in `datasets` of the items that this rank evaluates.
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
        if isinstance(datasets, set | frozenset):
            raise TypeError("datasets is a set, whose order differs between processes; sort it")
        items = list(datasets)
        if not items:
            raise ValueError("datasets is empty, so there is nothing to sum")
        _init()
        self._fn = fn
        costs = _costs_of(items, cost)
        _check_same_items(items)
        costs = _basics.broadcast_object(costs, 0, _NAME)  # since they may have been measured
        owners = assign(costs, dict.fromkeys(range(_basics.size()), 0))
        self.owned = [index for index, owner in enumerate(owners) if owner == _basics.rank()]
        self._data: dict[int, Any] = {}
        failure = None
        try:
            for index in self.owned:
                self._data[index] = items[index] if load is None else load(items[index])
        except Exception as error:
            failure = index, error
        _raise_everywhere(failure, "load")

    def __call__(self, x: Any, *args: Any) -> tuple[float, Any]:
        """Evaluate the objective at `x`. Every rank must make this call.

        Args:
            x: The parameters, as an array or a tensor. They must be the same on every rank.
            *args: Are passed on to `fn`.

        Returns:
            The value and the gradient, each summed over all data sets. The gradient is an array if
                `x` is one, and otherwise a tensor on the device of `x`.

        Raises:
            CollectiveError: The ranks have passed different values of `x`, or `fn` has raised on
                another rank.
        """
        gradient = _zeros_like(x)
        value, failure = 0.0, None
        digest = _digest_of(x)  # before fn can change it
        try:
            for index in self.owned:
                term, slope = _checked(self._fn(_fresh(x), self._data[index], *args), gradient)
                value += term
                gradient += slope
        except Exception as error:
            failure = index, error
        scalars = np.array([value, failure is not None, digest], np.float64)
        parts, labels = [scalars, gradient], ["value", "gradient"]
        _core.allreduce(parts, _basics.Sum, _NAME, process_set=0, labels=labels).wait()
        value, failures, digests = scalars.tolist()
        if failures:
            _raise_everywhere(failure, "fn")
        if digests != digest * _basics.size():
            raise _core.CollectiveError(
                "the ranks have called the objective with different values of x, so their "
                "results cannot be summed. If x0 is random, use the same seed on all ranks, or "
                "send it with broadcast_object()"
            )
        return value, gradient


def _init() -> None:
    if "torch" in sys.modules:
        from roundel.torch import init  # which also chooses the GPU

        init()
    else:
        _basics.init()


def _costs_of(items: Sequence[Any], cost: Any) -> list[float]:
    if cost is None:
        return [1.0] * len(items)
    look_up = cost.__getitem__ if isinstance(cost, Mapping) else cost
    given = map(look_up, items) if callable(look_up) else cost
    costs = [one.item() if _is_tensor(one) else one for one in given]
    if len(costs) != len(items):
        raise ValueError(f"cost has {len(costs)} numbers, for {len(items)} data sets")
    for index, one in enumerate(costs):
        if not (isinstance(one, numbers.Real) and 0 <= float(one) < math.inf):
            raise ValueError(
                f"data set {index} costs {one!r}, but a cost must be a finite number of 0 or more"
            )
    return list(map(float, costs))


def _check_same_items(items: Sequence[object]) -> None:
    """Raise unless all ranks list the same items, as far as their names and numbers show."""
    every = allgather_object([list(_marks_of(one)) for one in items], _NAME)
    if len(set(counts := list(map(len, every)))) > 1:
        raise ValueError(
            "every rank must pass all of the data sets, but the lengths of their lists are "
            f"{counts}, in rank order"
        )
    for index, (first, *others) in enumerate(zip(*every, strict=True)):
        for rank, other in enumerate(others, 1):
            for pair in zip(first, other, strict=False):
                if not _are_alike(*pair):
                    raise ValueError(
                        "the ranks must list the same data sets in the same order, but number "
                        f"{index} has {pair[0]!r} on rank 0 and {pair[1]!r} on rank {rank}. Pass "
                        "the whole list on every rank, sort it, and use the same seed for random "
                        "data"
                    )


def _marks_of(item: Any, depth: int = 3) -> Iterator[object]:
    """A sample of the names and numbers in an item. Folders are left out: hosts may differ."""
    if isinstance(item, str | os.PathLike):
        yield os.path.basename(item)
    elif isinstance(item, numbers.Number):
        yield item.item() if isinstance(item, np.generic) else item
    elif isinstance(item, np.ndarray) or _is_dense_tensor(item):
        yield tuple(item.shape)
        count = math.prod(item.shape)
        for at in range(0, count, count // _MARKS + 1):
            element = item[tuple(map(int, np.unravel_index(at, item.shape)))]
            yield from _marks_of(element.item() if _is_tensor(element) else element, 0)
    elif isinstance(item, dict) and depth:
        yield from _marks_of([item[key] for key in sorted(item, key=str)], depth)
    elif isinstance(item, list | tuple) and depth:
        yield len(item)
        for part in item[:: len(item) // _MARKS + 1]:
            yield from _marks_of(part, depth - 1)


def _are_alike(one: Any, other: Any) -> bool:
    """Compare two marks. Floats need only be close, since CPUs may round differently."""
    if isinstance(one, float | complex) and isinstance(other, float | complex):
        return bool(np.isclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True))
    return bool(one == other)


def _raise_everywhere(failure: tuple[int, Exception] | None, function: str) -> None:
    """If any rank has a failure, raise it there, and a CollectiveError on the other ranks."""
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


def _is_dense_tensor(value: Any) -> bool:
    return _is_tensor(value) and value.layout is sys.modules["torch"].strided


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


def _fresh(x: Any) -> Any:
    """Return `x` as a new leaf, or else x.grad would add up over this rank's data sets."""
    return x.detach().requires_grad_() if _is_tensor(x) and x.requires_grad else x


def _digest_of(x: Any) -> int:
    """A checksum of `x`, small enough that its sum over the ranks is exact in float64."""
    flat: Any = (x.detach().resolve_conj() if _is_tensor(x) else np.asarray(x)).reshape(-1)
    if _is_tensor(flat):
        flat = (flat.float() if flat.element_size() < 4 else flat).cpu().numpy()
    return zlib.crc32(np.ascontiguousarray(flat).view(np.uint8).data)


def _checked(result: Any, like: Any) -> tuple[float, Any]:
    """Check what `fn` has returned, and convert its gradient to the type and device of `like`."""
    if not isinstance(result, tuple | list) or len(result) != 2 or result[1] is None:
        raise TypeError(f"fn must return (value, gradient), but returned {result!r:.200}")
    value, slope = (one.detach() if _is_tensor(one) else one for one in result)
    if _is_tensor(like):
        slope = sys.modules["torch"].as_tensor(slope, device=like.device)
    else:
        slope = np.asarray(slope.cpu() if _is_tensor(slope) else slope)
    if math.prod(slope.shape) == math.prod(like.shape) == 1:
        slope = slope.reshape(like.shape)
    if tuple(slope.shape) != tuple(like.shape):
        raise ValueError(
            f"fn returned a gradient of shape {list(slope.shape)}, but x has shape "
            f"{list(like.shape)}"
        )
    return float(value.item() if hasattr(value, "item") else value), slope

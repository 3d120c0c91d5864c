"""Compressors, which shrink a tensor for a collective and restore it afterwards."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol


class Compresses(Protocol):
    """The type of a `compression=` argument."""

    def compress(self, tensor: Any) -> tuple[Any, Any]: ...

    def decompress(self, tensor: Any, ctx: Any) -> Any: ...


class Compressor:
    """The base class for a `compression=` of your own. Any object with its two methods will do.

    `compress()` must give the same shape and dtype on every rank.
    """

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Shrink a tensor before it is sent.

        Args:
            tensor: This rank's input to the collective.

        Returns:
            A pair of the tensor to send and a context, which is passed to `decompress()`.
        """
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        """Return the result of a collective in the form that its input had.

        Args:
            tensor: The result of the collective on the compressed tensors.
            ctx: The context that `compress()` has returned.
        """
        raise NotImplementedError


class NoneCompressor(Compressor):
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class NarrowingCompressor(Compressor):
    """Sends floats in a 16-bit type.

    A framework's subclass gives `dtype`, `is_float` and `cast`.
    """

    dtype: ClassVar[Any]

    @staticmethod
    def is_float(tensor: Any) -> bool:
        raise NotImplementedError

    @staticmethod
    def cast(tensor: Any, dtype: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        return (cls.cast(tensor, cls.dtype) if cls.is_float(tensor) else tensor), tensor.dtype

    @classmethod
    def decompress(cls, tensor: Any, ctx: Any) -> Any:
        return cls.cast(tensor, ctx)


def with_compression(
    compression: Compresses, tensors: list[Any], reduce: Callable[..., list[Any]], *arguments: Any
) -> list[Any]:
    """Compress the tensors, call `reduce(tensors, *arguments)`, and decompress its results."""
    check_compression(compression)
    compressed = [compression.compress(tensor) for tensor in tensors]
    totals = reduce([tensor for tensor, _ in compressed], *arguments)
    pairs = zip(totals, compressed, strict=True)
    return [compression.decompress(total, context) for total, (_, context) in pairs]


def check_compression(compression: object) -> None:
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            "compression must be Compression.none, Compression.fp16, Compression.bf16 or another "
            f"object with compress() and decompress(), but is {compression!r}"
        )

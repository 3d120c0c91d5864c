"""What a compressor is. Those that change tensors are each framework's own."""

from typing import Any, Protocol


class Compresses(Protocol):
    def compress(self, tensor: Any) -> tuple[Any, Any]: ...

    def decompress(self, tensor: Any, ctx: Any) -> Any: ...


class Compressor:
    """Any object with these two methods will do. It must give one shape and dtype on every rank."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Return the tensor to send, and whatever `decompress` will need."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        """Return the reduced tensor in its original form."""
        raise NotImplementedError


class NoneCompressor(Compressor):
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


def check_compression(compression: object) -> None:
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            "compression must be Compression.fp16 or the like, with compress() and decompress(), "
            f"but is {compression!r}"
        )

"""Prepares a bucket's tensors when gradients must be compressed, or replaced by zeros."""

from typing import Any

import torch

from roundel._compression import NoneCompressor
from roundel.torch._training.options import Options
from roundel.torch._training.watch import Watch


class Packer:
    """Holds the temporary tensors until the sync ends. Only its Reducer calls it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._with_stand_ins: list[Watch] = []
        self._compressed: list[tuple[torch.Tensor, tuple[torch.Tensor, Any]]] = []

    def is_always_needed(self, params: list[torch.Tensor]) -> bool:
        """Whether every bucket needs packing, not only those with absent or sparse gradients."""
        return self._options.compression is not NoneCompressor or any(map(torch.is_complex, params))

    def pack(self, watches: list[Watch], sends_zeros: bool) -> list[torch.Tensor]:
        tensors = list(map(_zeros_for if sends_zeros else self._tensor_for, watches))
        if self._options.compression is NoneCompressor:
            return tensors
        compressed = [self._options.compression.compress(one.detach()) for one in tensors]
        self._compressed += zip(tensors, compressed, strict=True)
        return [tensor for tensor, _ in compressed]

    def unpack(self) -> None:
        while self._compressed:
            gradient, sent = self._compressed.pop()
            gradient.detach().copy_(self._options.compression.decompress(*sent))

    def drop(self) -> None:
        self._compressed.clear()
        while self._with_stand_ins:
            self._with_stand_ins.pop().stand_in = None

    def _tensor_for(self, watch: Watch) -> torch.Tensor:
        gradient: torch.Tensor | None = watch.param.grad
        if gradient is not None and gradient.is_conj():
            gradient = watch.param.grad = gradient.resolve_conj()
        if gradient is not None and not (gradient.is_sparse or watch.is_sparse):
            return gradient
        if gradient is not None and self._options.sparse_as_dense:
            watch.stand_in = gradient.detach().to_dense()
        else:
            watch.stand_in = _zeros_for(watch)
        self._with_stand_ins.append(watch)
        return watch.stand_in


def _zeros_for(watch: Watch) -> torch.Tensor:
    param: torch.Tensor = watch.param
    return param.detach().new_empty(0) if watch.is_sparse else torch.zeros_like(param)

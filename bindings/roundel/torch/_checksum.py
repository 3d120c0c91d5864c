"""Checksums of tensors' bits, by which ranks compare weights without sending them.

A tensor is cut into pieces, and each piece is hashed where it lies: its words, of 32 bits at most,
are multiplied by odd 64-bit keys and summed modulo 2**64. That is exact in any order of additions.
A change in one word always shows, and any other is missed about once in 2**32 times at worst.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence

import torch

# The largest piece, in words. On a CPU a piece fits in cache, and on a GPU it is large enough to
# amortise the kernel launches. Hashing needs 24 bytes of memory for each word.
_CPU_WORDS, _GPU_WORDS = 1 << 16, 1 << 21
_WORD_TYPES = {1: torch.uint8, 2: torch.int16}  # by element size. Wider elements are cut into int32
# The constants of the SplitMix64 generator, as signed numbers.
_MULTIPLIERS = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def checksums_of(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Return an 8-byte checksum of each tensor's dtype, shape and contents.

    It synchronises once with each GPU. A checksum depends on the kind of device, but not on the
    strides, the thread count or the host.
    """
    sums: dict[int, list[int]] = {}
    for device in {tensor.device for tensor in tensors}:
        here = {at: one.detach() for at, one in enumerate(tensors) if one.device == device}
        sums.update(zip(here, _sums_on(device, [*here.values()]), strict=True))
    texts = (f"{one.dtype} {tuple(one.shape)} {sums[at]}" for at, one in enumerate(tensors))
    return [hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts]


def _sums_on(device: torch.device, tensors: list[torch.Tensor]) -> list[list[int]]:
    """The hash of each piece of each tensor."""
    most = _CPU_WORDS if device.type == "cpu" else _GPU_WORDS
    keys = _keys(min(most, max(one.numel() * _words_per_element(one) for one in tensors)), device)
    scratch = torch.empty_like(keys)
    sums = [
        [_hash(piece, keys, scratch) for piece in _pieces(one, most // _words_per_element(one))]
        for one in tensors
    ]
    values = iter(torch.stack([*itertools.chain(*sums)]).tolist())
    return [[*itertools.islice(values, len(own))] for own in sums]


def _words_per_element(tensor: torch.Tensor) -> int:
    return max(tensor.element_size() // 4, 1)


def _keys(count: int, device: torch.device) -> torch.Tensor:
    keys = torch.arange(1, count + 1, dtype=torch.int64, device=device)
    for multiplier in _MULTIPLIERS:
        keys *= multiplier
        keys ^= keys >> 30
    return keys.bitwise_or_(1)


def _pieces(tensor: torch.Tensor, most: int) -> Iterator[torch.Tensor]:
    """Views of at most `most` elements each. Where they are cut depends on the shape alone."""
    if tensor.numel() <= most:
        yield tensor
    elif rows := most // (tensor.numel() // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _pieces(row, most)


def _hash(piece: torch.Tensor, keys: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor:
    flat = piece.contiguous().as_strided([piece.numel()], [1])  # view(-1) may keep another stride
    words = flat.view(_WORD_TYPES.get(piece.element_size(), torch.int32))
    count = words.numel()
    return scratch[:count].copy_(words).mul_(keys[:count]).sum()

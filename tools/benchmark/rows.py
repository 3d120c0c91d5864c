"""The work that is measured. Imports no framework."""

from __future__ import annotations

import math
from dataclasses import dataclass

KIB = 1 << 10
MIB = 1 << 20


def _resnet50_sizes() -> tuple[int, ...]:
    """Element counts of ResNet-50's parameters: each convolution, then its norm's two vectors."""
    convolutions = [(64, 3, 7, 7)]
    inputs = 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            convolutions += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            if block == 0:
                convolutions.append((4 * width, inputs, 1, 1))
            inputs = 4 * width
    sizes = [size for shape in convolutions for size in (math.prod(shape), shape[0], shape[0])]
    return (*sizes, 1000 * inputs, 1000)


@dataclass(frozen=True)
class Allreduce:
    """An in-place sum of some tensors. Lower is better: the figure is seconds."""

    title: str
    sizes: tuple[int, ...]
    dtype: str = "float32"


@dataclass(frozen=True)
class Training:
    """A training step. Higher is better: the figure is its time alone over its time in a job."""

    title: str
    steps_per_block: int


ROWS: dict[str, Allreduce | Training] = {
    "4B": Allreduce("4 B, blocking", (1,)),
    "4KiB": Allreduce("4 KiB", (KIB,)),
    "256KiB": Allreduce("256 KiB", (64 * KIB,)),
    "4MiB": Allreduce("4 MiB", (MIB,)),
    "64MiB": Allreduce("64 MiB", (16 * MIB,)),
    "fp16": Allreduce("16 MiB of float16", (8 * MIB,), "float16"),
    "resnet": Allreduce("ResNet-50's 161 gradients", _resnet50_sizes()),
    "mlp": Training("Step efficiency, 94K-parameter MLP", 50),
    "transformer": Training("Step efficiency, 12.6M-parameter transformer", 2),
}

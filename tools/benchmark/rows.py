"""The work that is measured. Imports no framework."""

from __future__ import annotations

import math
from dataclasses import dataclass

KIB = 1 << 10
MIB = 1 << 20

IN_PYTHON = "Horovod", "Gloo"
IN_C = "MPI", "Floor"
PEERS = (*IN_PYTHON, *IN_C)
# The peer "MPI" is the fastest of these for each row.
MPIS = {"system": "Open MPI", "mpich": "MPICH", "intel": "Intel MPI"}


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
class Collective:
    """A call on some tensors. Lower is better: the figure is seconds.

    The sizes are those of the larger side: allgather's result, and the others' input.
    """

    title: str
    sizes: tuple[int, ...]
    peers: tuple[str, ...] = PEERS
    dtype: str = "float32"
    call: str = "allreduce"
    cpp_call: str = ""  # if Roundel is called from C++ instead of Python: the call in from_cpp.cpp


@dataclass(frozen=True)
class Training:
    """A training step. Higher is better: the figure is its time alone over its time in a job."""

    title: str
    model: str
    steps_per_block: int
    peers: tuple[str, ...] = (*IN_PYTHON, "Floor")
    is_sharded: bool = False


SIZES = {"256 KiB": 64 * KIB, "4 MiB": MIB, "64 MiB": 16 * MIB}  # in floats
OTHER_CALLS = "broadcast", "allgather", "reducescatter", "alltoall"
FEW_IN_FLIGHT, MANY_IN_FLIGHT = "10k", "100k"
DISTRIBUTED_SMALL = "all_reduce of 4 B against allreduce_"
DISTRIBUTED_GATHER = "all_gather_into_tensor of 32 MB against all_reduce"

ROWS: dict[str, Collective | Training] = {
    "4B": Collective("4 B, blocking", (1,)),
    "4B-cpp": Collective("4 B, from C++", (1,), IN_C, cpp_call="allreduce"),
    "4B-persistent": Collective("4 B, from C++, persistent", (1,), IN_C, cpp_call="persistent"),
    "4KiB": Collective("4 KiB", (KIB,)),
    **{size.replace(" ", ""): Collective(size, (count,)) for size, count in SIZES.items()},
    "fp16": Collective("16 MiB of float16", (8 * MIB,), IN_PYTHON, "float16"),
    "bf16": Collective("16 MiB of bfloat16", (8 * MIB,), ("Gloo",), "bfloat16"),
    "resnet": Collective("ResNet-50's 161 gradients", _resnet50_sizes()),
    **{
        f"{call}-{size.replace(' ', '')}": Collective(
            f"{call}, {size}", (count,), ("MPI",), call=call
        )
        for call in OTHER_CALLS
        for size, count in SIZES.items()
    },
    FEW_IN_FLIGHT: Collective("10,000 tensors of 64 B in flight", (16,) * 10_000, ()),
    MANY_IN_FLIGHT: Collective("100,000 of them", (16,) * 100_000, ()),
    "mlp": Training("Step efficiency, 94K-parameter MLP", "mlp", 20),
    "transformer": Training("Step efficiency, 12.6M-parameter transformer", "transformer", 1),
    "sharded": Training("The same with `shard=True`", "transformer", 1, ("Gloo",), is_sharded=True),
}

"""The checks, most important first, and the jobs that each takes on a given host."""

from dataclasses import dataclass, field

EACH_GPU = 0  # in a check's `ranks`, it stands for the number of GPUs


@dataclass(frozen=True)
class Check:
    """One check. `program` is a module of gpu_check.programs or a binary, with its arguments."""

    name: str
    title: str
    program: tuple[str, ...]
    ranks: tuple[int, ...]
    needs: tuple[str, ...] = ()  # keys of what gpu_check.host looks for
    path: str = "nccl"  # ROUNDEL_GPU_PATH
    fewest_ranks: int = 1
    can_be_staged: bool = True  # whether it is still worth running through host memory
    variables: dict[str, str] = field(default_factory=dict)
    proof: str = ""  # a pattern that its output must have, to show that it has tested something
    excuse: str = ""  # a pattern in the output of a failure, which means that the check is skipped
    kills_a_rank: bool = False  # the job then ends badly, and each other rank must give the proof
    seconds: int = 90

    @property
    def is_native(self) -> bool:
        return self.program[0] in ("gpu_checks", "doctor")


@dataclass(frozen=True)
class Job:
    """One launch of a check, on a number of ranks and through NCCL or the host."""

    check: Check
    ranks: int
    path: str

    def __str__(self) -> str:
        way = {"nccl": " through NCCL", "host": " through the host"}.get(self.path, "")
        return f"{self.check.name} on {self.ranks} rank{'s' * (self.ranks > 1)}{way}"


def _cases(pattern: str) -> tuple[str, ...]:
    return "gpu_checks", "--no-intro", "--no-colors", f"--test-case={pattern}"


def _keras(backend: str) -> Check:
    return Check(
        f"keras-{backend}",
        f"Keras on {backend}, against one process",
        ("on_keras",),
        (2,),
        needs=("roundel", "keras", backend),
        fewest_ranks=2,
        variables={"KERAS_BACKEND": backend},
        excuse="this .* sees no GPU",
    )


_TORCH = "roundel", "torch"

# It runs before the others, if any of them has more ranks than there are GPUs.
SHARING = Check(
    "sharing",
    "NCCL alone, on ranks that share a GPU",
    _cases("bare NCCL"),
    (),
    excuse="NCCL says: .*",
    seconds=45,
)

CHECKS = (
    Check(
        "train",
        "examples/train_digits.py learns, and has the weights of one process",
        ("train",),
        (2, 3, EACH_GPU),
        needs=_TORCH,
    ),
    Check(
        "conformance",
        "Random collectives, dtypes and ops, against a scalar oracle",
        _cases("conformance"),
        (3, 4),
    ),
    Check(
        "streams",
        "Sums keep their order behind a backlog on the program's stream",
        _cases("stream ordering"),
        (3, 4),
    ),
    Check(
        "process-sets",
        "The conformance suite in four overlapping process sets at once",
        _cases("process sets"),
        (3,),
        fewest_ranks=3,
    ),
    Check(
        "dead-peer",
        "A rank is killed while NCCL waits for it, and the others get free and raise",
        ("dead_peer",),
        (3,),
        needs=_TORCH,
        fewest_ranks=2,
        can_be_staged=False,
        proof="survived: ",
        kills_a_rank=True,
    ),
    Check(
        "abort",
        "A rank fails in mid-launch, and every communicator is aborted",
        _cases("abort"),
        (3,),
        can_be_staged=False,
        variables={"ROUNDEL_LOG_LEVEL": "fatal"},
    ),
    Check(
        "allocator",
        "PyTorch's dtypes, side streams, and reuse of memory by its caching allocator",
        ("tensors",),
        (2,),
        needs=_TORCH,
    ),
    Check(
        "jax",
        "Plain JAX: collectives under jit, and training against one process",
        ("on_jax",),
        (2,),
        needs=("roundel", "jax"),
        excuse="this JAX has no CUDA plugin",
        fewest_ranks=2,
    ),
    Check(
        "kernels",
        "Pack, unpack and strided copy, on any bits",
        _cases("kernels:*"),
        (1,),
        path="auto",
    ),
    Check(
        "sanitizer",
        "Those kernels under compute-sanitizer's memcheck",
        _cases("kernels:*"),
        (1,),
        needs=("compute-sanitizer",),
        excuse="Device not supported.*",
        path="auto",
    ),
    Check(
        "bandwidth",
        "Times the pack and unpack kernels against a device copy",
        _cases("bandwidth"),
        (1,),
        path="auto",
    ),
    Check(
        "overhead",
        "Times one allreduce against a bare ncclAllReduce",
        _cases("overhead"),
        (EACH_GPU, 2),
        can_be_staged=False,
    ),
    Check(
        "resnet-speed",
        "Times a step of ResNet-50 against DistributedDataParallel's",
        ("resnet", "float32"),
        (EACH_GPU,),
        needs=_TORCH,
    ),
    Check(
        "graph",
        "A captured training step has the weights of an eager one, and is timed against it",
        ("graphs",),
        (2, EACH_GPU),
        needs=_TORCH,
        can_be_staged=False,
    ),
    Check(
        "latency",
        "Times an allreduce of 4 bytes from Python against PyTorch's own group",
        ("small_calls",),
        (EACH_GPU,),
        needs=_TORCH,
    ),
    Check(
        "bfloat16",
        "Times a step of ResNet-50 in bfloat16 against DistributedDataParallel's",
        ("resnet", "bfloat16"),
        (EACH_GPU,),
        needs=_TORCH,
    ),
    Check(
        "fsdp",
        "Times a step of FSDP on Roundel's back end against PyTorch's own group",
        ("fsdp",),
        (EACH_GPU,),
        needs=_TORCH,
        fewest_ranks=2,
    ),
    Check(
        "fallback",
        "The conformance suite and the streams, staged through the host",
        _cases("conformance,stream ordering"),
        (3,),
        path="host",
    ),
    Check(
        "integrations",
        "prepare(), Checkpoint, Objective, DDP and FSDP, against one process",
        ("one_line",),
        (2,),
        needs=_TORCH,
    ),
    Check(
        "messages",
        "Send and receive, between collectives",
        ("messages",),
        (3,),
        needs=_TORCH,
        fewest_ranks=2,
    ),
    Check(
        "take-over",
        "DDP and messages in a script that asks PyTorch for NCCL, under --take-over nccl",
        ("take_over",),
        (2,),
        needs=_TORCH,
        fewest_ranks=2,
        variables={"ROUNDEL_TAKE_OVER": "nccl"},
        proof="Roundel carries the traffic",
    ),
    Check(
        "resnet-weights",
        "ResNet-50's weights against DistributedDataParallel's",
        ("resnet", "weights"),
        (2,),
        needs=_TORCH,
    ),
    Check(
        "report",
        "The report's times against PyTorch's events, and NVML's readings",
        ("report",),
        (2,),
        needs=_TORCH,
    ),
    Check("doctor", "The sums of roundel doctor", ("doctor",), (2,), proof="GPU: sums correct"),
    Check(
        "abort-connecting",
        "A rank fails while NCCL is connecting to it",
        _cases("abort while connecting"),
        (3,),
        fewest_ranks=2,
        can_be_staged=False,
        variables={"ROUNDEL_LOG_LEVEL": "fatal"},
    ),
    Check(
        "reduce-overhead",
        "torch.compile's CUDA graphs, around an optimizer and with a collective inside",
        ("graphs", "compiled"),
        (2,),
        needs=(*_TORCH, "gcc"),
        can_be_staged=False,
        excuse=".*working triton.*",
        seconds=180,
    ),
    *map(_keras, ("torch", "jax", "tensorflow")),
)


def jobs_of(check: Check, gpus: int, can_share: bool) -> list[Job]:
    """Return the jobs of a check. `can_share` says whether NCCL takes several ranks on one GPU.

    If it does not, a check that needs more ranks than there are GPUs runs twice: through NCCL with
    one rank on each GPU, and through host memory with all of its ranks.
    """
    counts = [count or gpus for count in check.ranks]
    most = gpus if check.path == "nccl" and not can_share else max(counts)
    ways = [(min(count, most), check.path) for count in counts]
    if check.can_be_staged and max(counts) > most:
        ways.append((max(counts), "host"))
    return [Job(check, *way) for way in dict.fromkeys(ways) if way[0] >= check.fewest_ranks]

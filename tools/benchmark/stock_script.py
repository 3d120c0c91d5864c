"""One rank of a script that knows nothing of Roundel. It prints the time of each workload."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import fully_shard

from benchmark.models import make_workload, step_timer
from benchmark.sampling import sample_for

MESSAGES = {"4 B": 1, "4 KiB": 1 << 10, "32 KiB": 1 << 13, "256 KiB": 1 << 16}
MESSAGES |= {"4 MiB": 1 << 20, "64 MiB": 1 << 24}  # in floats
WARM_UP = 3


def highest(number: float) -> float:
    tensor = torch.tensor(number, dtype=torch.float64)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return tensor.item()


def median_time(timed: Callable[[], float], seconds: float) -> float:
    for _ in range(WARM_UP):
        timed()
    return highest(statistics.median(sample_for(seconds, timed, highest)))


def check_same_weights(model: nn.Module) -> None:
    total = sum(one.detach().double().sum().item() for one in model.parameters())
    if highest(total) != -highest(-total):
        raise SystemExit("the ranks' weights differ")


def time_ddp(key: str, seconds: float, sends: bool = True) -> float:
    layers, optimizer, shape = make_workload(key)
    model = nn.parallel.DistributedDataParallel(layers, gradient_as_bucket_view=True)
    if not sends:
        model.register_comm_hook(None, noop_hook)
    median = median_time(step_timer(model, optimizer, shape, distributed.get_rank()), seconds)
    if sends:
        check_same_weights(model)
    return median


def time_fsdp(seconds: float) -> float:
    model, _, shape = make_workload("transformer")
    for module in [*model.children(), model]:
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    return median_time(step_timer(model, optimizer, shape, distributed.get_rank()), seconds)


def time_trainer(seconds: float) -> float:
    """A GPT-2 of 4 layers and 3.7M parameters, on 2 sequences of 64 tokens for each rank."""
    import transformers

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_args: Any, **_kwargs: Any) -> None:
            ends.append(time.perf_counter())

    sizes = {"vocab_size": 2048, "n_positions": 64, "n_embd": 256, "n_layer": 4, "n_head": 4}
    model: Any = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_dict(sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(2048, (512, 64))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=WARM_UP + max(int(10 * seconds), 5),
            per_device_train_batch_size=2,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()]).train()
    check_same_weights(model)
    return highest(statistics.median(end - start for start, end in pairwise(ends[WARM_UP:])))


def time_message(count: int, seconds: float) -> float:
    """Half the time of a tensor's way from rank 0 to rank 1 and back."""
    rank, sent, received = distributed.get_rank(), torch.zeros(count), torch.zeros(count)

    def there_and_back() -> float:
        sent.add_(1)
        started = time.perf_counter()
        if rank == 0:
            distributed.send(sent, 1)
            distributed.recv(received, 1)
        elif rank == 1:
            distributed.recv(received, 0)
            distributed.send(received, 0)
        return (time.perf_counter() - started) / 2

    median = median_time(there_and_back, seconds)
    if rank < 2 and not torch.equal(received, sent):
        raise SystemExit("a message has arrived changed")
    return median


def main(seconds: float) -> None:
    distributed.init_process_group("gloo")
    times = {
        "DDP's step for the MLP": time_ddp("mlp", seconds),
        "The same, sending nothing": time_ddp("mlp", seconds, sends=False),
        "DDP's step for the transformer": time_ddp("transformer", seconds),
        "FSDP2's step for the transformer": time_fsdp(seconds),
        **{f"Send of {size}": time_message(count, seconds / 8) for size, count in MESSAGES.items()},
        "Trainer's step for a small GPT-2": time_trainer(seconds),
    }
    if distributed.get_rank() == 0:
        print(f"times: {json.dumps(times)}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(float(sys.argv[1]))

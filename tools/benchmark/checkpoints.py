"""One rank of the time of a save, a restore and a commit, over that of a plain torch.save()."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import roundel.torch as hvd
from roundel.torch.elastic import TorchState

LAYER_SIZE = 100_000
LAYERS = {"100K parameters": 1, "25M parameters": 250}


def _time(action: Callable[[], object]) -> float:
    hvd.barrier()
    started = time.perf_counter()
    action()
    hvd.barrier()
    return time.perf_counter() - started


def _measure(layers: int, turns: int, folder: Path) -> dict[str, list[float]]:
    model = nn.ParameterList(torch.rand(LAYER_SIZE) for _ in range(layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model, optimizer = hvd.prepare(model, optimizer)
    checkpoint = hvd.Checkpoint(folder / "checkpoints", model=model, optimizer=optimizer)
    os.environ["ROUNDEL_STATE_DIR"] = str(folder / "commits")
    ratios: dict[str, list[float]] = {}

    def save_plainly() -> None:
        if hvd.rank() == 0:
            with (folder / "plain.pt").open("wb") as file:
                torch.save([model.state_dict(), optimizer.state_dict()], file)
                file.flush()
                os.fsync(file.fileno())

    @hvd.elastic.run
    def take_turns(state: TorchState) -> None:
        actions: dict[str, Callable[[], object]] = {
            "Checkpoint.save()": checkpoint.save,
            "Checkpoint.restore()": checkpoint.restore,
            "commit()": state.commit,
        }
        for _ in range(turns):
            torch.stack([weights.square().mean() for weights in model]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            plain = _time(save_plainly)
            for title, action in actions.items():
                ratios.setdefault(title, []).append(_time(action) / plain)

    take_turns(TorchState(model, optimizer))
    if hvd.rank() == 0 and not any((folder / "commits").glob("*.zip")):
        raise RuntimeError("commit() wrote no file")
    return ratios


def main(turns: int) -> None:
    hvd.init()
    ratios: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as own_folder:
        folder = Path(hvd.broadcast_object(own_folder))
        for size, layers in LAYERS.items():
            for title, samples in _measure(layers, turns, folder / size).items():
                ratios[f"{title}, {size}"] = samples
        hvd.barrier()
    hvd.print(json.dumps(ratios))


if __name__ == "__main__":
    main(int(sys.argv[1]))

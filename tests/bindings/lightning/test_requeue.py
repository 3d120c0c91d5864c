"""Saving and requeueing on Slurm's signal, with a mock scontrol."""

import contextlib
import os
import signal
import sys
import time
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import Callback
from torch.utils.data import DataLoader, IterableDataset

import roundel.torch as hvd
from support import launch
from support.lightning import DATA, JOBS, Model, alone, leaving_no_group, together
from support.ranks import on
from support.training import shared_folder


class Stream(IterableDataset):
    def __iter__(self):
        return (DATA[row] for row in range(len(DATA)))


class Signals(Callback):
    """Sends the last rank alone a signal, in the nth call of a hook."""

    def __init__(self, hook, nth, number=signal.SIGUSR1):
        self.calls = 0

        def count(trainer, *_args):
            self.calls += not trainer.sanity_checking
            if self.calls == nth and hvd.rank() == hvd.size() - 1:
                os.kill(os.getpid(), number)
                time.sleep(0.05)  # for another thread to take it

        setattr(self, hook, count)


class OneCycle(Model):
    """Asking for the number of steps makes Lightning start the loader before it resumes."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.held_out = []

    def setup(self, stage):
        if stage == "fit":
            self.steps = self.trainer.estimated_stepping_batches  # -1 for a stream

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.held_out.append(self.trainer.callback_metrics["held_out"])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)
        steps = self.steps if self.steps > 0 else 99
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def mock_scontrol(folder, ending=""):
    """It notes its arguments, and the checkpoints that are there by then."""
    note = f'echo "$@" $(cd {folder}; ls *.ckpt) >> {folder}/requeued'
    launch.write_program(folder / "scontrol", f"{note}\n{ending}")
    return {"PATH": launch.with_first_on_path(folder), "SLURM_JOB_ID": "42"}


@contextlib.contextmanager
def in_slurm(ending="", **variables):
    with shared_folder() as folder:
        slurm = hvd.broadcast_object(mock_scontrol(folder, ending) if hvd.rank() == 0 else None)
        with mock.patch.dict(os.environ, slurm | variables):
            yield folder


def loaders(data, n=1):
    return DataLoader(data, 3 * n, shuffle=not isinstance(data, Stream)), DataLoader(DATA, 7 * n)


def check_resumes(signals, step, data=DATA, variables=None, **options):
    """The two jobs must end as one unbroken process does."""
    options = {"max_epochs": 2, **options}
    alone(**options).fit(expected := OneCycle(), *loaders(data, hvd.size()))
    with in_slurm(**variables or {}) as folder:
        options["default_root_dir"] = folder
        with pytest.raises(SystemExit) as exited:
            together(callbacks=signals, **options).fit(first := OneCycle(), *loaders(data))
        assert (exited.value.code, first.global_step) == (None, step)
        job = "40_2" if "SLURM_ARRAY_JOB_ID" in os.environ else "42"
        assert (folder / "requeued").read_text() == f"requeue {job} hpc_ckpt_1.ckpt\n"

        trainer = together(**options)
        trainer.fit(second := OneCycle(seed=7), *loaders(data))
        trainer.validate(second, DataLoader(DATA, 7), verbose=False)  # which may load a checkpoint
    torch.testing.assert_close(second.state_dict(), expected.state_dict())
    history = [*first.held_out, *second.held_out]
    torch.testing.assert_close(history, [*expected.held_out, expected.held_out[-1]])
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


@on(*JOBS)
@leaving_no_group()
def test_a_signal_in_an_epoch_waits_for_the_optimizers_step():
    steps = 18 // hvd.size()
    signals = Signals("on_before_backward", steps + 3)
    as_by_srun = {"SLURM_NTASKS": str(hvd.size())}
    check_resumes(
        signals, -(-steps // 2) + 2, variables=as_by_srun, accumulate_grad_batches=2, max_epochs=3
    )


@on(*JOBS)
@leaving_no_group()
def test_a_stream_resumes_at_its_place():
    in_array = {"SLURM_ARRAY_JOB_ID": "40", "SLURM_ARRAY_TASK_ID": "2"}
    check_resumes(Signals("on_before_backward", 2, signal.SIGUSR2), 2, Stream(), in_array)


@on(*JOBS)
@leaving_no_group()
def test_a_validation_that_is_interrupted_is_done_again_in_full():
    check_resumes(Signals("on_validation_batch_end", 2), 18 // hvd.size())


@on(*JOBS)
@leaving_no_group()
def test_a_signal_at_the_end_of_an_epoch_resumes_with_the_next():
    check_resumes(Signals("on_train_epoch_end", 1), 4, limit_train_batches=4, max_steps=8)


@on(*JOBS)
@leaving_no_group()
def test_a_refusal_is_reported_and_the_programs_own_handler_stays():
    def fit(folder):
        signals = Signals("on_before_backward", 1)
        together(callbacks=signals, default_root_dir=folder, max_epochs=1).fit(
            Model(), DataLoader(DATA, 9)
        )

    refusal = pytest.raises(RuntimeError, match=r"failed: Not permitted.*saved .*hpc_ckpt_1")
    with in_slurm("echo Not permitted >&2; exit 1") as folder, refusal:
        fit(folder)
    heard = []
    with in_slurm() as folder:
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(hvd.rank()))
        fit(folder)
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        assert [one.name for one in folder.iterdir()] == ["scontrol"]
    assert heard == [hvd.rank()] * (hvd.rank() == hvd.size() - 1)


PROGRAM = """
import pathlib, sys, time, torch
from support.lightning import DATA, Model, together

folder = pathlib.Path(sys.argv[1])

class Slow(Model):
    def on_train_batch_end(self, *_):
        if self.global_step >= 3 and not self.trainer.ckpt_path:
            (folder / "running").touch()
            time.sleep(0.5)

trainer = together(default_root_dir=folder, max_epochs=4)
loader = torch.utils.data.DataLoader(DATA, 3, num_workers=1)
trainer.fit(model := Slow(), loader)
torch.save(model.state_dict(), folder / f"weights{trainer.global_rank}")
"""


@pytest.mark.full
@pytest.mark.parametrize("launcher", [(launch.ROUNDEL, "run"), ("mpirun",)], ids=["run", "mpirun"])
def test_a_signal_to_the_launcher_requeues_the_job_and_the_next_resumes(launcher, tmp_path):
    command = *launcher, "-np", 2, sys.executable, "-c", PROGRAM, tmp_path
    slurm = mock_scontrol(tmp_path)
    job = launch.start(command, slurm)
    launch.wait_until(lambda: (tmp_path / "running").exists() or job.poll() is not None, 120)
    job.send_signal(signal.SIGUSR1)
    finished = launch.finish(job)
    assert finished.returncode == 0, finished.stdout
    assert (tmp_path / "requeued").read_text() == "requeue 42 hpc_ckpt_1.ckpt\n"
    assert not (tmp_path / "weights0").exists()

    assert "Restored all states" in launch.succeed(command, slurm)
    alone(max_epochs=4).fit(expected := Model(), DataLoader(DATA, 6))
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"weights{rank}"), expected.state_dict())

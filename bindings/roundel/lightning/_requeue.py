"""Lightning's answer to Slurm's warning signal: save, and put the job back in the queue.

Lightning's own handler saves wherever the signal finds each rank, which may be in different steps,
or inside a collective. Here the handler only takes note, and the ranks agree between two steps.
"""

import os
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info

import roundel.torch as hvd
from roundel._compat import lightning as compat
from roundel.lightning._hooks import Hooks, evaluation_loops


class Requeue:
    """For one run of a Trainer. It does nothing outside a Slurm batch job."""

    def __init__(self, trainer: Trainer, hooks: Hooks) -> None:
        self._trainer = trainer
        self._job: str | None = hvd.broadcast_object(_job_id(), 0, "the Slurm job")
        self._preemption: hvd.Preemption | None = None
        if self._job is None:
            return
        hooks.around(compat.run_of(trainer), self._run)
        hooks.after((trainer.fit_loop.epoch_loop, "on_advance_end"), self._after_training_step)
        hooks.after((trainer.fit_loop, "on_advance_end"), self._after_epoch)
        hooks.after((trainer.fit_loop, "on_run_end"), self._after_training)
        for loop in *evaluation_loops(trainer), trainer.predict_loop:
            hooks.before(compat.step_of(loop), self._before_evaluation_step)

    def resume(self) -> None:
        """Lightning resumes by itself only if SLURM_NTASKS is set, which not every job has."""
        trainer = self._trainer
        is_due = self._job and trainer.state.fn == TrainerFn.FITTING and not trainer.ckpt_path
        if is_due and (path := compat.last_requeue_checkpoint(trainer)):
            compat.resume_from(trainer, path)

    def _run(self, run: Callable[[], Any]) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return run()
        # As in Lightning, a signal that the program handles itself stays its own.
        warnings = signal.SIGUSR1, signal.SIGUSR2
        free = [one for one in warnings if signal.getsignal(one) in (None, signal.SIG_DFL)]
        with hvd.Preemption(free) as self._preemption:
            return run()

    def _is_requested(self) -> bool:
        return self._preemption is not None and self._preemption.requested()

    def _after_training_step(self) -> None:
        trainer = self._trainer
        # A checkpoint holds no gradients, and the hooks at an epoch's end need its logged values.
        is_bad_time = compat.is_accumulating(trainer) or trainer.fit_loop.epoch_loop.done
        if not is_bad_time and self._is_requested():
            self._save_and_requeue()

    def _after_epoch(self) -> None:
        if not self._trainer.fit_loop.done and self._is_requested():
            # With max_steps, Lightning would otherwise resume after the last batch of a new epoch.
            self._trainer.fit_loop.epoch_loop.batch_progress.reset_on_run()
            self._save_and_requeue()

    def _before_evaluation_step(self) -> None:
        trainer = self._trainer
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        is_bad_time = is_fitting and (trainer.sanity_checking or compat.is_accumulating(trainer))
        if is_bad_time or not self._is_requested():
            return
        if is_fitting:
            # The totals so far are not saved. So say that the first batch has only just begun,
            # and the next job will do the whole validation.
            progress = trainer.fit_loop.epoch_loop.val_loop.batch_progress
            progress.reset_on_run()
            progress.increment_ready()
            progress.increment_started()
        self._save_and_requeue()

    def _after_training(self) -> None:
        """Lightning loads the newest such checkpoint for `test()` too, so it must not be stale."""
        has_one = compat.last_requeue_checkpoint(self._trainer) is not None
        if self._is_requested():
            self._save_and_requeue()
        if hvd.broadcast_object(has_one, 0, "whether the job was requeued"):
            self._save()

    def _save(self) -> str:
        own = compat.next_requeue_checkpoint(self._trainer)
        path: str = hvd.broadcast_object(own, 0, "the checkpoint's path")
        self._trainer.save_checkpoint(path, weights_only=False)
        return path

    def _save_and_requeue(self) -> NoReturn:
        trainer = self._trainer
        # Slurm answers a requeue with SIGTERM, for which Lightning's handler starts a collective.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for logger in trainer.loggers:
            logger.finalize("finished")
        path = self._save()
        trainer.strategy.checkpoint_io.teardown()  # which waits, if it writes in the background
        failure = _requeue(str(self._job)) if hvd.rank() == 0 else None
        if failure := hvd.broadcast_object(failure, 0, "the answer of scontrol"):
            raise RuntimeError(
                f"`scontrol requeue {self._job}` failed: {failure}. The job has saved {path}, and "
                "resumes from that if you submit it again. To let it requeue itself, submit it "
                "with sbatch --requeue"
            )
        rank_zero_info(f"Saved {path}, and requeued Slurm job {self._job}")
        raise SystemExit


def _job_id() -> str | None:
    """None outside Slurm, and in an interactive job."""
    if SLURMEnvironment.job_id() is None:
        return None
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _requeue(job: str) -> str | None:
    """Returns why it failed, if it did."""
    try:
        answer = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    if answer.returncode <= 0:  # below 0 it was killed, along with the job that it has requeued
        return None
    return answer.stderr.strip() or f"exit status {answer.returncode}"

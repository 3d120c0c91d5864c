"""Tests whose body runs on every rank of a job.

    @on(Job(2), Job(3))
    def test_sum():
        assert hvd.allreduce(...) == ...

A module's tests for one Job share one launch, made when pytest first needs one of them.
"""

import functools
import importlib
import inspect
import os
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import launch

_bodies = {}  # by module and job, then by name


@dataclass(frozen=True)
class Job:
    slots: int | tuple[int, ...]  # ranks, or the ranks on each pretend host
    settings: str = ""  # NAME=value ...
    simulates_gpus: bool = False
    is_full: bool = False  # only for tools/test --full

    def __str__(self):
        return f"{self.slots} {self.settings}".strip() + " full" * self.is_full


def on(*jobs):
    def decorate(body):
        path = Path(inspect.unwrap(body).__code__.co_filename)
        module = ".".join(path.relative_to(launch.ROOT / "tests").with_suffix("").parts)
        for job in jobs:
            _bodies.setdefault((module, str(job)), {})[body.__name__] = body

        cases = [pytest.param(job, marks=[pytest.mark.full] * job.is_full) for job in jobs]

        @pytest.mark.parametrize("job", cases, ids=str)
        def test(job):
            launch.need(isinstance(job.slots, int) or launch.can_pretend_hosts(), "Open MPI 4")
            reports, finished = _launch(module, job)
            ranks = job.slots if isinstance(job.slots, int) else sum(job.slots)
            mine = [reports.get(f"{body.__name__}.{rank}") for rank in range(ranks)]
            if any(mine):
                pytest.fail("\n".join(filter(None, mine)), pytrace=False)
            if None in mine:
                pytest.fail(f"an earlier test ended the job:\n{finished.stdout}", pytrace=False)
            assert finished.returncode == 0 or any(reports.values()), finished.stdout

        test.__name__ = body.__name__
        return test

    return decorate


@functools.cache
def _launch(module, job):
    with tempfile.TemporaryDirectory() as scratch:
        reports = Path(scratch, "reports")
        reports.mkdir()
        arguments = "-c", "from support.ranks import main; main()", module, job, reports
        if isinstance(job.slots, int):
            command = launch.python_on(job.slots, *arguments)
        else:
            command = launch.python_on_hosts(job.slots, scratch, *arguments)
        variables = dict(pair.split("=") for pair in job.settings.split())
        if job.simulates_gpus:
            variables |= launch.simulating_gpus(scratch)
        try:
            finished = launch.run(command, variables)
        except AssertionError as hang:
            finished = subprocess.CompletedProcess(command, 1, str(hang))
        return {path.name: path.read_text() for path in reports.iterdir()}, finished


def main():
    """One rank: an empty report for each test that passes, until one fails."""
    import roundel.numpy as hvd

    module, job, reports = sys.argv[1:]
    importlib.import_module(module)
    hvd.init()
    rank = hvd.rank()
    for name, body in _bodies[module, job].items():
        report = Path(reports, f"{name}.{rank}")
        print(f"rank {rank} starts {name}", flush=True)
        try:
            body()
            hvd.barrier()
        except BaseException:
            report.write_text(f"rank {rank}: {traceback.format_exc()}")
            os._exit(1)
        report.write_text("")

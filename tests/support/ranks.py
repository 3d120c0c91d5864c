"""Tests whose body runs on every rank of a job.

    @on(Job(2), THREE)
    def test_sum():
        assert hvd.allreduce(...) == ...

A module's selected tests for one Job share one launch, made when pytest first needs one of them.
A failure ends the launch, and the tests after it get another.
"""

import importlib
import inspect
import os
import re
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import launch

_faults = {}  # of each job and test that has run; empty if it passed


@dataclass(frozen=True)
class Job:
    slots: int | tuple[int, ...]  # ranks, or the ranks on each pretend host
    settings: str = ""  # NAME=value ...
    simulates_gpus: bool = False
    is_full: bool = False  # only for tools/test --full
    is_shared: bool = False  # by all modules, whose tests must leave the ranks as they found them
    python_path: str = ""

    @property
    def size(self):
        return self.slots if isinstance(self.slots, int) else sum(self.slots)

    def __str__(self):
        return f"{self.slots} {self.settings}".strip() + " full" * self.is_full


# Starting PyTorch takes longer than most modules' tests, so they share these.
# Buckets of 64 bytes make several, which then leave during backward.
ONE = Job(1, is_shared=True)
TWO = Job(2, is_shared=True)
THREE = Job(3, "ROUNDEL_BUCKET_SIZE=64 ROUNDEL_DEADLOCK_SECONDS=1", is_shared=True)
TWO_HOSTS = Job((2, 1), "ROUNDEL_BUCKET_SIZE=64", is_shared=True)


def on(*jobs):
    def decorate(body):
        path = Path(inspect.unwrap(body).__code__.co_filename)
        module = ".".join(path.relative_to(launch.ROOT / "tests").with_suffix("").parts)
        address = f"{module}:{body.__name__}"
        cases = [pytest.param(job, marks=[pytest.mark.full] * job.is_full) for job in jobs]

        @pytest.mark.parametrize("job", cases, ids=str)
        def test(job, request):
            launch.need(isinstance(job.slots, int) or launch.can_pretend_hosts(), "Open MPI 4")
            if (job, address) not in _faults:
                _run(job, _waiting_for(job, request.node))
            if _faults[job, address]:
                pytest.fail(_faults[job, address], pytrace=False)

        test.__name__, test.address, test.body = body.__name__, address, body
        return test

    return decorate


def run_modules(job, *modules):
    """Runs the tests of modules that pytest's own process must not import."""
    addresses = []
    for module in modules:
        source = (launch.ROOT / "tests" / f"{module.replace('.', '/')}.py").read_text()
        names = re.findall(r"^def (test_\w+)", source, re.M)
        assert names
        addresses += [f"{module}:{name}" for name in names]
    for start, address in enumerate(addresses):
        if (job, address) not in _faults:
            _run(job, addresses[start:])
    if faults := [f"{one}\n{_faults[job, one]}" for one in addresses if _faults[job, one]]:
        pytest.fail("\n".join(faults), pytrace=False)


def _waiting_for(job, first):
    items = first.session.items
    return [
        item.function.address
        for item in items[items.index(first) :]
        if hasattr(item.function, "address")
        and item.callspec.params["job"] == job
        and (job.is_shared or item.module is first.module)
    ]


def _run(job, addresses):
    reports, finished = _launch(job, addresses)
    for address in addresses:
        mine = [reports.get(f"{address}.{rank}") for rank in range(job.size)]
        is_last = address == addresses[-1]
        has_ended_job = None in mine or (is_last and finished.returncode != 0)
        ending = f"the job ended with {finished.returncode}:\n{finished.stdout}" * has_ended_job
        _faults[job, address] = "\n".join(filter(None, mine)) or ending
        if _faults[job, address]:
            return


def _launch(job, addresses):
    with tempfile.TemporaryDirectory() as scratch:
        reports = Path(scratch, "reports")
        reports.mkdir()
        Path(reports, "plan").write_text("\n".join(addresses))
        arguments = "-c", "from support.ranks import main; main()", reports
        if isinstance(job.slots, int):
            command = launch.python_on(job.slots, *arguments)
        else:
            command = launch.python_on_hosts(job.slots, scratch, *arguments)
        variables = dict(pair.split("=") for pair in job.settings.split())
        if job.python_path:
            variables["PYTHONPATH"] = job.python_path
        if job.simulates_gpus:
            variables |= launch.simulating_gpus(scratch)
        try:
            finished = launch.run(command, variables, launch.TIMEOUT * (1 + job.is_shared))
        except AssertionError as hang:
            finished = subprocess.CompletedProcess(command, 1, str(hang))
        return {path.name: path.read_text() for path in reports.iterdir()}, finished


def _body_at(address):
    module, name = address.split(":")
    test = getattr(importlib.import_module(module), name)
    return getattr(test, "body", test)


def main():
    """One rank: an empty report for each test that passes, until one fails."""
    import roundel.numpy as hvd

    reports = Path(sys.argv[1])
    bodies = {address: _body_at(address) for address in (reports / "plan").read_text().split()}
    hvd.init()
    rank = hvd.rank()
    for address, body in bodies.items():
        report = reports / f"{address}.{rank}"
        print(f"rank {rank} starts {address}", flush=True)
        try:
            body()
            hvd.barrier()
        except BaseException:
            report.write_text(f"rank {rank}: {traceback.format_exc()}")
            os._exit(1)
        report.write_text("")

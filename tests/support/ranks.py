"""Tests whose body runs on every rank of a job.

    @on(Job(2), THREE)
    def test_sum():
        assert hvd.allreduce(...) == ...

Starting a job takes longer than most tests, so all the selected tests of one Job share one launch,
which is made when pytest first needs one of them. Each must leave the ranks as it found them. A
failure ends the launch, and the tests after it get another. tests/in_rank.py is the ranks' side.
"""

import inspect
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import launch

_failures = {}  # by job and test; empty for a test that has passed


@dataclass(frozen=True)
class Job:
    """The ranks that a test runs on. Equal jobs are one launch."""

    slots: int | tuple[int, ...]  # ranks, or the ranks on each pretend host
    settings: str = ""  # NAME=value ...
    simulates_gpus: bool = False
    has_torch_for_fastai: bool = False
    is_full: bool = False  # only for tools/test --full
    name: str = ""  # for pytest's ids, and to keep a job apart from an equal one

    @property
    def size(self):
        return self.slots if isinstance(self.slots, int) else sum(self.slots)

    @property
    def marks(self):
        full = [pytest.mark.full] if self.is_full else []
        return [*full, pytest.mark.external] if self.has_torch_for_fastai else full

    def __str__(self):
        """Such as "3", "2+1" for two hosts, or "3-nccl"."""
        slots = (self.slots,) if isinstance(self.slots, int) else self.slots
        parts = "+".join(map(str, slots)), self.name, "full" * self.is_full
        return "-".join(filter(None, parts))


# The jobs of most tests. Buckets of 64 bytes make several, which are then sent during backward.
ONE = Job(1)
TWO = Job(2)
THREE = Job(3, "ROUNDEL_BUCKET_SIZE=64 ROUNDEL_DEADLOCK_SECONDS=1")
TWO_HOSTS = Job((2, 1), "ROUNDEL_BUCKET_SIZE=64")


def on(*jobs):
    """Makes the function a test with one case for each job."""

    def decorate(body):
        cases = [pytest.param(job, marks=job.marks) for job in jobs]

        def test(job, request):
            _check(request.node, job)

        test.__name__, test.body = body.__name__, body
        test.pytestmark = list(getattr(body, "pytestmark", []))
        test.__wrapped__, test.__signature__ = inspect.unwrap(body), inspect.signature(test)
        return pytest.mark.parametrize("job", cases, ids=str)(test)

    return decorate


def first_on(*_back_ends):
    """Run a Keras test on these back ends, and on the rest only with --full. See conftest.py."""
    return lambda body: body


class RankItem(pytest.Item):
    """A test of a module that only the ranks import."""

    def __init__(self, *, function_name, job, **options):
        super().__init__(name=f"{function_name}[{job}]", **options)
        self.originalname, self.job = function_name, job
        for mark in job.marks:
            self.add_marker(mark)

    def runtest(self):
        _check(self, self.job)

    def reportinfo(self):
        return self.path, None, self.name


def job_of(item):
    """The Job that a pytest item runs on, if any."""
    if isinstance(item, RankItem):
        return item.job
    return item.callspec.params["job"] if hasattr(item.function, "body") else None


def _address_of(item):
    return f"{item.path}::{item.originalname}"


def _check(item, job):
    """Fails unless the test passes on every rank. The first call for a job runs all its tests."""
    launch.need(isinstance(job.slots, int) or launch.can_pretend_hosts(), "Open MPI 4")
    address, items = _address_of(item), item.session.items
    if (job, address) not in _failures:
        _run(job, [_address_of(one) for one in items[items.index(item) :] if job_of(one) == job])
    if _failures[job, address]:
        pytest.fail(_failures[job, address], pytrace=False)


def _run(job, addresses):
    reports, finished = _launch(job, addresses)
    for index, address in enumerate(addresses):
        by_rank = [reports.get(f"{index}.{rank}") for rank in range(job.size)]
        is_last = address == addresses[-1]
        has_ended_job = None in by_rank or (is_last and finished.returncode != 0)
        ending = f"the job ended with {finished.returncode}:\n{finished.stdout}" * has_ended_job
        # A rank whose own assertion failed comes before those whose collectives failed with it.
        causes_first = sorted(filter(None, by_rank), key=lambda text: "AssertionError" not in text)
        _failures[job, address] = "\n".join(causes_first) or ending
        if _failures[job, address]:
            return


def _launch(job, addresses):
    with tempfile.TemporaryDirectory() as scratch:
        reports = Path(scratch, "reports")
        reports.mkdir()
        plan = Path(scratch, "plan")
        plan.write_text("\n".join(addresses))
        arguments = launch.ROOT / "tests/in_rank.py", "--reports", reports, f"@{plan}"
        if isinstance(job.slots, int):
            command = launch.python_on(job.slots, *arguments)
        else:
            command = launch.python_on_hosts(job.slots, scratch, *arguments)
        variables = dict(pair.split("=") for pair in job.settings.split())
        if job.has_torch_for_fastai:
            variables["PYTHONPATH"] = launch.path_for_fastai()
        if job.simulates_gpus:
            variables |= launch.simulating_gpus(scratch)
        process = launch.start(command, variables)
        try:
            finished = launch.finish(process, progress=lambda: set(reports.iterdir()))
        except AssertionError as hang:
            finished = subprocess.CompletedProcess(command, 1, str(hang))
        return {path.name: path.read_text() for path in reports.iterdir()}, finished

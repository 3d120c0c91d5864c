"""A bundle's `run`: runs the planned checks within the time limit, going on after failures."""

import argparse
import functools
import re
import signal
import sys
import time

from gpu_check import host, launch, plan
from gpu_check.options import parse
from gpu_check.record import Outcome, Record, Status

_SECONDS_TO_WIND_UP = 10
_DOCTEST_RAN = r"test cases: +[1-9]"  # it succeeds if its filter matches nothing


class Run:
    """One run of the checks on this host."""

    def __init__(self, options: argparse.Namespace, record: Record) -> None:
        self._deadline = time.monotonic() + 60 * options.minutes - _SECONDS_TO_WIND_UP
        self._is_rehearsal: bool = options.rehearse
        self._record = record
        self._notes = [
            "This run used a simulated GPU, so it shows nothing about real hardware."
        ] * options.rehearse
        self._why_over = "the time ran out; allow more with --minutes, or choose checks with --only"
        self._host = self._load()
        for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
            signal.signal(number, self._wind_up)

    def check(self, checks: list[plan.Check]) -> bool:
        gpus = len(self._host.gpus)
        if gpus:
            wanted = [job for one in checks for job in plan.jobs_of(one, gpus, can_share=True)]
            shares = any(job.path == "nccl" and job.ranks > gpus for job in wanted)
            can_share = shares and self._may_share_gpus()
            for check in checks:
                jobs = plan.jobs_of(check, gpus, can_share)
                if not jobs:
                    reason = f"it needs {check.fewest_ranks} ranks through NCCL"
                    self._record.add(Outcome(check.name, check.name, "skipped", reason))
                for job in jobs:
                    self._record.add(*self._run(job))
        return self._record.finish(self._notes)

    def _load(self) -> host.Host:
        found = host.examine(self._is_rehearsal)
        self._record.facts |= {"simulated": self._is_rehearsal, "gpus": found.gpus, **found.facts}
        problems = "\n".join(filter(None, map(found.missing.get, host.REQUIRED)))
        self._record.add(Outcome("load", "load", "failed" if problems else "passed", problems))
        return found

    def _wind_up(self, number: int, _frame: object) -> None:
        """End as if the time had run out, which keeps the running job's output and the summary."""
        self._deadline, self._why_over = 0, f"{signal.Signals(number).name} stopped the run"

    def _may_share_gpus(self) -> bool:
        outcome, output = self._run(plan.Job(plan.SHARING, len(self._host.gpus) + 1, "nccl"))
        self._record.add(outcome, output)
        if outcome.status == "passed":
            self._notes.append(
                "Some jobs had more ranks than there are GPUs, so ranks shared a GPU and NCCL "
                "sent their data through sockets. Those jobs test correctness, but not NVLink or "
                "speed."
            )
        # After any other failure the checks still try, but not if each would hang as this did.
        elif outcome.status == "skipped" or outcome.seconds >= plan.SHARING.seconds:
            self._notes.append(
                "NCCL did not accept ranks that share a GPU. Jobs through NCCL therefore had one "
                "rank for each GPU, and larger jobs went through host memory. With a single "
                "rank, NCCL only copies the data."
            )
            return False
        return True

    def _run(self, job: plan.Job) -> tuple[Outcome, str]:
        """Run one job, and return its outcome and its output."""
        outcome, start = functools.partial(Outcome, job.check.name, str(job)), time.monotonic()
        for need in *job.check.needs, *["nccl"] * (job.path == "nccl"):
            if reason := self._host.missing.get(need):
                return outcome("not run" if need in host.REQUIRED else "skipped", reason), ""
        if start >= self._deadline:
            return outcome("not run", self._why_over), ""

        def is_over() -> bool:
            return time.monotonic() >= min(start + job.check.seconds, self._deadline)

        ending = launch.run(job, len(self._host.gpus), self._is_rehearsal, is_over)
        status, reason = _judge(job, ending)
        if status == "failed" and time.monotonic() >= self._deadline:
            status, reason = "not run", self._why_over
        seconds = round(time.monotonic() - start, 1)
        return outcome(status, reason, seconds, ending.results()), ending.output


def _judge(job: plan.Job, ending: launch.Ending) -> tuple[Status, str]:
    check = job.check
    if ending.status is None:
        return "failed", f"it was stopped after {check.seconds} s"
    if ending.status != 0 and not check.kills_a_rank:
        excuse = check.excuse and re.search(check.excuse, ending.output)
        return (
            ("skipped", excuse[0])
            if excuse
            else ("failed", f"it exited with status {ending.status}")
        )
    proof = _DOCTEST_RAN if check.program[0] == "gpu_checks" else check.proof
    if len(re.findall(proof, ending.output)) < (job.ranks - 1 if check.kills_a_rank else 1):
        return "failed", f"too few of its ranks printed {proof!r}"
    return "passed", ""


def main() -> int:
    options = parse()
    try:
        record = Record(options.out)
    except OSError as error:
        sys.exit(f"error: cannot write to --out: {error}")
    launch.prepare_environment(options.rehearse)
    try:
        return 0 if Run(options, record).check(options.checks) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())

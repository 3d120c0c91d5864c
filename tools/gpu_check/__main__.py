"""A bundle's `run`: goes through the plan within its time, and past any failure."""

import argparse
import dataclasses
import re
import signal
import sys
import time

from gpu_check import host, launch, plan
from gpu_check.options import parse
from gpu_check.record import Outcome, Record, Status

_SECONDS_TO_WIND_UP = 10
_NOT_APPLICABLE = "not applicable: "  # a program that prints this is skipped


class Run:
    def __init__(self, options: argparse.Namespace, record: Record) -> None:
        self._deadline = time.monotonic() + 60 * options.minutes - _SECONDS_TO_WIND_UP
        self._is_rehearsal: bool = options.rehearse
        self._record = record
        self._notes = ["This was a simulation, and says nothing of hardware."] * options.rehearse
        self._host = self._load()

    def check(self, checks: list[plan.Check]) -> bool:
        gpus = len(self._host.gpus)
        if gpus:
            wanted = [job for one in checks for job in plan.jobs_of(one, gpus, can_share=True)]
            shares = any(job.path == "nccl" and job.ranks > gpus for job in wanted)
            can_share = shares and self._nccl_takes_shared_gpus()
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

    def _nccl_takes_shared_gpus(self) -> bool:
        outcome, output = self._run(plan.Job(plan.SHARING, len(self._host.gpus) + 1, "nccl"))
        can_share = self._record.facts["nccl_shares_gpus"] = outcome.status == "passed"
        if can_share:
            self._notes.append(
                "Ranks that outnumbered the GPUs took turns on them, and NCCL carried their data "
                "through sockets. That shows results, and nothing of NVLink or of speed."
            )
        else:
            self._notes.append(
                "NCCL did not take ranks that share a GPU, so it had one rank on each, and larger "
                "jobs went through the host. With one rank it only copies."
            )
        # It is NCCL's right to refuse, and no fault of Roundel's.
        if not can_share and (refusal := re.search("NCCL says: .*", output)):
            outcome = dataclasses.replace(outcome, status="skipped", reason=refusal[0])
        self._record.add(outcome, output)
        return can_share

    def _run(self, job: plan.Job) -> tuple[Outcome, str]:
        check, start = job.check, time.monotonic()
        for need in *check.needs, *["nccl"] * (job.path == "nccl"):
            if reason := self._host.missing.get(need):
                is_required = need in host.REQUIRED
                return Outcome(
                    check.name, str(job), "not run" if is_required else "skipped", reason
                ), ""
        limit = min(check.seconds, self._deadline - start)
        ending = launch.Ending(None, "")
        if limit > 0:
            ending = launch.run(job, len(self._host.gpus), self._is_rehearsal, limit)
        status, reason = _judge(job, ending, had_its_time=limit == check.seconds)
        seconds = round(time.monotonic() - start, 1)
        results = ending.lines_after("result: ")
        return Outcome(check.name, str(job), status, reason, seconds, results), ending.output


def _judge(job: plan.Job, ending: launch.Ending, had_its_time: bool) -> tuple[Status, str]:
    if ending.status is None and had_its_time:
        return "failed", f"it was stopped after {job.check.seconds} s"
    if ending.status is None:
        return "not run", f"the time ran out; see --minutes, or use --only {job.check.name}"
    if excuses := ending.lines_after(_NOT_APPLICABLE):
        return "skipped", excuses[0]
    if job.check.proof:
        proofs = len(ending.lines_after(job.check.proof))
        if proofs != job.ranks - 1:
            return "failed", f"{proofs} of {job.ranks - 1} ranks printed {job.check.proof!r}"
    elif ending.status != 0:
        return "failed", f"it ended with status {ending.status}"
    return "passed", ""


def main() -> int:
    options = parse()
    try:
        record = Record(options.out)
    except OSError as error:
        sys.exit(f"error: cannot write to --out: {error}")
    # An exception stops the job that is running, where the signal would leave it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    launch.prepare_environment(options.rehearse)
    try:
        return 0 if Run(options, record).check(options.checks) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())

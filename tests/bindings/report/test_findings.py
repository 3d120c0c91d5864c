"""The rules, on made-up records of more ranks than a test can start."""

import random

import pytest

from roundel._report.findings import diagnose
from roundel._report.run import Run, Split

STEPS = 40
PHASES = list(vars(Split()))


def run_of(size, own_work, bytes_per_step=10**8, sees_model=True, waits=True):
    """`own_work(rank, step)` gives milliseconds by phase, and all wait for the slowest."""
    work = [[own_work(rank, step) for step in range(STEPS)] for rank in range(size)]
    for across in zip(*work, strict=True):
        slowest = max(sum(one.values()) for one in across)
        for one in across:
            one["waiting"] = (slowest - sum(one.values())) * waits
    records = []
    for rank, steps in enumerate(work):
        seconds = {phase: [one.get(phase, 0) / 1000 for one in steps] for phase in PHASES}
        counts = {"steps": 1, "samples": 8, "bytes": bytes_per_step, "lot": 0}
        rows = {name: [count] * STEPS for name, count in counts.items()}
        gauges = "seconds", "cpus_busy", "cpu_demand", "gpu_busy", "gpu_celsius"
        records.append(
            {
                "rank": rank,
                "host": f"host{rank // 2}",
                "cpus": [rank],
                "cpu_quota": 0,
                "parameters": bytes_per_step // 4,
                "sees_model": sees_model,
                "rows": {"width": 1, "seconds": seconds, "drawn": seconds, **rows},
                "after_last_step": {},
                "readings": {gauge: [] for gauge in gauges},
            }
        )
    return Run({"size": size, "ranks": records})


def findings_of(*arguments):
    return diagnose(run_of(*arguments))[1]


def test_stalls_that_take_turns_are_put_down_to_their_phase():
    (found,) = findings_of(8, lambda rank, step: {"compute": 20, "data": 120 * (step % 8 == rank)})
    assert (found.kind, found.share) == ("input-bound", pytest.approx(120 / 140))
    assert "num_workers" in found.advice
    (found,) = findings_of(8, lambda rank, step: {"compute": 20 + 120 * (step % 8 == rank)})
    assert (found.kind, found.share) == ("uneven-steps", pytest.approx(105 / 140))


def test_a_slow_host_has_all_its_ranks_named():
    (found,) = findings_of(6, lambda rank, _: {"compute": {2: 60, 3: 61}.get(rank, 20)})
    assert found.title == "2 stragglers: rank 2 on host1, rank 3 on host1"
    assert (found.ranks, found.hosts) == ([2, 3], ["host1"])


def test_a_teacher_is_not_taken_for_validation():
    (found,) = findings_of(4, lambda rank, _: {"compute": 10, "evaluation": 40 + 80 * (rank == 1)})
    assert (found.kind, found.ranks) == ("straggler", [1])
    (found,) = findings_of(4, lambda rank, _: {"compute": 10, "evaluation": 80 * (rank == 1)})
    assert (found.kind, found.ranks) == ("idle-ranks", [1])


def test_jitter_is_healthy_and_a_blind_spot_is_owned():
    dice = random.Random(1)

    def verdict(**options):
        run = run_of(
            16, lambda *_: {"data": dice.uniform(0, 6), "compute": dice.gauss(60, 3)}, **options
        )
        return diagnose(run)[0]

    assert verdict().title == "Healthy"
    for blind in verdict(sees_model=False), verdict(bytes_per_step=4, waits=False):
        assert (blind.kind, blind.title) == ("healthy", "Healthy, as far as can be seen")

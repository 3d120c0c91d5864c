"""Diagnoses why a run is slow. docs/report.md states these rules, and must change with them."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from roundel._report.run import Rank, Run
from roundel._report.words import counted, duration, figure, size

# The share of a step that must be lost before a cause is reported.
_SPREAD_LOSS = 0.25  # by all ranks: to input, to communication or to each other
_LOSS_TO_ONE_RANK = 0.15  # by the others, in waiting for one rank

_FEWEST_STEPS = 5
_STEADY = 0.75  # the share of the steps in which a straggler is last
_THREADS_PER_CPU = 1.25
_SMALL_BYTES = 4 << 20
_TOKEN_BYTES = 256  # less traffic in a step than this is metrics, and not gradients
_SHORT_SECONDS = 0.005
_FULL_CPUS = 0.9
_HOT_CELSIUS = 83
_MOST_NAMED = 4

_SHARE_VALIDATION = (
    "Let every rank validate its own part of the data: hvd.prepare(loader, evaluation=True) "
    "divides a loader among the ranks, and hvd.average_metric() combines the results."
)


@dataclass(frozen=True)
class Finding:
    """One cause of slowness, with the evidence for it and what to do."""

    kind: str
    title: str
    evidence: str
    advice: str
    share: float = 0  # of a step's time that it costs
    ranks: list[int] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)


def diagnose(run: Run) -> tuple[Finding, list[Finding]]:
    """Return the verdict, and the list of all findings, which starts with the verdict."""
    if run.steps < _FEWEST_STEPS:
        return _too_short(run), []
    idle = _idle_ranks(run)
    found = [_straggler(run), idle]
    # Waiting is put down to one cause: a rank, or else the ranks' input, or else their batches.
    if any(found):
        found.append(_input_bound(run, 0))
    else:
        by_input = _input_bound(run, run.waiting_for_input)
        found += by_input, _uneven_steps(run, run.waiting_for_input if by_input else 0)
    found += _communication_bound(run), None if idle else _idle_at_the_end(run)
    findings = sorted(filter(None, found), key=lambda finding: -finding.share)
    if small := _small_model(run):
        # With a step this short, no tuning gains as much as running several jobs side by side.
        is_short = run.ranks[0].typical("total") < 2 * _SHORT_SECONDS
        findings.insert(0 if is_short else len(findings), small)
    if crowded := _oversubscribed(run):
        findings.insert(0, crowded)  # it can be the cause of all the others
    return (findings[0] if findings else _healthy(run)), findings


def _too_short(run: Run) -> Finding:
    return Finding(
        "too-short",
        "Too few steps to judge",
        f"{counted(run.steps, 'step')} came after the warm-up, and a diagnosis needs at least "
        f"{_FEWEST_STEPS}.",
        "Train for longer. If the job did take more steps, they were not recognized: the report "
        "counts calls of a PyTorch optimizer's step() that are not compiled, or else repeats of "
        "the largest allreduce that has the same name in every step.",
    )


def _healthy(run: Run) -> Finding:
    where = "in the model" if run.sees_model else "on their own work"
    advice = (
        "To go faster, speed up the model itself or add ranks. `roundel scale` measures how much "
        "more ranks would gain."
    )
    unseen = ""
    if not run.sees_model:
        unseen += (
            " The report cannot tell data loading from compute in this program, so slow data "
            "loading would not show."
        )
    if run.size > 1 and run.bytes_per_step < _TOKEN_BYTES and run.mean.own > 0.99 * run.mean.total:
        unseen += (
            " The gradients do not pass through Roundel, so time spent waiting for other ranks "
            "would count as compute."
        )
    title = "Healthy, as far as can be seen" if unseen else "Healthy"
    evidence = f"The ranks spend {run.mean.model / run.mean.total:.0%} of each step {where}."
    return Finding("healthy", title, evidence + unseen, advice)


def _input_bound(run: Run, waiting: float) -> Finding | None:
    outside = statistics.median_low(rank.mean.outside for rank in run.ranks)
    if (share := (outside + waiting) / run.mean.total) < _SPREAD_LOSS:
        return None
    evidence = f"{share:.0%} of each step ({duration(outside + waiting)}) is lost outside the model"
    if run.mean.data > run.mean.other:
        evidence += ", mostly in waiting for a DataLoader."
        advice = (
            "Raise the DataLoader's num_workers, and set persistent_workers=True. On a GPU, also "
            "set pin_memory=True."
        )
    else:
        evidence += ", mostly not in a DataLoader."
        advice = (
            "Look at what the loop does between optimizer.step() and the next call of the model. "
            "Prepare batches in a DataLoader with workers, and log and save less often."
        )
    if waiting > outside / 10:
        evidence += (
            f" For {duration(waiting)} of that, a rank is waiting for another rank to load its "
            "data."
        )
    busy = statistics.fmean(rank.gauge("cpus_busy") or 0 for rank in run.ranks)
    if busy >= _FULL_CPUS:
        evidence += f" The ranks' CPUs are {busy:.0%} busy."
        advice += (
            " Workers need idle CPUs, so request more CPUs for the job, or preprocess the data "
            "once and keep it in memory or on the GPU."
        )
    return Finding("input-bound", "Input-bound", evidence, advice, share)


def _straggler(run: Run) -> Finding | None:
    """Find a rank that is slower than the others in most steps."""
    if len(run.ranks) < 2:
        return None
    slow = max(run.ranks, key=lambda rank: rank.typical("own"))
    rest = [rank for rank in run.ranks if rank is not slow]
    lag = {
        phase: slow.typical(phase) - statistics.median(rank.typical(phase) for rank in rest)
        for phase in ("own", "outside", "compute", "evaluation")
    }
    is_late = [
        row.drawn.own > statistics.median(rank.rows[at].drawn.own for rank in rest)
        for at, row in enumerate(slow.rows)
    ]
    share = _share_lost(run, rest, lag["own"])
    worst = max(("outside", "compute", "evaluation"), key=lag.__getitem__)
    if share < _LOSS_TO_ONE_RANK or statistics.fmean(is_late) < _STEADY:
        return None
    if worst == "evaluation" and not _all_evaluate_in_each_step(run):
        return None
    evidence = (
        f"Its steps take {duration(lag['own'])} longer than those of the other ranks, which lose "
        f"{share:.0%} of their time waiting for it."
    )
    if worst == "outside":
        evidence += " The difference is outside the model."
        advice = (
            "Check whether that rank has more data to load or a slower disk, and whether it does "
            "logging or saving that the others do not."
        )
    else:
        evidence += " The difference is in the model." * run.sees_model
        advice = (
            "Check whether another program is using that rank's GPU or CPUs, whether its device "
            "is slower or hotter, and whether its batches are larger. To leave out a GPU or a "
            "host, list the others with --gpus or -H."
        )
    if not run.sees_model:
        advice += (
            " The report cannot tell data loading from compute in this program. If batches are "
            "prefetched, loading may be equally slow on every rank, and this rank just finishes "
            "last."
        )
    if (celsius := slow.gauge("gpu_celsius") or 0) >= _HOT_CELSIUS:
        evidence += f" Its GPU is at {celsius:.0f} °C, so it may be throttling."
    alike = [
        rank for rank in run.ranks if slow.typical("own") - rank.typical("own") < lag["own"] / 4
    ]
    if len(alike) == 1:
        return _about([slow], "straggler", f"One straggler: {slow.name}", evidence, advice, share)
    names = ", ".join(rank.name for rank in alike[:_MOST_NAMED])
    if len(alike) > _MOST_NAMED:
        names += ", ..."
    evidence = f"The slowest is {slow.name}. {evidence}"
    return _about(alike, "straggler", f"{len(alike)} stragglers: {names}", evidence, advice, share)


def _all_evaluate_in_each_step(run: Run) -> bool:
    """Whether every step runs a model without gradients, such as a teacher or a frozen backbone."""
    return all(rank.typical("evaluation") > 0 for rank in run.ranks)


def _idle_ranks(run: Run) -> Finding | None:
    """Find a rank whose occasional long steps, such as validation, keep the others waiting."""

    def now_and_then(rank: Rank) -> float:
        return rank.mean.own - rank.typical("own") + (0 if is_usual else rank.typical("evaluation"))

    is_usual = _all_evaluate_in_each_step(run)
    if len(run.ranks) < 2:
        return None
    busy = max(run.ranks, key=now_and_then)
    rest = [rank for rank in run.ranks if rank is not busy]
    extra = now_and_then(busy) - max(map(now_and_then, rest))
    if (share := _share_lost(run, rest, extra)) < _LOSS_TO_ONE_RANK:
        return None
    evaluation = busy.mean.evaluation - max(rank.mean.evaluation for rank in rest)
    if evaluation > extra / 20:  # its data may take far longer than its model
        task, advice = "validates", _SHARE_VALIDATION
    else:
        task, advice = "validates, saves or logs", f"{_SHARE_VALIDATION} Save and log less often."
    evidence = (
        f"It works alone for {duration(extra * run.steps)} in all, and the others lose "
        f"{share:.0%} of their time waiting for it."
    )
    title = f"Ranks are idle while {busy.name} {task}"
    return _about([busy], "idle-ranks", title, evidence, advice, share)


def _idle_at_the_end(run: Run) -> Finding | None:
    """Find a rank that validates alone after the last training step."""

    def validation(rank: Rank) -> float:
        last = rank.after_last_step
        return last.evaluation and last.evaluation + last.data

    if len(run.ranks) < 2:
        return None
    *_, next_busiest, busy = sorted(run.ranks, key=validation)
    alone = validation(busy) - validation(next_busiest)
    share = alone / (run.steps * run.mean.total + validation(busy))
    if share < _LOSS_TO_ONE_RANK:
        return None
    title = f"Ranks are idle while {busy.name} validates"
    evidence = (
        f"After the last step it works alone for {duration(alone)}, or {share:.0%} of the run."
    )
    return _about([busy], "idle-ranks", title, evidence, _SHARE_VALIDATION, share)


def _share_lost(run: Run, waiters: list[Rank], cause: float) -> float:
    return min(cause, statistics.median(rank.mean.waiting for rank in waiters)) / run.mean.total


def _about(
    ranks: list[Rank], kind: str, title: str, evidence: str, advice: str, share: float
) -> Finding:
    hosts = list(dict.fromkeys(rank.record["host"] for rank in ranks))
    return Finding(kind, title, evidence, advice, share, [rank.number for rank in ranks], hosts)


def _uneven_steps(run: Run, explained: float) -> Finding | None:
    share = (run.mean.waiting - explained) / run.mean.total
    if share < _SPREAD_LOSS or (_is_small(run) and run.mean.waiting < _SHORT_SECONDS):
        return None
    return Finding(
        "uneven-steps",
        "The ranks wait for each other",
        f"Waiting takes {share:.0%} of each step, and it is not always the same rank that is late.",
        "Give the ranks batches of similar cost, for example by grouping samples by length, and "
        "check for other programs on their hosts. With backward_passes_per_step, the ranks "
        "synchronize less often.",
        share,
    )


def _communication_bound(run: Run) -> Finding | None:
    seconds = run.mean.communication
    share = seconds / run.mean.total
    if share < _SPREAD_LOSS or run.size == 1 or (_is_small(run) and seconds < _SHORT_SECONDS):
        return None
    advice = (
        "Compute more between reductions, with a larger batch or with backward_passes_per_step, "
        "or halve the traffic with compression=hvd.Compression.fp16."
    )
    if len({rank.record["host"] for rank in run.ranks}) > 1:
        advice += " Check that --network-interfaces names the fast network, or use fewer hosts."
    evidence = (
        f"{share:.0%} of each step ({duration(seconds)}) is communication that does not overlap "
        f"with compute. Each step reduces {size(run.bytes_per_step)}."
    )
    return Finding("communication-bound", "Communication-bound", evidence, advice, share)


def _is_small(run: Run) -> bool:
    parameters = run.ranks[0].record["parameters"]
    is_light = max(run.bytes_per_step, 4 * parameters) <= _SMALL_BYTES
    return is_light and run.least_in_model < _SHORT_SECONDS


def _small_model(run: Run) -> Finding | None:
    if not _is_small(run):
        return None
    parameters = run.ranks[0].record["parameters"]
    extent = (
        counted(parameters, "parameter")
        if parameters
        else f"{size(run.bytes_per_step)} of gradients"
    )
    evidence = (
        f"The model has {extent}, and a typical step on the fastest rank computes for only "
        f"{duration(run.least_in_model)}. Most of that is fixed overhead, which more ranks "
        "cannot reduce."
    )
    if gpus := [busy for rank in run.ranks if (busy := rank.gauge("gpu_busy")) is not None]:
        evidence += f" The GPUs are {statistics.fmean(gpus):.0%} busy."
    return Finding(
        "small-model",
        "The model is too small for more ranks",
        evidence,
        "Train on one rank, with a larger batch if the model still learns as well. Use `roundel "
        "sweep` to run other experiments on the remaining GPUs or CPUs.",
    )


def _oversubscribed(run: Run) -> Finding | None:
    by_host = defaultdict(list)
    for rank in run.ranks:
        by_host[rank.record["host"]].append(rank)
    crowded = {}
    for host, ranks in by_host.items():
        cpus = len({cpu for rank in ranks for cpu in rank.record["cpus"]})
        cpus = min(cpus, ranks[0].record["cpu_quota"] or cpus)
        threads = sum(rank.gauge("cpu_demand") or 0 for rank in ranks)
        if threads > _THREADS_PER_CPU * cpus:
            crowded[host] = threads, cpus, len(ranks)
    if not crowded:
        return None
    host, (threads, cpus, count) = next(iter(crowded.items()))
    if count > cpus:
        advice = f"Start at most {counted(cpus, 'rank')} on that host, or request more CPUs."
    else:
        advice = (
            f"Give each rank {counted(cpus // count, 'thread')}. `roundel run` does that by "
            "itself, unless OMP_NUM_THREADS is set or the program calls torch.set_num_threads()."
        )
    return Finding(
        "oversubscribed",
        "Threads are oversubscribed",
        f"On {host}, {figure(threads)} threads on average compete for {counted(cpus, 'CPU')}.",
        advice,
        1 - cpus / threads,
        [rank.number for crowded_host in crowded for rank in by_host[crowded_host]],
        list(crowded),
    )

"""The project's targets for two ranks, and whether a run's figures meet them."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmark import simulated, tcp
from benchmark.rows import (
    DISTRIBUTED_GATHER,
    DISTRIBUTED_SMALL,
    FEW_IN_FLIGHT,
    MANY_IN_FLIGHT,
    OTHER_CALLS,
    ROWS,
)
from benchmark.table import Figures, fastest_mpi

Verdict = tuple[bool, str]  # whether a target is met, and its figure in words


class Speed(NamedTuple):
    key: str
    peer: str
    least: float  # for the peer's time over Roundel's


class Efficiency(NamedTuple):
    key: str
    least: float
    below_floor: float | None = None  # coming this close to the floor meets it too


SPEEDS = [
    *(Speed(key, peer, 50) for key in ("4B", "4KiB") for peer in ("Horovod", "Gloo")),
    *(Speed(key, "MPI", 0.5) for key in ("4B-cpp", "4B-persistent")),
    *(Speed(key, "MPI", 2) for key in ("256KiB", "4MiB")),
    *(Speed(key, "Floor", 0.75) for key in ("64MiB", "resnet")),
    *(Speed(key, "MPI", 1) for key in ROWS if key.startswith(OTHER_CALLS)),
]
EFFICIENCIES = [
    Efficiency("mlp", 0.92, below_floor=0.03),
    Efficiency("transformer", 0.96),
    Efficiency("sharded", 1.12),
]
MOST_FOR_DISTRIBUTED = {DISTRIBUTED_SMALL: 2, DISTRIBUTED_GATHER: 1}
LEAST_OVER_TCP = {"4B": 0.5, "256KiB": 1, "4MiB": 1, "64MiB": 1.4}  # of MPI's speed
LEAST_TCP_EFFICIENCY = 0.8
LEAST_OF_LINK = 0.9
MOST_SIMULATED = 1.1  # of the better MPI's time
MOST_GROWTH = 12  # of the time, from few tensors in flight to many


def print_verdicts(figures: Figures) -> None:
    if results := list(verdicts(figures)):
        print(f"Targets met: {sum(is_met for is_met, _ in results)} of {len(results)}.")
    for is_met, words in results:
        print(f"  {'Met.   ' if is_met else 'Missed.'} {words}")


def verdicts(figures: Figures) -> Iterator[Verdict]:
    """One for each target that was measured."""
    ours = figures.get("Roundel", {})
    for key, peer, least in SPEEDS:
        if key in figures.get(peer, {}):
            speed = figures[peer][key] / ours[key]
            name = fastest_mpi(figures, key) if peer == "MPI" else peer
            yield speed >= least, f"{ROWS[key].title}: {speed:.3g}x {name} (at least {least})"
    for target in EFFICIENCIES:
        if target.key in ours:
            yield _judge_step(target, ours[target.key], figures.get("Floor", {}).get(target.key))
    for title, most in MOST_FOR_DISTRIBUTED.items():
        if (ratio := ours.get(f"distributed {title}")) is not None:
            yield (
                ratio <= most,
                f"torch.distributed, {title}: {ratio:.3g}x the time (at most {most})",
            )
    for key in ours:
        if (title := key.removeprefix("unchanged ")) != key and "nothing" not in title:
            speed, least = figures["Gloo"][key] / ours[key], 2 if title.endswith("MLP") else 1
            yield speed >= least, f"{title}: {speed:.3g}x torchrun's speed (at least {least})"
    if FEW_IN_FLIGHT in ours and MANY_IN_FLIGHT in ours:
        growth = ours[MANY_IN_FLIGHT] / ours[FEW_IN_FLIGHT]
        words = f"Ten times the tensors in flight: {growth:.3g}x the time (at most {MOST_GROWTH})"
        yield growth <= MOST_GROWTH, words
    yield from _judge_networks(figures)


def _judge_networks(figures: Figures) -> Iterator[Verdict]:
    ours = figures.get("Roundel", {})
    if (efficiency := ours.get(f"tcp {tcp.STEP}")) is not None:
        for key, least in LEAST_OVER_TCP.items():
            speed = figures[tcp.MPI][f"tcp {key}"] / ours[f"tcp {key}"]
            yield speed >= least, f"{ROWS[key].title} over TCP: {speed:.3g}x MPI (at least {least})"
        is_met, words = _judge_step(Efficiency(tcp.STEP, LEAST_TCP_EFFICIENCY), efficiency, None)
        yield is_met, f"{words}, over TCP"
    if (share := ours.get("link 2")) is not None:
        words = f"Two ranks on each host: {share:.1%} of the link (at least {LEAST_OF_LINK:.0%})"
        yield share >= LEAST_OF_LINK, words
    for hosts in simulated.hosts_in(figures):
        for name in simulated.DATA, simulated.VOTED:
            worst = max(simulated.ratios(figures, name, hosts).values())
            words = f"{name}, {hosts} simulated hosts: up to {worst:.3g}x the better MPI's time"
            yield worst <= MOST_SIMULATED, f"{words} (at most {MOST_SIMULATED})"


def _judge_step(target: Efficiency, efficiency: float, floor: float | None) -> Verdict:
    is_met, bound = efficiency >= target.least, f"at least {target.least}"
    if target.below_floor is not None and floor is not None:
        is_met |= efficiency >= floor - target.below_floor
        bound += f", or within {target.below_floor} of the floor's {floor:.3f}"
    return is_met, f"{ROWS[target.key].title}: {efficiency:.3f} ({bound})"

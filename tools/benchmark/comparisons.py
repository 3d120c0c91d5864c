"""The comparisons that --rows chooses from. Each runs jobs, and prints and returns figures."""

import argparse
import math
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial

from benchmark import network, peers, simulated, tcp
from benchmark.job import Contender
from benchmark.launcher import LAUNCHERS, compare_with_mpirun
from benchmark.paired import compare_in_pairs
from benchmark.rows import FEW_IN_FLIGHT, MPIS, PEERS, ROWS, Training
from benchmark.stock import compare_with_torchrun
from benchmark.sweep import TRIALS, compare_with_xargs
from benchmark.table import Figures, fastest_mpi, print_table, size_text, time_text

LIBRARIES = ["Roundel", *PEERS]
KNOB_WORKLOADS = ["4B", "256KiB", "4MiB", "64MiB", "resnet", FEW_IN_FLIGHT, "mlp", "transformer"]
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "NPROC": "1",  # XLA's
}


def measure(contenders: list[Contender], ranks: int, args: argparse.Namespace) -> Figures:
    """Run the contenders in turns, so that they share the noise. Keep each library's best."""
    runs: list[list[dict[str, float]]] = [[] for _ in contenders]
    for repeat in range(args.repeats):
        for contender, own in zip(contenders, runs, strict=True):
            print(f"run {repeat + 1} of {args.repeats}: {contender.library}", file=sys.stderr)
            try:
                own.append(contender.run(ranks, args.seconds))
            except subprocess.CalledProcessError as error:
                sys.exit(f"{contender.library} failed:\n{error.output}")
    figures: Figures = {contender.library: {} for contender in contenders}
    for contender, own in zip(contenders, runs, strict=True):
        best = figures[contender.library]
        for key in own[0]:
            repeats = [run[key] for run in own]
            # Noise only ever adds to a time, but it moves a ratio either way.
            if isinstance(ROWS.get(key), Training):
                best[key] = max(statistics.median(repeats), best.get(key, 0))
            else:
                best[key] = min(*repeats, best.get(key, math.inf))
    return figures


def report_libraries(args: argparse.Namespace) -> Figures:
    if args.install_horovod and not args.horovod.exists():
        peers.install_horovod(args.horovod)
    libraries = [library for library in LIBRARIES if library in ("Roundel", *args.peers)]
    found = [way for library in libraries for way in peers.find(library, args)]
    figures = measure([way for way in found if isinstance(way, Contender)], args.ranks, args)
    if timed := next((figures[name] for name in MPIS.values() if name in figures), None):
        figures["MPI"] = {key: figures[fastest_mpi(figures, key)][key] for key in timed}

    print_table(figures, libraries, args.rows)
    print(f"\n{args.ranks} ranks. (Nx) is the peer's time over Roundel's. Every sum was checked.")
    for way in found:
        if isinstance(way, peers.Absent):
            print(f"{way.library} is absent: {way.reason}.")
    return figures


def report_launch(args: argparse.Namespace) -> Figures:
    times = compare_with_mpirun(args.ranks, launches=15 * args.repeats)
    print(f"A job of {args.ranks} ranks that only calls init():")
    for name, seconds in times.items():
        print(
            f"  {' '.join(LAUNCHERS[name])}: {seconds * 1e3:.0f} ms ({seconds / times['MPI']:.2f}x)"
        )
    return {library: {"launch": seconds} for library, seconds in times.items()}


def report_network(args: argparse.Namespace) -> Figures:
    if reason := network.why_absent():
        print(f"The network row is absent: {reason}.")
        return {}
    figures: dict[str, float] = {}
    for ranks, use in network.measure_link(calls=2 * args.repeats - 1).items():
        print(
            f"64 MiB between two hosts of {ranks} rank(s): {use.share:.1%} of the link, and a host "
            f"sends {use.traffic:.3f}x the tensor."
        )
        figures |= {f"link {ranks}": use.share, f"traffic {ranks}": use.traffic}
    return {"Roundel": figures}


def report_tcp(args: argparse.Namespace) -> Figures:
    times = measure(tcp.on_loopback(), args.ranks, args)
    print(f"{args.ranks} ranks over TCP. (Nx) is the time of MPI_Allreduce over Roundel's.")
    for key in tcp.SIZES:
        ours = times["Roundel"][key]
        print(f"  {ROWS[key].title}: {time_text(ours)} ({times[tcp.MPI][key] / ours:.2f}x)")
    print(f"  {ROWS[tcp.STEP].title}: {times['Roundel'][tcp.STEP]:.2f}")
    return {name: {f"tcp {key}": own[key] for key in own} for name, own in times.items()}


def report_delay(args: argparse.Namespace) -> Figures:
    if reason := network.why_absent():
        print(f"The delay row is absent: {reason}.")
        return {}
    figures: Figures = {}
    for hosts, contenders in tcp.far_apart(args.library):
        times = measure(contenders, hosts, args)
        print(f"4 B from each of {hosts} hosts that are {time_text(tcp.DELAY)} apart:")
        for call, theirs in tcp.DELAYED_CALLS.items():
            ours, peers_time = (time_text(times[name][call]) for name in ("Roundel", tcp.MPI))
            print(f"  {call} {ours}, {theirs} {peers_time}")
            merge(figures, {name: {f"delay {hosts} {call}": times[name][call]} for name in times})
    return figures


def report_simulation(args: argparse.Namespace) -> Figures:
    figures: Figures = {}
    for hosts in args.simulated_hosts:
        merge(figures, simulated.simulate(hosts))
        print(f"A simulation of {hosts} hosts. (Nx) is the time over that of the better MPI.")
        for name in simulated.DATA, simulated.VOTED:
            ratios = simulated.ratios(figures, name, hosts).items()
            print(f"  {name}:", ", ".join(f"{size_text(n)} ({ratio:.2f}x)" for n, ratio in ratios))
    return figures


def merge(figures: Figures, more: Figures) -> None:
    for library, own in more.items():
        figures.setdefault(library, {}).update(own)


def report_knobs(args: argparse.Namespace) -> Figures:
    keys = [key for key in KNOB_WORKLOADS if key in args.rows] or KNOB_WORKLOADS
    ratios = compare_in_pairs("knobs", args.ranks, max(pairs_for(args) // 4, 2), *keys)
    for key in keys:
        best = max(
            (title for title in ratios if title.startswith(f"{key} ")), key=ratios.__getitem__
        )
        ratio, error = ratios[best]
        print(
            f"{ROWS[key].title}: the defaults take {ratio:.2f}x (± {error:.2f}) the time of the "
            f"best other setting, {best.split()[1]}."
        )
    return {"Roundel": {title: ratio for title, (ratio, _) in ratios.items()}}


def report_sweep(args: argparse.Namespace) -> Figures:
    shares = compare_with_xargs(args.ranks, args.seconds / 4, args.repeats)
    for runner, busy in shares.items():
        print(f"{runner} keeps {args.ranks} workers {busy:.1%} busy with {TRIALS} trials.")
    return {runner: {"sweep": busy} for runner, busy in shares.items()}


def report_unchanged(args: argparse.Namespace) -> Figures:
    times = compare_with_torchrun(args.ranks, 8 * args.seconds, args.repeats)
    print("An unchanged script under roundel run. (Nx) is its time under torchrun over that.")
    for title, ours in times["Roundel"].items():
        print(f"  {title}: {time_text(ours)} ({times['Gloo'][title] / ours:.2f}x)")
    return {
        library: {f"unchanged {title}": seconds for title, seconds in own.items()}
        for library, own in times.items()
    }


def report_pairs(module: str, sentence: str, args: argparse.Namespace, **variables: str) -> Figures:
    ratios = compare_in_pairs(module, args.ranks, pairs_for(args), variables=variables)
    for title, (ratio, error) in ratios.items():
        print(sentence.format(title=title, ratio=ratio, excess=ratio - 1, error=error))
    return {"Roundel": {f"{module} {title}": ratio for title, (ratio, _) in ratios.items()}}


def report_framework(backend: str, args: argparse.Namespace) -> Figures:
    variables = {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "2", "CUDA_VISIBLE_DEVICES": ""}
    sentence = "{title}: {ratio:.2f} (± {error:.2f})"
    return report_pairs("frameworks", sentence, args, **variables, **ONE_THREAD)


def pairs_for(args: argparse.Namespace) -> int:
    return max(int(30 * args.repeats * args.seconds), 2)


OTHER_ROWS: dict[str, Callable[[argparse.Namespace], Figures]] = {
    "distributed": partial(
        report_pairs,
        "distributed",
        "torch.distributed, {title}: {ratio:.2f}x (± {error:.2f}) the time.",
    ),
    "network": report_network,
    "tcp": report_tcp,
    "delay": report_delay,
    "simulated": report_simulation,
    "knobs": report_knobs,
    "launch": report_launch,
    "watchdog": partial(
        report_pairs,
        "watchdog",
        "The watchdog adds {excess:+.1%} (± {error:.1%}) to allreduces of {title}.",
    ),
    "unchanged": report_unchanged,
    "report": partial(
        report_pairs, "report", "The {title} adds {excess:+.1%} (± {error:.1%}) to the MLP's step."
    ),
    "sweep": report_sweep,
    "checkpoints": partial(
        report_pairs, "checkpoints", "{title}: {ratio:.2f}x (± {error:.2f}) torch.save() and fsync."
    ),
    "tensorflow": partial(report_framework, "tensorflow"),
    "jax": partial(report_framework, "jax"),
    "keras-torch": partial(report_framework, "torch"),
}

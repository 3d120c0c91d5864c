"""`horovod.run` and `horovodrun`, in terms of `roundel.run` and `roundel run`."""

import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from roundel import _launch
from roundel._horovod import VERSION

Result = TypeVar("Result")


def run(
    func: Callable[..., Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: int | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Iterable[str] | str | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Result]:
    """Call `func` on every rank of a new job, and return the results by rank.

    The arguments are the flags of `roundel run`, under Horovod's names.
    """
    if hosts is not None and hostfile is not None:
        raise ValueError("pass either hosts or hostfile, not both")
    if use_gloo and use_mpi:
        raise ValueError("pass either use_gloo or use_mpi, not both")
    interfaces = _renamed("network_interface", network_interface, network_interfaces)
    if interfaces is not None and not isinstance(interfaces, str):
        interfaces = ",".join(interfaces) or None
    values = {
        "--min-np": _renamed("min_np", min_np, min_num_proc),
        "--max-np": _renamed("max_np", max_np, max_num_proc),
        "--slots-per-host": slots,
        "--reset-limit": reset_limit,
        "--hosts": hosts,
        "--hostfile": hostfile,
        "--host-discovery-script": host_discovery_script,
        "--start-timeout": start_timeout,
        "--ssh-port": ssh_port,
        "--ssh-identity-file": ssh_identity_file,
        "--output-filename": output_filename,
        "--mpi-args": mpi_args,
        "--network-interfaces": interfaces,
    }
    switches = {
        "--disable-cache": disable_cache,
        "--verbose": verbose,
        "--gloo": use_gloo,
        "--mpi": use_mpi,
    }
    flags = [f"{flag}={value}" for flag, value in values.items() if value is not None]
    flags += [flag for flag, is_on in switches.items() if is_on]
    if cooldown_range is not None:
        flags += "--blacklist-cooldown-range", *map(str, cooldown_range)
    num_proc = _renamed("np", np, num_proc)
    results = _launch.run(func, args, kwargs, num_proc, flags=flags, executable=executable)
    is_elastic = host_discovery_script is not None or values["--min-np"] is not None
    return results[: values["--min-np"] or num_proc] if is_elastic else results


def _renamed(old_name: str, old: Any, new: Any) -> Any:
    if old is None:
        return new
    new_name = old_name.replace("np", "num_proc").replace("interface", "interfaces")
    warnings.warn(f"{old_name} is deprecated; pass {new_name}", DeprecationWarning, 3)
    return old


def run_commandline() -> None:
    """The `horovodrun` command: replace this process by `roundel run`, with its arguments."""
    if sys.argv[1:] in (["-v"], ["--version"]):
        print(VERSION)
        return
    # Python ignores these, and the ranks would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    launcher = _launch.find_launcher()
    os.execvp(launcher, [launcher, "run", *sys.argv[1:]])

"""`roundel.run`: a function call on every rank of a new job."""

import codecs
import collections
import contextlib
import io
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeVar

import cloudpickle

Result = TypeVar("Result")

_USAGE_ERROR = 2


def run(
    fn: Callable[..., Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    *,
    flags: Sequence[object] = (),
    folder: str | os.PathLike[str] | None = None,
    executable: str | os.PathLike[str] | None = None,
) -> list[Result]:
    """Start a job, call a function on each of its ranks, and return the results.

    This is `roundel run` for a notebook or a driver script. The ranks are new processes, and their
    output is shown as it comes.

    ```python
    def work(factor):
        import roundel.numpy as hvd

        hvd.init()
        return factor * hvd.rank()


    roundel.run(work, args=[10], num_proc=2)  # [0, 10]
    ```

    Args:
        fn: The function to call. It must call `init()` itself. It is sent with cloudpickle, as are
            its arguments and its result.
        args: Positional arguments for `fn`.
        kwargs: Keyword arguments for `fn`.
        num_proc: The number of ranks, as for `roundel run -np`.
        flags: Other flags of `roundel run`, as a list such as `["-H", "a:4,b:4"]`.
        folder: Where to keep the temporary files that carry the call and the results. Every host
            must see it. The default is the system's temporary folder, or the current folder if the
            job may have other hosts.
        executable: The Python interpreter that the ranks run. The default is this one.

    Returns:
        What `fn` has returned on each rank, in rank order.

    Raises:
        RuntimeError: A rank has failed. The message has the traceback of the first one to fail.
        ValueError: The launcher has refused the flags.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, but is {fn!r}")
    if isinstance(flags, str):
        raise TypeError(f"flags must be a list of strings, such as {flags.split()}")
    words = [str(flag) for flag in flags]
    if num_proc is not None:
        words += "-np", str(num_proc)
    python = sys.executable if executable is None else os.fspath(executable)
    if folder is None and _may_have_other_hosts(words):
        folder = Path.cwd()
    with tempfile.TemporaryDirectory(prefix=".roundel-", dir=folder) as name:
        scratch = Path(name).resolve()
        with (scratch / "call").open("wb") as file:
            pickle.dump(sys.path if python == sys.executable else sys.path[:1], file)
            cloudpickle.dump((fn, tuple(args), dict(kwargs or {})), file)
        worker = [python, "-m", "roundel._worker", str(scratch)]
        status, last_errors = _launch([*words, "--", *worker], scratch / "failure")
        if status != 0:
            _raise_failure(scratch, status, last_errors)
        return _read_results(scratch)


def _may_have_other_hosts(flags: Sequence[str]) -> bool:
    in_batch_job = {"SLURM_JOB_NODELIST", "LSB_JOBID", "PBS_NODEFILE"} & os.environ.keys()
    return bool(in_batch_job) or any(flag.startswith(("-H", "-host", "--host")) for flag in flags)


def find_launcher() -> str:
    """The `roundel` command that was installed with this package, which the PATH may lack."""
    import importlib.metadata  # slow to import, and every rank imports this module

    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("roundel") or ():
            if file.parts[-2:] == ("bin", "roundel") and os.path.exists(str(file.locate())):
                return str(file.locate())
    return shutil.which("roundel") or "roundel"


def _launch(arguments: list[str], failure_file: Path) -> tuple[int, str]:
    """Return the launcher's status and the end of its standard error."""
    last_errors: collections.deque[str] = collections.deque(maxlen=4096)
    with subprocess.Popen(
        [find_launcher(), "run", *arguments],
        env={**os.environ, "_ROUNDEL_VERDICT": str(failure_file)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # so that Ctrl-C reaches it once, from us
    ) as launcher:
        # A notebook shows what goes through sys.stdout, and not what goes to the descriptor.
        echoes = [
            threading.Thread(target=_echo, args=(launcher.stdout, sys.stdout, None)),
            threading.Thread(target=_echo, args=(launcher.stderr, sys.stderr, last_errors)),
        ]
        for echo in echoes:
            echo.start()
        try:
            launcher.wait()
        except BaseException:
            _interrupt(launcher)
            raise
        finally:
            for echo in echoes:
                echo.join()
    return launcher.returncode, "".join(last_errors)


def _interrupt(launcher: "subprocess.Popen[bytes]") -> None:
    while launcher.poll() is None:
        launcher.send_signal(signal.SIGINT)  # the second one kills the ranks
        with contextlib.suppress(KeyboardInterrupt):
            launcher.wait()


def _echo(source: io.BufferedReader, target: TextIO, kept: "collections.deque[str] | None") -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while chunk := source.read1():
        text = decoder.decode(chunk)
        if kept is not None:
            kept.extend(text)
        # The job must not stall behind a stream that is closed, or cannot show a character.
        with contextlib.suppress(OSError, ValueError):
            target.write(text)
            target.flush()


def _raise_failure(scratch: Path, status: int, last_errors: str) -> None:
    if not (scratch / "failure").exists():
        kind = ValueError if status == _USAGE_ERROR else RuntimeError
        raise kind(last_errors.strip() or f"the launcher ended with status {status}")
    rank, message = (scratch / "failure").read_text().split(" ", 1)
    if not (scratch / f"traceback.{rank}").exists():
        raise RuntimeError(f"{message}. The job's last errors:\n{last_errors.strip()}")
    cause = None
    with contextlib.suppress(Exception):  # not every exception survives pickling
        cause = pickle.loads((scratch / f"exception.{rank}").read_bytes())
    details = (scratch / f"traceback.{rank}").read_text("utf-8").rstrip()
    raise RuntimeError(f"{message}:\n{details}") from cause


def _read_results(scratch: Path) -> list[Any]:
    if not (scratch / "size").exists():
        raise RuntimeError(
            "no rank was started, so there are no results to return. Leave out flags that start "
            "no job, such as --dry-run"
        )
    results = []
    for rank in range(int((scratch / "size").read_text())):
        if not (scratch / f"result.{rank}").exists():
            raise RuntimeError(
                f"rank {rank} exited with status 0 before the function had returned. The function "
                "must return its result, and not call sys.exit()"
            )
        with (scratch / f"result.{rank}").open("rb") as file:
            results.append(pickle.load(file))
    return results

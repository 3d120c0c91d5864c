"""Keeps a second job from writing in a folder while the first is alive.

File locks will not do: Lustre and NFS are often mounted so that a lock holds on one host only, and
NFS can keep the lock of a host that has died. So a job takes a lease: it writes its name into a
file, and a heartbeat thread keeps raising a counter there. If the counter stops, the job is dead.
"""

import _thread
import contextlib
import errno
import itertools
import os
import platform
import threading
import time
from pathlib import Path

from roundel import _session

FILE_NAME = ".roundel-lock"
BEAT_SECONDS = 1.0
SILENT_BEATS = 14  # after which the holder counts as dead


class Leases:
    """The folders that this process holds, until shutdown()."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._holder = f"process {self._pid} on {platform.node()}\n{_process_table()}\n"
        self._files: set[Path] = set()
        self._used: set[Path] = set()  # the folders that have been written in
        self._ended = threading.Event()
        self._beating = threading.RLock()  # re-entrant, since a finalizer may run mid-heartbeat
        # Not a `threading.Thread`, since some programs join all of those, and would hang.
        _thread.start_new_thread(self._beat, ())
        _session.current.on_shutdown.callback(self._release_all)

    def take(self, folder: Path) -> bool:
        """Hold the folder, or raise OSError. Return whether it was not held until now."""
        path = folder / FILE_NAME
        while not (text := _read(path) or "").startswith(self._holder):
            if path.exists():
                _wait_until_dead(path, text)
                path.unlink(missing_ok=True)
            with contextlib.suppress(FileExistsError):  # another job was quicker
                self._create(path)
                return True
        self._files.add(path)
        return False

    def release(self, folder: Path) -> None:
        path = folder / FILE_NAME
        with self._beating, contextlib.suppress(OSError):
            self._files.discard(path)
            if (_read(path) or "").startswith(self._holder):
                path.unlink()

    def note_use(self, folder: Path) -> None:
        self._used.add(folder)

    def release_if_unused(self, folder: Path) -> None:
        if folder not in self._used and os.getpid() == self._pid:
            self.release(folder)

    def _create(self, path: Path) -> None:
        file = path.open("x")
        try:
            with file:
                file.write(f"{self._holder}{0:012}\n")
        except OSError:
            path.unlink()
            raise
        self._files.add(path)

    def _beat(self) -> None:
        for count in itertools.count(1):
            if self._ended.wait(BEAT_SECONDS):
                return
            for path in list(self._files):
                # Opened anew each time, since NFS shows other hosts what is in a closed file.
                with self._beating, contextlib.suppress(OSError), path.open("r+") as file:
                    if file.read().startswith(self._holder):
                        file.seek(0)
                        file.write(f"{self._holder}{count:012}\n")

    def _release_all(self) -> None:
        if os.getpid() == self._pid:  # and not in a child that was forked
            self._ended.set()
            for path in list(self._files):
                self.release(path.parent)


def _process_table() -> str:
    """An id of this host and PID namespace. Processes with the same one can see each other."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')}"


def _read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace")
    except FileNotFoundError:
        return None


def _wait_until_dead(path: Path, text: str) -> None:
    """Raise OSError if the job that wrote `text` shows that it is alive."""
    deadline = time.monotonic() + SILENT_BEATS * BEAT_SECONDS
    while time.monotonic() < deadline and not _has_exited_here(text):
        time.sleep(BEAT_SECONDS / 20)
        if (now := _read(path)) is None:
            return
        if now != text:
            holder = now.partition("\n")[0]
            raise OSError(
                errno.EBUSY,
                f"another job is using {path.parent} ({holder}); give each job a folder of its own",
            )


def _has_exited_here(text: str) -> bool:
    holder, table, *_ = *text.split("\n"), ""
    if table != _process_table():
        return False
    try:
        os.kill(int(holder.split()[1]), 0)
    except OSError as error:  # a PermissionError means that it is there
        return error.errno == errno.ESRCH
    return False

"""roundel.run(), with functions that exist only here, as a notebook's do."""

import contextlib
import io
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import roundel
import roundel.numpy as hvd
from support import launch


@pytest.fixture(autouse=True)
def interruptible():
    """Puts each launch under a timeout, and has SIGINT work where a shell's & has turned it off."""
    handlers = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGALRM: lambda *_: pytest.fail("the job hung"),
    }
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    signal.alarm(launch.TIMEOUT)
    yield
    signal.alarm(0)
    for number, handler in before.items():
        signal.signal(number, handler)


def test_it_returns_each_ranks_result_and_shows_their_output(tmp_path, monkeypatch):
    (tmp_path / "beside_the_notebook.py").write_text("OFFSET = 100")
    monkeypatch.syspath_prepend(tmp_path)
    scale = 10

    def work(values, *, op):
        from beside_the_notebook import OFFSET

        hvd.init()
        print("é from", hvd.rank())
        return OFFSET + hvd.rank(), hvd.allreduce(values * scale, op=op)

    with contextlib.redirect_stdout(io.StringIO()) as shown:
        results = roundel.run(work, [np.ones(10**6)], {"op": hvd.Sum}, num_proc=3, folder=tmp_path)
    assert [(first, set(total)) for first, total in results] == [(100 + r, {30}) for r in range(3)]
    assert launch.by_rank(shown.getvalue()) == [[f"é from {rank}"] for rank in range(3)]
    assert not list(tmp_path.glob(".roundel-*"))


def test_it_raises_with_the_traceback_of_the_rank_that_failed_first(tmp_path):
    def work():
        hvd.init()
        if hvd.rank() == 2:
            threading.Thread(target=time.sleep, args=[600]).start()
            threading.Timer(0.5, (tmp_path / "saved").touch).start()
            return {}["missing"]
        return hvd.barrier()

    with pytest.raises(
        RuntimeError, match=r"(?s)^rank 2 on .*in work.*KeyError: 'missing'$"
    ) as caught:
        roundel.run(work, num_proc=3, flags=["--grace-period", "2"])
    assert isinstance(caught.value.__cause__, KeyError)
    assert (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("work", "options", "kind", "message"),
    [
        (lambda: os.abort(), {}, RuntimeError, "rank 0 on .* was ended by SIGABRT"),
        (lambda: os._exit(0), {}, RuntimeError, "status 0 before the function had returned"),
        (lambda: threading.Lock(), {}, RuntimeError, "cannot pickle"),
        (print, {"num_proc": 0}, ValueError, "'0' is not a whole number from 1"),
        (print, {"flags": "--gpus 0"}, TypeError, "a list of strings"),
        ("train", {}, TypeError, "fn must be a function"),
    ],
)
def test_other_failures_are_explained(work, options, kind, message):
    with pytest.raises(kind, match=message):
        roundel.run(work, **{"num_proc": 1, **options})


def test_an_interrupt_ends_the_job(tmp_path):
    def work(caller):
        (tmp_path / "id").write_text(str(os.getpid()))
        os.kill(caller, signal.SIGINT)
        time.sleep(600)

    with pytest.raises(KeyboardInterrupt):
        roundel.run(work, [os.getpid()], num_proc=1)
    assert not Path("/proc", (tmp_path / "id").read_text()).exists()

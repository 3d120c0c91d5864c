"""Jobs of three ranks that go wrong: python scenarios.py NAME. Tests find lines by comment."""

import _thread
import atexit
import contextlib
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

import roundel.numpy as hvd

SAVING_SECONDS = 4  # longer than a rank with no work is left alive


def fault_is_now():
    print("fault at", time.time(), flush=True)


def keep_others_busy():
    """Rank 0 sleeps and ignores SIGTERM, and rank 2 computes."""
    if hvd.rank() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    hvd.barrier()
    if hvd.rank() == 0:
        time.sleep(600)
    while hvd.rank() == 2:
        sum(range(1000))
    fault_is_now()


def logs_on_rank_0():
    if hvd.rank() == 0:  # the condition
        hvd.allreduce(1.0, name="loss")  # the lone call
    hvd.barrier()  # the barrier


def is_late():
    if hvd.rank() == 1:
        time.sleep(float(sys.argv[2]))
    print("sum", hvd.allreduce(1, name="loss", op=hvd.Sum))


def raises():
    pool = ThreadPoolExecutor()  # its thread is no daemon, but has nothing to do
    pool.submit(int).result()
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    sys.excepthook = lambda *_: print("a hook of the program's")
    keep_others_busy()
    raise KeyError("the cause")


def start_endless_thread():
    threading.Thread(target=time.sleep, args=[600], name="endless").start()  # Python waits for it


def raises_with_a_thread():
    start_endless_thread()
    raises()


def exits():
    keep_others_busy()
    print("no such data set", file=sys.stderr)
    sys.exit(3)


def exits_with_a_thread():
    start_endless_thread()
    exits()


def save_late_for(rank):
    time.sleep(SAVING_SECONDS)
    Path(sys.argv[2], str(rank)).write_text("whole")


def save_late():
    save_late_for(hvd.rank())


def save_slowly():
    with open(Path(sys.argv[2], str(hvd.rank())), "w") as file:
        for letter in "whole":
            time.sleep(SAVING_SECONDS / 5)
            print(letter, end="", file=file, flush=True)


def raises_while_threads_save():
    """No rank makes another call, and rank 2 saves on its main thread."""
    hvd.barrier()
    save_slowly() if hvd.rank() == 2 else threading.Thread(target=save_late).start()
    if hvd.rank() == 1:
        raise KeyError("the cause")
    time.sleep(600)


def raises_while_others_save_unseen():
    """Rank 0's child has no file open yet, and rank 2 closes each of its files at once."""
    if hvd.rank() == 0:
        multiprocessing.get_context("fork").Process(target=save_late_for, args=[0]).start()
    hvd.barrier()
    if hvd.rank() == 1:
        threading.Thread(target=save_late).start()
        raise KeyError("the cause")
    for _ in range(SAVING_SECONDS * 10 if hvd.rank() == 2 else 0):
        (part := Path(sys.argv[2], "part")).write_bytes(bytes(1 << 16))
        time.sleep(0.1)
        part.unlink()
    if hvd.rank() == 2:
        Path(sys.argv[2], "2").write_text("whole")
    time.sleep(600)


def raises_with_a_saver():
    if hvd.rank() == 1:
        threading.Thread(target=save_late).start()
        raise KeyError("the cause")
    hvd.barrier()


def raises_and_all_save_on_their_way_out():
    hvd.barrier()
    if hvd.rank() == 1:
        atexit.register(save_late)
        raise KeyError("the cause")
    if hvd.rank() == 2:
        signal.signal(signal.SIGTERM, lambda *_: (save_slowly(), sys.exit()))
        time.sleep(600)
    try:
        hvd.barrier()
    finally:
        save_late()


def is_killed_while_rank_2_saves():
    """Rank 0 leaves at once, with status 0 and without finalising MPI."""
    if hvd.rank() == 2:
        threading.Thread(target=save_late).start()
    hvd.barrier()
    if hvd.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with contextlib.suppress(hvd.CollectiveError):
        hvd.barrier()
    if hvd.rank() == 0:
        os._exit(0)


def raises_after_rank_2_has_returned():
    """Rank 0 has a file open, a busy log and an idle pool of processes, which are no work."""
    if hvd.rank() == 0:
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        pool.submit(int).result()
    with open(Path(sys.argv[2], str(hvd.rank())), "w"), open(Path(sys.argv[2], "log"), "a") as log:
        hvd.barrier()
        for _ in range([6000, 10, 0][hvd.rank()]):
            print("alive", file=log, flush=True)
            time.sleep(0.1)
    if hvd.rank() == 1:
        fault_is_now()
        raise KeyError("the cause")


def goes_on_in_threads():
    """Neither an exit that is caught nor a thread that Python has not started is a fault."""
    with contextlib.suppress(SystemExit):
        sys.exit(3)
    hvd.barrier()
    if hvd.rank() == 0:
        _thread.start_new_thread(hvd.allreduce, (1,), {"name": "second"})
        time.sleep(3)
    hvd.allreduce(1, name="first")
    if hvd.rank() != 0:
        hvd.allreduce(1, name="second")
    threading.Timer(2.5, print, ["done"]).start()


def is_killed():
    keep_others_busy()
    os.kill(os.getpid(), signal.SIGKILL)


def returns():
    pair = hvd.add_process_set([0, 1])
    if hvd.rank() == 2:
        return
    try:
        hvd.allreduce(1, name="loss")
    except hvd.CollectiveError as error:
        print(error)
    print("sum", hvd.allreduce(1, op=hvd.Sum, process_set=pair))
    if hvd.rank() == 0:
        time.sleep(4)
        print("saved")


def freezes():
    if hvd.rank() == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    hvd.allreduce(1, name="loss")


def loops():
    hvd.barrier()
    print("ready", flush=True)
    values = np.ones(100_000)
    while not hvd.allreduce(int(os.path.exists(sys.argv[2])), op=hvd.Max):
        hvd.allreduce_(values, name="gradients")
        time.sleep(0.01)


def call_from_child():
    try:
        hvd.barrier()
    except hvd.CollectiveError as error:
        print("child:", error)


def forks():
    handle = hvd.allreduce_async(1, name="open", op=hvd.Sum) if hvd.rank() == 0 else None
    for status in 0, "an error":
        if (child := os.fork()) == 0:
            call_from_child()
            if status == 0:
                sys.exit()
            raise KeyError("in a child")
        assert (os.waitpid(child, 0)[1] == 0) == (status == 0)
    spawned = multiprocessing.get_context("spawn").Process(target=call_from_child)
    spawned.start()
    spawned.join()
    print("sum", hvd.synchronize(handle or hvd.allreduce_async(1, name="open", op=hvd.Sum)))


def sums_a_gigabyte():
    period = np.arange(1024, dtype=np.float32)
    values = np.tile(period + hvd.rank(), 2**18)
    hvd.allreduce_(values, op=hvd.Sum)
    rows = values.reshape(-1, 1024)
    print("right:", all(np.array_equal(one, 2 * period + 1) for one in (rows.min(0), rows.max(0))))


def is_under_load():
    """Threads come and go, and now and then one on one rank dawdles for longer than the grace."""
    seconds, longest_delay = map(float, sys.argv[2:])
    sets = [hvd.global_process_set, hvd.add_process_set(range(0, hvd.size(), 2))]
    own, wrong = random.Random(hvd.rank()), []

    def work(seed):
        shared = random.Random(seed)
        for call in range(30):
            process_set, size = shared.choice(sets), shared.choice([1, 1000, 300_000])
            dawdler = shared.randrange(hvd.size() * 100)
            time.sleep(longest_delay if dawdler == hvd.rank() else own.random() * 0.01)
            if process_set.included():
                name = f"{seed % 10} {call % 3}"
                total = hvd.allreduce(np.ones(size), name=name, op=hvd.Sum, process_set=process_set)
                wrong.extend([name] * int((total != process_set.size()).any()))

    end, generations = time.monotonic() + seconds, 0
    while not hvd.allreduce(int(time.monotonic() > end), op=hvd.Max):
        generations += 1
        threads = [threading.Thread(target=work, args=[generations * 10 + n]) for n in range(1, 6)]
        for thread in threads:
            thread.start()
        work(generations * 10)
        hvd.barrier()  # so that on some ranks this thread waits while the others have work
        for thread in threads:
            thread.join()
    print(f"{len(wrong)} wrong in {generations} generations")


if __name__ == "__main__":
    hvd.init()
    globals()[sys.argv[1]]()

"""Starting, stopping and dying, with real processes."""

import itertools
import os
import resource
import signal
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import roundel.numpy as hvd
from support import launch
from support.ranks import Job, on

# These measure their own process, so they share it with no other module.
ONE, TWO, THREE_HOSTS = (Job(slots, name="lifecycle") for slots in (1, 2, (2, 1, 3)))
PRELUDE = "import os, signal, sys, time, numpy as np, roundel.numpy as hvd\n"


def script(ranks, source):
    return launch.python_on(ranks, "-c", PRELUDE + textwrap.dedent(source))


def our_segments(process="self"):
    return [
        line
        for line in Path(f"/proc/{process}/maps").read_text().splitlines()
        if "memfd:roundel" in line
    ]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@on(THREE_HOSTS)
def test_process_sets_hold_no_descriptors():
    def count_descriptors():
        targets = [str(path.resolve()) for path in Path("/proc/self/fd").iterdir()]
        return sum("socket:" not in target for target in targets)  # MPI connects when it needs to

    before = count_descriptors()
    sets = [hvd.add_process_set(ranks) for ranks in itertools.combinations(range(6), 5)]
    assert count_descriptors() == before
    for one in sets:
        assert not one.included() or hvd.allreduce(1, op=hvd.Sum, process_set=one) == 5
        hvd.remove_process_set(one)


@on(TWO, THREE_HOSTS)
def test_placement_agrees_with_the_launcher():
    ours = hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()
    names = "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"
    assert ours == tuple(int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in names)
    across = (
        [(0, 1), (0, 1)] if hvd.size() == 2 else [(0, 3), (0, 2), (1, 3), (2, 3), (1, 2), (0, 1)]
    )
    assert (hvd.cross_rank(), hvd.cross_size()) == across[hvd.rank()]


@on(ONE, TWO, THREE_HOSTS)
def test_shutdown_then_init_works_and_leaves_nothing():
    def footprint():
        return len(os.listdir("/proc/self/task")), len(our_segments())

    before = footprint()
    for _ in range(5):
        hvd.shutdown()
        hvd.shutdown()
        assert not hvd.is_initialized()
        assert not our_segments()
        with pytest.raises(hvd.HorovodInternalError, match="has been shut down"):
            hvd.allreduce(1)
        subsets = [hvd.ProcessSet([0])] if before[1] else []
        hvd.init(process_sets=subsets)
        hvd.init(process_sets=subsets)
        assert [one.process_set_id for one in subsets] == [1] * len(subsets)
        assert hvd.allreduce(1, op=hvd.Sum) == hvd.size()
    assert footprint() == before


@on(TWO, THREE_HOSTS)
def test_an_idle_runtime_uses_under_one_percent_of_a_core():
    before = time.process_time()
    time.sleep(3)
    assert time.process_time() - before < 0.03


@on(Job(2, is_full=True, name="lifecycle"))
def test_memory_stays_flat_over_a_million_new_names():
    buffers = [np.ones(1) for _ in range(100)]

    def run(first, last):
        for start in range(first, last, 100):
            handles = [
                hvd.allreduce_async_(buffer, name=f"tensor {start + index:07}")
                for index, buffer in enumerate(buffers)
            ]
            for handle in handles:
                hvd.synchronize(handle)

    run(0, 100)
    with_empty_cache = resident_bytes()
    run(100, 150_000)
    with_full_cache = resident_bytes()
    assert with_full_cache - with_empty_cache < 131_072 * 300  # as docs/settings.md says
    run(150_000, 1_150_000)
    assert resident_bytes() - with_full_cache < 2_000_000


@on(TWO)
def test_a_wait_releases_the_gil_and_answers_ctrl_c():
    values = np.full(3, float(hvd.rank()))
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(values, name="kept")
        for wait in lambda: hvd.synchronize(handle), lambda: hvd.allreduce(values * 2, name="lost"):
            # The timer is Python code, so it can fire only if the wait has let go of the GIL.
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                wait()
    hvd.barrier()
    if hvd.rank() == 1:
        assert hvd.allreduce(values * 2, name="lost").tolist() == [1] * 3
        handle = hvd.allreduce_async(values, name="kept")
    assert hvd.synchronize(handle).tolist() == [0.5] * 3


@on(TWO)
def test_a_forked_child_cannot_communicate_and_disturbs_nothing():
    rank = hvd.rank()
    child = os.fork()
    if child == 0:
        try:
            hvd.allreduce(1)
        except hvd.HorovodInternalError as error:
            told = "fork of a rank" in str(error) and hvd.rank() == rank
            hvd.shutdown()
            os._exit(0 if told else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert hvd.allreduce(1, op=hvd.Sum) == 2


def test_calls_before_init_say_so():
    for call in hvd.rank, hvd.local_size, lambda: hvd.add_process_set([0]):
        with pytest.raises(ValueError, match=r"call init\(\)"):
            call()
    for call in hvd.barrier, lambda: hvd.allreduce(1.0):
        with pytest.raises(hvd.HorovodInternalError, match=r"call init\(\)"):
            call()


def test_a_lone_process_does_not_load_mpi():
    source = """
        hvd.init()
        print(hvd.size(), "libmpi" in open("/proc/self/maps").read())
    """
    assert launch.succeed(script(1, source)) == "1 False\n"


def test_a_malformed_setting_is_named_and_can_be_corrected():
    source = """
        if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
            os.environ["HOROVOD_FUSION_THRESHOLD"] = "64 megs"
        try:
            hvd.init()
        except ValueError as error:
            print(error)
        os.environ["HOROVOD_FUSION_THRESHOLD"] = "64M"
        hvd.init()
        hvd.barrier()
    """
    output = launch.succeed(script(2, source))
    assert output.count("rank 1 has HOROVOD_FUSION_THRESHOLD='64 megs', which must be a size") == 2


def test_without_shared_memory_mpi_takes_over_and_says_so():
    source = """
        import resource
        hvd.init()
        rank = hvd.rank()
        hvd.shutdown()
        if rank == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        hvd.init()
        assert hvd.allreduce(np.ones(100_000), op=hvd.Sum).min() == 3
    """
    output = launch.succeed(script(3, source), {"ROUNDEL_LOG_LEVEL": "info"})
    assert output.count("shared memory is not available (rank 0 failed at reserving") == 1
    assert output.count("uses shared memory\n") == output.count("(size 3) uses MPI\n") == 3


def test_a_rank_that_exits_fails_the_operations_that_need_it():
    source = """
        hvd.init()
        if hvd.rank() == 0:
            hvd.allreduce(1.0, name="loss")
    """
    finished = launch.run(script(2, source))
    assert finished.returncode == 1
    assert "allreduce 'loss' failed: rank 1 has shut down or exited" in finished.stdout


def test_starting_again_does_not_wait_for_a_rank_that_has_exited():
    source = """
        hvd.init()
        rank = hvd.rank()
        hvd.shutdown()
        if rank == 0:
            try:
                hvd.init()
            except hvd.HorovodInternalError as error:
                print(error)
    """
    assert "another rank has exited" in launch.succeed(script(2, source), timeout=60)


def test_starting_again_answers_ctrl_c():
    source = """
        import threading
        hvd.init()
        rank = hvd.rank()
        hvd.shutdown()
        if rank == 1:
            time.sleep(1000)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        hvd.init()
    """
    assert "KeyboardInterrupt" in launch.run(script(2, source), timeout=60).stdout


def test_a_spawned_child_that_calls_init_is_told_why_it_cannot():
    source = """
        import subprocess
        hvd.init()
        if hvd.rank() == 0:
            subprocess.run([sys.executable, "-c", "import roundel.numpy as r; r.init()"])
        hvd.barrier()
    """
    assert "was started by a rank" in launch.succeed(script(2, source), timeout=60)


def test_an_uncaught_exception_ends_the_job():
    source = """
        hvd.init()
        if hvd.rank() == 1:
            raise KeyError("the cause")
        time.sleep(1000)
    """
    finished = launch.run(script(2, source), timeout=60)
    assert finished.returncode == 1
    assert "KeyError: 'the cause'" in finished.stdout


def test_a_killed_rank_is_named_even_if_the_launcher_carries_on():
    source = """
        hvd.init()
        hvd.barrier()
        if hvd.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        hvd.allreduce(1.0, name="loss")
    """
    output = launch.run(script(2, source), {"OMPI_MCA_orte_enable_recovery": "1"}).stdout
    assert "allreduce 'loss' failed: rank 1 died" in output


def test_no_segment_outlives_a_sigkill():
    source = """
        hvd.init()
        processes = hvd.allgather([os.getpid()])
        if hvd.rank() == 0:
            print(*processes, flush=True)
        while True:
            hvd.allreduce_(np.ones(1 << 20))
    """

    def shared_kib():
        lines = Path("/proc/meminfo").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("Shmem:"))

    before = shared_kib()
    job = launch.start(script(2, source), {"ROUNDEL_SHM_CHUNK_SIZE": "128M"})
    try:
        processes = [int(word) for word in job.stdout.readline().split()]
        segments = our_segments(processes[0])
        reserved = shared_kib() - before
        for process in processes:
            os.kill(process, signal.SIGKILL)
    finally:
        launch.finish(job, timeout=60)
    assert len(segments) == 2
    assert reserved > 600_000
    assert shared_kib() - before < 100_000


def test_roundel_numpy_needs_no_torch_and_roundel_torch_says_what_it_needs():
    source = "import sys; sys.modules['torch'] = None; import roundel.numpy, roundel.torch"
    output = launch.run([sys.executable, "-c", source]).stdout
    assert output.endswith("roundel.torch needs PyTorch 2.1 or newer: pip install torch\n")

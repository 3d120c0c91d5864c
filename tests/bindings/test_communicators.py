"""Jobs on a part of the launched processes, and process sets given to init()."""

import os
import sys

import pytest

import roundel.numpy as hvd
from support import launch
from support.ranks import Job, on

FOUR = Job(4, name="restarting")


def restart(*arguments, **options):
    hvd.shutdown()
    hvd.init(*arguments, **options)


def world():
    from mpi4py import MPI  # which would start MPI in pytest's own process

    return MPI.COMM_WORLD


@on(FOUR)
def test_a_list_of_ranks_forms_a_job_in_its_order():
    rank = hvd.rank()
    for lists in ([3, 0, 2], [1]), ([1, 0], [2, 3]):
        own = next(one for one in lists if rank in one)
        restart(iter(own))
        assert (hvd.rank(), hvd.size(), hvd.local_size()) == (own.index(rank), len(own), len(own))
        assert hvd.allgather_object(rank) == own
    alone = hvd.add_process_set(world().Split(rank))
    assert (alone.ranks, alone.process_set_id) == ([hvd.rank()], hvd.rank() + 1)
    with pytest.raises(ValueError, match="members outside the job"):
        hvd.add_process_set(world())

    hvd.shutdown()
    for comm, message in (
        ([rank, 4], "the ranks go from 0 to 3"),
        ([rank, rank], "repeats a rank"),
        ([(rank + 1) % 4], f"but this is rank {rank}"),
        ("01", "must be a list of ranks or an mpi4py communicator"),
    ):
        with pytest.raises(ValueError, match=message):
            hvd.init(comm)
    hvd.init([])
    assert hvd.size() == 4


@on(FOUR)
def test_a_communicator_forms_a_job_and_stays_the_programs_own():
    from mpi4py import MPI

    rank = hvd.rank()
    half = world().Split(rank % 2, -rank)
    restart(half, [hvd.ProcessSet([0])])
    assert hvd.global_process_set.mpi_comm is half
    assert hvd.mpi_threads_supported()
    handle = hvd.allgather_async([rank])
    assert half.allgather(rank) == hvd.synchronize(handle).tolist() == [rank % 2 + 2, rank % 2]
    half.Free()
    hvd.barrier()

    hvd.shutdown()
    with pytest.raises(ValueError, match="COMM_NULL"):
        hvd.init(MPI.COMM_NULL)
    first_three = hvd.ProcessSet(world().Split(MPI.UNDEFINED if rank == 3 else 0))
    hvd.init(process_sets=[first_three])
    assert first_three.size() == (None if rank == 3 else 3)
    if first_three.included():
        assert hvd.allreduce(1, op=hvd.Sum, process_set=first_three) == 3
    restart()


@on(FOUR)
def test_sets_given_to_init():
    rank = hvd.rank()
    for lists in [[0, 1 + rank % 2]], [[0, 1]] * (rank == 2):
        with pytest.raises(
            ValueError, match="the ranks ask for different process sets: rank 0 for"
        ):
            restart(process_sets=list(map(hvd.ProcessSet, lists)))
    with pytest.raises(ValueError, match="out of range"):
        restart(process_sets=[hvd.ProcessSet([4])])
    with pytest.raises(ValueError, match="a list of ProcessSet objects"):
        restart(process_sets=[[0, 1]])

    first, again = hvd.ProcessSet([0, 1]), hvd.ProcessSet([1, 0])
    with pytest.raises(ValueError, match=r"has \[0, 1\] twice"):
        restart(process_sets=[first, again])
    if rank == 0:
        hvd.init(process_sets=[again])
        assert again.process_set_id == first.process_set_id == 1
    assert hvd.remove_process_set(first)
    assert again.process_set_id is None

    restart(process_sets="Dynamic")
    assert os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] == "1"


@on(Job((2, 1), name="numpy"), Job((2, 2), name="numpy"))
def test_is_homogeneous():
    assert hvd.is_homogeneous() == (hvd.size() == 4)


def test_ranks_outside_the_communicator_need_not_call_init():
    source = (
        "from mpi4py import MPI; import roundel.numpy as hvd\n"
        "if MPI.COMM_WORLD.rank: hvd.init([2, 1]); print(hvd.allgather([MPI.COMM_WORLD.rank]))\n"
        "MPI.COMM_WORLD.Barrier()"
    )
    output = launch.succeed([launch.ROUNDEL, "run", "-np", 3, sys.executable, "-c", source])
    assert launch.by_rank(output) == [[], ["[2 1]"], ["[2 1]"]]


def test_a_program_on_one_host_may_finalise_mpi_before_it_exits():
    source = (
        "from mpi4py import MPI; import time, roundel.numpy as hvd\n"
        "hvd.init(); MPI.Finalize(); time.sleep(0.5)"
    )
    assert launch.succeed([launch.ROUNDEL, "run", "-np", 2, sys.executable, "-c", source]) == ""


def test_mpi_can_be_started_for_one_thread_at_a_time():
    source = (
        "import roundel.numpy as hvd; hvd.init(); from mpi4py import MPI\n"
        "print(hvd.mpi_threads_supported(), MPI.Query_thread() == MPI.THREAD_SERIALIZED,"
        " hvd.allreduce(1, op=hvd.Sum))"
    )
    command = launch.ROUNDEL, "run", "-np", 2, "--mpi-threads-disable", sys.executable, "-c", source
    output = launch.succeed(command, {"ROUNDEL_SHARED_MEMORY": 0})
    assert launch.by_rank(output) == [["False True 2"]] * 2


def test_a_lone_process_can_leave_the_start_of_mpi_to_roundel():
    source = (
        "import mpi4py; mpi4py.rc.initialize = False\n"
        "import roundel.numpy as hvd; hvd.init(); assert hvd.mpi_threads_supported()\n"
        "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(5))"
    )
    assert launch.succeed([sys.executable, "-c", source]) == "5\n"

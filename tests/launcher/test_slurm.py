"""Under a real Slurm."""

import re
import shlex
import sys

import pytest

from support import launch
from support.guarantees import assert_guarantees
from support.launch import ROUNDEL
from support.network import network
from support.slurm import slurm

pytestmark = pytest.mark.external

INIT = sys.executable, "-c", "import roundel.numpy as hvd; hvd.init()"
SAVE = """
import os, signal, time
caught = []
signal.signal(signal.SIGTERM, lambda *_: caught.append(1))
open(f"ready {os.environ['RANK']}", "w")
while not caught:
    time.sleep(0.001)
time.sleep(1)
open(f"caught {os.environ['RANK']} {len(caught)}", "w")
"""


def cluster(tmp_path_factory, nodes):
    with network(tmp_path_factory.mktemp("slurm"), nodes) as hosts, slurm(hosts) as started:
        yield started


@pytest.fixture(scope="module")
def one_node(tmp_path_factory):
    yield from cluster(tmp_path_factory, 1)


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory):
    yield from cluster(tmp_path_factory, 2)


def test_the_example_trains_under_sbatch_and_srun(one_node):
    train = shlex.join(map(str, launch.TRAIN_BRIEFLY))
    script = f"OMP_NUM_THREADS=1 srun --mpi=pmix {train} && srun --mpi=pmix {ROUNDEL} doctor"
    finished = one_node.batch("--ntasks=2", f"--wrap={script}")
    assert finished.returncode == 0, finished.stdout
    launch.assert_trained(finished.stdout, 2)
    assert re.search(r"^1 +host0 +1 .* shared memory$", finished.stdout, re.MULTILINE)


@pytest.mark.full
def test_the_slurm_script_trains_with_a_rank_for_each_gpu(one_node):
    smaller = "--nodes=1", "--gpus-per-node=2", "--cpus-per-task=2"
    finished = one_node.batch(*smaller, "examples/batch/slurm.sh", "--epochs", 10)
    assert finished.returncode == 0, finished.stdout
    launch.assert_trained(finished.stdout, 2)
    assert "roundel: 2 ranks: one for each GPU" in finished.stdout


def test_init_explains_a_bad_srun_line(one_node):
    finished = one_node.run("srun", "--ntasks=1", "--gpus-per-node=2", *INIT)
    assert finished.returncode == 0
    assert finished.stdout.count("`srun --ntasks-per-node=2 --gpus-per-node=2`") == 1
    finished = one_node.run("srun", "--ntasks=2", "--mpi=none", *INIT)
    assert finished.returncode != 0
    assert "`srun --mpi=pmix`" in finished.stdout
    finished = one_node.run("srun", "--ntasks=2", ROUNDEL, "run", "true")
    assert "already a task of srun" in finished.stdout


def test_open_mpi_5_needs_pmix_and_init_says_so(one_node):
    library = {"LD_LIBRARY_PATH": launch.open_mpi_5() / "lib"}
    finished = one_node.run("srun", "--ntasks=2", "--mpi=none", *INIT, **library)
    assert finished.returncode != 0
    assert "srun started 2 tasks, but MPI gives a world of 1" in finished.stdout
    assert "Open MPI v5" in finished.stdout
    output = one_node.run("salloc", "--ntasks=2", ROUNDEL, "doctor", "-np", 2, **library).stdout
    assert "sums correct" in output


def test_one_node_needs_no_mpi(one_node):
    nothing = {"ROUNDEL_MPI_LIBRARY": "/absent/libmpi.so"}
    output = one_node.run("salloc", "--ntasks=2", ROUNDEL, "doctor", "-np", 2, **nothing).stdout
    assert "MPI: none" in output
    assert "sums correct" in output
    finished = one_node.run("srun", "--ntasks=2", "--mpi=pmix", *INIT, **nothing)
    assert "though ROUNDEL_MPI_LIBRARY names it" in finished.stdout


def test_mpich_runs_under_srun_on_two_nodes(two_nodes):
    mpich = {"ROUNDEL_MPI_LIBRARY": "libmpich.so.12"}
    output = two_nodes.run("salloc", "--nodes=2", ROUNDEL, "doctor", "-np", 3, **mpich).stdout
    assert "MPI: MPICH" in output
    assert "sums correct" in output


@pytest.mark.full
@pytest.mark.parametrize("plugin", ["pmix", "pmi2"])
def test_the_example_trains_on_two_nodes_with_the_mpi_that_fits_the_plugin(two_nodes, plugin):
    srun = "srun", "--nodes=2", f"--mpi={plugin}"
    library = {"pmix": "MPI: Open MPI", "pmi2": "MPI: MPICH"}[plugin]
    assert library in two_nodes.run(*srun, ROUNDEL, "doctor").stdout
    launch.assert_trained(two_nodes.run(*srun, *launch.TRAIN_BRIEFLY, OMP_NUM_THREADS=1).stdout, 2)


def test_ranges_of_hosts_are_read_as_slurm_reads_them(one_node):
    names = "n[08-10,12],r[0-1]b[9-10],x,gpu-[001-003,099-101]"
    plan = one_node.run(
        ROUNDEL, "run", "--dry-run", "--slots-per-host=1", "-H", names, "true"
    ).stdout
    ours = re.findall(r"^  (\S+): rank", plan, re.MULTILINE)
    assert ours == one_node.run("scontrol", "show", "hostnames", names).stdout.split()


@pytest.mark.parametrize(
    ("job", "flags", "slots"),
    [
        ("salloc --nodes=2 --gpus=3", "", [2, 1]),  # found by asking the nodes
        ("salloc --nodes=2 --ntasks-per-node=2 --gpus-per-task=1", "", [2, 2]),
        ("srun --nodes=1 --ntasks=1", "-np 3", [3]),  # from inside a step, with one CPU
        ("salloc --nodes=2 --gpus=4", "-H host1", [2]),
        ("salloc --nodes=2 --ntasks=3 --gres=gpu:2", "-np 4", [2, 2]),  # by GPUs, and not by CPUs
        ("salloc --nodes=2 --gpus=3", "--mpi", [2, 1]),
        ("salloc --nodes=2", "--mpi -np 3", [2, 1]),
        ("salloc --nodes=2", "--mpi -H host1:2,host0:1", [2, 1]),
        ("salloc --nodes=2", "-H host1:2,host0:1", [2, 1]),
    ],
)
def test_the_guarantees_hold_in_each_kind_of_job(two_nodes, job, flags, slots):
    def run(*arguments, **variables):
        # Slurm's own commands take a colon for the start of another job.
        script, words = two_nodes.folder / "job", [ROUNDEL, "run", *flags.split(), *arguments]
        launch.write_program(script, shlex.join(map(str, words)))
        finished = two_nodes.run(*job.split(), "--quiet", script, **variables)
        if job.startswith("srun"):  # which has the last word itself
            last_word = r"srun: error: host[01]: task 0: Exited with exit code 7\n\Z"
            finished.stdout = re.sub(last_word, "", finished.stdout)
        return finished

    assert_guarantees(run, slots)


@pytest.mark.parametrize("flags", ["", "--mpi"])
def test_scancel_gives_each_rank_one_sigterm(one_node, tmp_path, flags):
    (tmp_path / "save.py").write_text(SAVE)
    job = f"exec {ROUNDEL} run {flags} -np 2 {sys.executable} -S save.py"
    submitted = one_node.run(
        "sbatch", "--parsable", "--ntasks=2", f"--chdir={tmp_path}", f"--wrap={job}"
    )
    launch.wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
    one_node.run("scancel", submitted.stdout.strip())
    launch.wait_until(lambda: len(list(tmp_path.glob("caught*"))) == 2)
    assert sorted(path.name for path in tmp_path.glob("caught*")) == ["caught 0 1", "caught 1 1"]


@pytest.mark.parametrize(
    "job",
    [
        "--ntasks-per-node=2 --gpus-per-task=1",
        "--ntasks-per-node=1 --gpus-per-task=2",
        "--gpus=4",
        pytest.param("--gpus-per-node=2", marks=pytest.mark.full),
        pytest.param("--gres=gpu:2", marks=pytest.mark.full),
    ],
)
def test_each_rank_sees_all_the_gpus_of_its_node(two_nodes, job):
    launches = {"": 4, "-np 3": 3, "--mpi": 4, "--mpi -H host1": 2}
    show = "sh -c 'echo sees $CUDA_VISIBLE_DEVICES'"
    script = "; ".join(f"{ROUNDEL} run {flags} {show}; echo done" for flags in launches)
    output = two_nodes.batch("--nodes=2", *job.split(), f"--wrap={script}").stdout
    seen = [re.findall("sees (.*)", part) for part in output.split("done\n")[:-1]]
    assert seen == [["0,1"] * ranks for ranks in launches.values()], output


def test_a_heterogeneous_job_is_refused_and_both_ways_out_work(two_nodes):
    size = "import roundel.numpy as hvd; hvd.init(); print('size', hvd.size())"
    python = shlex.join([sys.executable, "-c", size])
    script = two_nodes.folder / "heterogeneous"
    launch.write_program(
        script,
        f"""{ROUNDEL} run {python}; echo status $?
        srun --het-group=0-1 --mpi=pmix {python}
        {ROUNDEL} run -np 2 -H "$SLURM_JOB_NODELIST_HET_GROUP_0" {python}""",
    )
    output = two_nodes.run("salloc", "--ntasks=2", ":", "--ntasks=1", script).stdout
    assert "heterogeneous Slurm job of 2 components" in output
    assert "--het-group=0-1" in output
    assert re.findall(r"status \d|size \d", output) == [
        "status 2",
        *["size 3"] * 3,
        *["size 2"] * 2,
    ]

"""Who carries the groups of a script that asks PyTorch for Gloo, and what the script then gets."""

import json
import re
import sys
import textwrap

import pytest

from support import launch

PRELUDE = """\
import atexit, os, sys, torch, torch.distributed as dist
atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())  # or Gloo may abort
def carrier(group=None):
    total = torch.ones(1)
    dist.all_reduce(total, group=group)
    assert total == dist.get_world_size(group)
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu")).name()
"""
OURS = (
    "roundel: Roundel carries the traffic of torch.distributed, in place of gloo (see --take-over)"
)


def run(tmp_path, text, *flags, **variables):
    (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(text))
    command = launch.ROUNDEL, "run", "-np", 2, *flags, sys.executable, "train.py"
    return launch.run(command, variables, cwd=tmp_path)


def lines_of(finished):
    """Each rank's, sorted, and without the warnings of PyTorch's C++."""
    assert finished.returncode == 0, finished.stdout
    return [
        sorted(one for one in lines if not one.startswith("[W"))
        for lines in launch.by_rank(finished.stdout)
    ]


def test_the_jobs_groups_are_roundels_and_others_stay_pytorchs(tmp_path):
    script = """
    def in_child(_index, rank):
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        print("child", carrier())

    if __name__ == "__main__":
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print("alone", carrier())
        for turn, name in enumerate((None, "gloo", "cpu:gloo")):
            dist.destroy_process_group()
            # A store for each, since on one port a rank may reach the last one just as it closes.
            place = f"file://{os.getcwd()}/store{turn}"
            dist.init_process_group(name, place, rank=int(os.environ["RANK"]), world_size=2)
            print("job", *map(carrier, (None, dist.new_group(), dist.new_group(backend="gloo"))))
        print("named", dist.get_backend())
        torch.multiprocessing.start_processes(in_child, (dist.get_rank(),), start_method="fork")
    """
    first, second = lines_of(run(tmp_path, script))
    assert second == [
        "alone gloo",
        "child gloo",
        *["job roundel roundel roundel"] * 3,
        "named cpu:gloo",
    ]
    assert first[:-2] == second
    assert first[-2].endswith(
        "gloo carries the traffic of torch.distributed, because its ranks are not the job's"
    )
    assert first[-1] == OURS


def test_a_flag_leaves_it_to_pytorch_and_the_report_says_so_at_once(tmp_path):
    script = 'dist.init_process_group("gloo"); print(carrier())'
    first, second = lines_of(run(tmp_path, script, "--take-over", "none", "--report", "run.html"))
    assert first[0] == second[0] == "gloo"
    assert first[1].endswith("because of --take-over none. So there will be nothing to report")


def test_outside_the_launcher_torch_is_as_it_was_and_finds_the_name():
    script = """
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    print(carrier(), "roundel" in sys.modules)
    dist.destroy_process_group()
    dist.init_process_group("roundel", store=dist.HashStore(), rank=0, world_size=1)
    print(carrier())
    """
    output = launch.succeed([sys.executable, "-c", PRELUDE + textwrap.dedent(script)])
    assert output.splitlines()[-2:] == ["gloo False", "roundel"]


def test_a_deadlock_points_at_the_scripts_line_and_a_report_splits_its_steps(tmp_path):
    script = """
    import accelerate, time
    accelerator, model = accelerate.Accelerator(), torch.nn.Linear(2, 2)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for step in range(12 + accelerator.process_index):
        time.sleep(0.05)
        accelerator.backward(model(torch.ones(2)).sum())
        optimizer.step()
        if step == 5:
            accelerator.wait_for_everyone()
    accelerator.wait_for_everyone()
    """
    finished = run(tmp_path, script, "--report", "run.html", ROUNDEL_DEADLOCK_SECONDS=1)
    assert finished.returncode == 1
    assert re.search(r"rank 0 +unnamed barrier #\d+ +train\.py:18 +rank 1", finished.stdout), (
        finished.stdout
    )
    assert re.search(r"rank 1 +unnamed allreduce #\d+ +train\.py:14 +rank 0", finished.stdout)
    assert "Give every rank the same number of batches" in finished.stdout
    assert "join()" not in finished.stdout
    report = json.loads((tmp_path / "run.json").read_text())
    assert report["steps"] == 12 - 3  # less the warm-up
    assert all(rank["step"]["other"] >= 0.05 for rank in report["summary"])


def test_a_script_may_leave_in_the_ways_that_gloo_allows(tmp_path):
    script = """
    import threading, time
    total, word = torch.ones(1), torch.zeros(1)
    atexit.register(lambda: print(dist.all_reduce(total, async_op=True).get_future().wait()[0]))
    dist.init_process_group("gloo")
    # The ranks' only calls so far wait for each other, on threads, while the main threads work.
    listener = threading.Thread(target=dist.recv, args=(word, 1 - dist.get_rank()))
    listener.start()
    time.sleep(2.5)
    dist.send(word, 1 - dist.get_rank())
    listener.join()
    if dist.get_rank() == 0:
        dist.all_reduce(total, async_op=True)
    else:
        time.sleep(0.5)
        dist.all_reduce(total)
        dist.all_reduce(total)
        os._exit(0)
    """
    finished = run(tmp_path, script, "--mpi", ROUNDEL_DEADLOCK_SECONDS=1)
    assert lines_of(finished) == [[OURS, "tensor([4.])"]]


@pytest.mark.full
def test_a_wait_for_a_future_whose_callback_is_stuck_is_in_the_table(tmp_path):
    script = """
    import time
    dist.init_process_group("gloo")
    time.sleep(0.3 * dist.get_rank())
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    if dist.get_rank() == 0:
        future.then(lambda _: dist.all_reduce(torch.ones(1))).wait()
    dist.barrier()
    """
    finished = run(tmp_path, script, ROUNDEL_DEADLOCK_SECONDS=1)
    assert re.search(r"rank 0 +unnamed allreduce #2 ", finished.stdout), finished.stdout
    assert "raise ROUNDEL_DEADLOCK_SECONDS" in finished.stdout


@pytest.mark.full
@pytest.mark.parametrize(
    ("asked", "take_over", "carriers", "words"),
    [
        ("gloo", "gloo", "roundel gloo", "and PyTorch the GPU tensors"),
        ("gloo", "nccl", "roundel roundel", "in place of gloo"),
        ("cpu:gloo,cuda:nccl", "nccl", "roundel roundel", "in place of gloo and nccl"),
    ],
)
def test_gpu_tensors_are_taken_over_only_on_request(tmp_path, asked, take_over, carriers, words):
    script = f"""
    torch.cuda.device_count = lambda: int(os.environ["RANK"])  # only one rank has a GPU
    dist.init_process_group({asked!r})
    print(carrier(), dist.group.WORLD._get_backend(torch.device("cuda")).name())
    """
    first, second = lines_of(run(tmp_path, script, "--take-over", take_over))
    assert [first[0]] == second == [carriers]
    assert words in first[1]


@pytest.mark.full
def test_nccl_is_left_to_pytorch_with_a_line_that_names_the_flag(tmp_path):
    output = run(tmp_path, 'dist.init_process_group("nccl")', CUDA_VISIBLE_DEVICES="").stdout
    assert re.search("PyTorch's nccl carries the traffic .* --take-over nccl hands", output), output


@pytest.mark.full
def test_a_program_that_has_started_roundel_keeps_the_gloo_that_it_asks_for(tmp_path):
    script = (
        'import roundel.torch as hvd; hvd.init(); dist.init_process_group("gloo"); print(carrier())'
    )
    first, second = lines_of(run(tmp_path, script))
    assert first[0] == second[0] == "gloo"
    assert "because the program has started Roundel itself" in first[1]


@pytest.mark.full
@pytest.mark.parametrize("transport", ["--mpi", "--no-mpi"])
def test_a_second_program_of_a_rank_still_runs(tmp_path, transport):
    (tmp_path / "a.py").write_text(f'{PRELUDE}dist.init_process_group("gloo"); print(carrier())')
    twice = (
        "sh",
        "-ec",
        f"{sys.executable} a.py; MASTER_PORT=$((MASTER_PORT ^ 1)) {sys.executable} a.py",
    )
    finished = launch.run([launch.ROUNDEL, "run", transport, "-np", 2, *twice], cwd=tmp_path)
    assert lines_of(finished)[1] == ["gloo", "roundel"]


@pytest.mark.full
def test_pytorchs_debug_mode_works(tmp_path):
    script = 'dist.init_process_group("gloo"); dist.barrier(); print(carrier())'
    finished = run(tmp_path, script, TORCH_DISTRIBUTED_DEBUG="DETAIL")
    assert all("roundel" in lines for lines in lines_of(finished))


@pytest.mark.full
def test_the_report_and_the_timeline_see_messages(tmp_path):
    script = """
    import time
    dist.init_process_group("gloo")
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(10):
        time.sleep(0.05 * dist.get_rank())
        (dist.send if dist.get_rank() else dist.recv)(torch.ones(2), 1 - dist.get_rank(), tag=7)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    """
    lines_of(run(tmp_path, script, "--report", "run.html", "--timeline-filename", "trace.json"))
    first, second = (
        one["step"] for one in json.loads((tmp_path / "run.json").read_text())["summary"]
    )
    assert first["waiting"] > 0.025 > second["waiting"]
    events = json.loads((tmp_path / "trace.json").read_text())
    assert [sum(one.get("name") == name for one in events) for name in ("SEND", "RECEIVE")] == [
        10,
        10,
    ]
    ends = [one["args"] for one in events if "peer" in one.get("args", {})]
    assert {(one["peer"], one["tag"], one["bytes"]) for one in ends} == {(0, 7, 8), (1, 7, 8)}


@pytest.mark.full
def test_a_rank_that_is_killed_in_a_message_is_blamed(tmp_path):
    script = """
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        dist.isend(torch.ones(50_000_000), 0)
        os.kill(os.getpid(), 9)
    dist.recv(torch.ones(50_000_000), 1)
    """
    finished = run(tmp_path, script)
    assert re.search("roundel: rank 1 on .* SIGKILL", finished.stdout), finished.stdout


@pytest.mark.full
def test_a_report_that_will_be_empty_is_announced_early(tmp_path):
    command = (
        launch.ROUNDEL,
        "run",
        "-np",
        1,
        "--report",
        "run.html",
        "sh",
        "-c",
        "sleep 22; echo end",
    )
    lines = launch.succeed(command, cwd=tmp_path).splitlines()
    assert lines[0].startswith("roundel: there is nothing to report after 20 s")
    assert lines[1] == "[0] end"

"""The timeline of real jobs. tests/runtime/trace/test_trace.cpp has its rules."""

import json
import os
import re
import signal
import sys
from collections import defaultdict

from support import launch
from support.launch import ROUNDEL
from support.network import network

NAME = 'a "b"\\\n</script>é\x01'
SWITCHING = f"""
import json, sys, time, numpy as np, roundel.numpy as hvd
hvd.init()
for file in "first.json", "second.json":
    hvd.start_timeline(file, mark_cycles=file == "first.json")
    time.sleep(0.2 * hvd.rank())
    hvd.allreduce(np.zeros((2, 3), np.float32), name={NAME!r})
    hvd.start_timeline(file)
    hvd.allgather(np.zeros(1))
    hvd.stop_timeline()
    if hvd.rank() == 0:
        assert sum("dtype" in event.get("args", ()) for event in json.load(open(file))) == 4
    hvd.barrier()
"""
STUCK = """
import os, time, roundel.numpy as hvd
hvd.init()
hvd.allreduce(1, name="done")
print("process", os.getpid())
hvd.allreduce(1, name="stuck") if hvd.rank() == 1 else time.sleep(600)
"""


def spans_in(path):
    """By row and rank, each as [name, start, end, arguments]."""
    events = json.loads(path.read_text())
    assert events[0]["args"]["start_time_since_epoch_in_micros"] > 0
    names = {
        (event["pid"], event["name"], event.get("tid")): event["args"].get("name")
        for event in events
        if event["ph"] == "M"
    }
    spans = defaultdict(list)
    for event in (event for event in events if event["ph"] in "BE"):
        pid = event["pid"]
        track = spans[names[pid, "process_name", None], names[pid, "thread_name", event.get("tid")]]
        if event["ph"] == "B":
            track.append([event["name"], event["ts"]])
        else:
            track[-1] += [event["ts"], event.get("args")]
    return spans


def test_hosts_whose_clocks_differ_by_a_day_are_on_one(tmp_path):
    shifted = 'exec unshare --time --monotonic $((RANK * 86400)) --fork "$0" "$@"'
    job = ROUNDEL, "run", "-H", "host0:1,host1:1", "sh", "-c", shifted, sys.executable, "-c"
    with network(tmp_path, 2) as hosts:
        command = hosts.on("host0", "env", "-C", tmp_path, *job, SWITCHING)
        launch.succeed(command, hosts.environment())
    for file in "first.json", "second.json":
        spans = spans_in(tmp_path / file)
        early, late = (spans[f"allreduce.{NAME}", f"rank {r} on host{r}"] for r in (0, 1))
        assert [span[0] for span in early + late] == ["NEGOTIATE_ALLREDUCE", "ALLREDUCE"] * 2
        # Neither can begin the transfer before the other has submitted.
        assert early[0][1] < late[0][1] <= early[1][1]
        assert late[1][2] < 60e6
        assert late[1][3].items() >= {"dtype": "float32", "shape": "[2, 3]", "bytes": 24}.items()
        assert spans["allgather.noname.1", "rank 1 on host1"][1][3]["shape"] == "[2]"
        assert ("CYCLE_START" in (tmp_path / file).read_text()) == (file == "first.json")


def test_a_killed_job_leaves_a_file_that_shows_who_was_waiting(tmp_path):
    trace = tmp_path / "trace.json"
    command = ROUNDEL, "run", "-np", 2, "--timeline-filename", trace, sys.executable, "-c", STUCK
    job = launch.start(command)
    processes = [int(re.search(r"process (\d+)", job.stdout.readline())[1]) for _ in range(2)]
    launch.wait_until(lambda: "allreduce.stuck" in trace.read_text())
    for process in processes:
        os.kill(process, signal.SIGKILL)
    launch.finish(job)
    unended = [
        (row, rank.split()[1], track[-1][0])
        for (row, rank), track in spans_in(trace).items()
        if len(track[-1]) == 2
    ]
    assert unended == [("allreduce.stuck", "1", "NEGOTIATE_ALLREDUCE")]

"""What `roundel run` promises under every MPI launcher."""

import ast
import sys

from support import launch

ODD_ARGUMENTS = [
    "a b",
    "",
    ":",
    "$HOME",
    "`id`",
    "it's",
    '"q"',
    "*",
    "a\nb",
    "-mca",
    "--",
    "\\",
    "é;",
]
ODD_VALUE = "s3cret 'a' \"b\" $c, d=e;f\ng"

# The address and the port are shown to work by using them.
PROBE = """
import os, socket, sys, time
from pathlib import Path
e = os.environ
master = e["MASTER_ADDR"], int(e["MASTER_PORT"])
if e["RANK"] == "0":
    with socket.create_server(("", master[1])) as server:
        for _ in range(1, int(e["WORLD_SIZE"])):
            server.accept()
else:
    while socket.socket().connect_ex(master):
        time.sleep(0.02)
shown = []
for path in Path("/proc").glob("*/cmdline"):
    try:
        line = path.read_bytes()
    except OSError:
        continue
    if e["ODD_VALUE"][:6].encode() in line:
        shown.append(line)
names = "RANK", "WORLD_SIZE", "LOCAL_RANK"
names += tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK"))
print(ascii([[int(e[name]) for name in names], sys.argv[1:], e["ODD_VALUE"], shown, os.getcwd()]))
"""

# Rank 0 fails only because the last rank has left, and is the quicker to exit.
SLOW_FAILURE = """
import atexit, sys, time
atexit.register(lambda: last and time.sleep(0.3))
import roundel.numpy as hvd
hvd.init()
last = hvd.rank() == hvd.size() - 1
if last:
    sys.exit(7)
hvd.barrier() if hvd.rank() == 0 else time.sleep(600)
"""


def assert_guarantees(run, slots):
    """`run` takes a command and variables, and puts `slots[i]` ranks on host i."""
    finished = run(sys.executable, "-Sc", PROBE, *ODD_ARGUMENTS, ODD_VALUE=ODD_VALUE)
    assert finished.returncode == 0, finished.stdout
    local_ranks = [place for count in slots for place in range(count)]
    assert [ast.literal_eval(line) for (line,) in launch.by_rank(finished.stdout)] == [
        [[rank, sum(slots), place] * 2, ODD_ARGUMENTS, ODD_VALUE, [], str(launch.ROOT)]
        for rank, place in enumerate(local_ranks)
    ], finished.stdout

    finished = run(sys.executable, "-c", SLOW_FAILURE)
    assert finished.returncode == 7, finished.stdout
    last_line = finished.stdout.splitlines()[-1]
    assert last_line.startswith(f"roundel: rank {sum(slots) - 1} on "), finished.stdout
    assert last_line.endswith(" exited with status 7")

"""An elastic job with no framework: python counting.py FOLDER STEPS [FAULT].

It runs for STEPS steps, and on until FOLDER has no file `hold`. FAULT is Python, run at each step.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

import roundel.numpy as hvd


@hvd.elastic.run
def count(state, folder, steps, fault="pass"):
    restarts = int(os.environ.get("ROUNDEL_RESTART_COUNT", 0))
    print(f"from step {state.step} on {hvd.size()} ranks, process {os.getpid()}", flush=True)
    while hvd.allreduce(int(state.step < int(steps) or Path(folder, "hold").exists()), op=hvd.Max):
        state.step += 1
        state.total += state.step
        exec(fault, globals(), {**locals(), "rank": hvd.rank(), "step": state.step})
        state.commit() if state.step % 2 == 0 else state.check_host_updates()
        time.sleep(0.01)
    assert state.total == state.step * (state.step + 1) // 2
    print("done at step", state.step)


if __name__ == "__main__":
    hvd.init()
    state = hvd.elastic.ObjectState(step=0, total=0)
    state.register_reset_callbacks([lambda: print("reset")])
    with contextlib.suppress(*[SystemExit] * ("CATCHES_EXIT" in os.environ)):
        count(state, *sys.argv[1:])

"""A rank's side of the distributed tests in PyTorch's wheel, which it runs one after another.

    roundel run -np 3 python pytorch_suite.py FOLDER PATTERN

The suite would start its own ranks for each test. Here they are the launcher's, and ask for Gloo.
Each test leaves a file FOLDER/NAME/outcome.RANK. A failure ends the job, since the ranks may no
longer be in step, and the next job goes on after it.
"""

import faulthandler
import os
import re
import sys
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed as dist

FOLDER, PATTERN = Path(sys.argv[1]), sys.argv[2]
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ["BACKEND"] = "gloo"
del sys.argv[1:]

from torch.testing._internal import common_distributed, common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

SKIPS = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}
# For the back ends in these lists, many tests also look for events named "gloo:..." in a profile.
suite.PROFILING_SUPPORTED_BACKENDS.clear()
suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.clear()


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def run(name, folder):
    """Returns the name of the back end that carried the test, or "skipped"."""
    for part in "barrier", "test_dir":
        (folder / part).mkdir(parents=True, exist_ok=True)
    os.environ["TEMP_DIR"], suite.Barrier.barrier_id = str(folder), 0
    os.environ["INIT_METHOD"] = f"file://{folder}/init"
    test = Tests(name)
    test.rank, test.file_name = RANK, str(folder / "store")
    seconds = suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout)
    dist.init_process_group("gloo", test.init_method, timedelta(seconds=seconds), SIZE, RANK)
    carrier = dist.group.WORLD._get_backend(torch.device("cpu")).name()
    test._barrier()
    common_utils.set_rng_seed()
    try:
        getattr(test, name)()
    except unittest.SkipTest:
        carrier = "skipped"
    except SystemExit as end:
        if end.code not in SKIPS:
            raise
        carrier = "skipped"
    test._barrier()
    dist.destroy_process_group()
    return carrier


names = [
    one for one in unittest.defaultTestLoader.getTestCaseNames(Tests) if re.search(PATTERN, one)
]
for name in [one for one in names if not (FOLDER / f"{one}.over").exists()]:
    if hasattr(getattr(Tests, name), "_skipped_reason"):
        continue
    faulthandler.dump_traceback_later(90, exit=True)
    outcome = FOLDER / name / f"outcome.{RANK}"
    try:
        outcome.write_text(run(name, outcome.parent))
    except Exception:
        outcome.write_text(traceback.format_exc())
        os._exit(1)

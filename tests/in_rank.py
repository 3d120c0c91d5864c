"""Runs the bodies of tests as one rank of a job. support/ranks.py starts it, and so can you:

roundel run -np 2 python tests/in_rank.py FILE::TEST
"""

import argparse
import gc
import importlib
import os
import sys
import traceback
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parent


def body_at(address):
    path, name = address.split("::")
    module = ".".join(Path(path).resolve().relative_to(TESTS).with_suffix("").parts)
    test = getattr(importlib.import_module(module), name)
    return getattr(test, "body", test)


class Rank:
    """A plugin that replaces pytest's session. pytest still rewrites `assert` to show values."""

    def __init__(self, addresses, reports):
        self._addresses, self._reports = addresses, reports

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self):
        import roundel.numpy as hvd

        pytest.register_assert_rewrite("support")
        # The garbage collector would otherwise scan the frameworks' modules again and again.
        gc.disable()
        bodies = [body_at(address) for address in self._addresses]
        gc.freeze()
        gc.enable()
        hvd.init()
        rank = hvd.rank()
        for index, body in enumerate(bodies):
            print(f"rank {rank} starts {self._addresses[index]}", flush=True)
            try:
                assert body() is None, "a generator or a coroutine would not run"
                hvd.barrier()
            except BaseException:
                if self._reports is None:
                    raise
                self._report(index, rank, f"rank {rank}: {traceback.format_exc()}")
                os._exit(1)
            self._report(index, rank, "")
        return 0

    def _report(self, index, rank, failure):
        if self._reports is not None:
            (self._reports / f"{index}.{rank}").write_text(failure)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(fromfile_prefix_chars="@")
    parser.add_argument("addresses", nargs="+", metavar="FILE::TEST")
    parser.add_argument("--reports", type=Path, help="a folder to write each test's outcome to")
    options = parser.parse_args()
    flags = ["--capture=no", "--noconftest", "--disable-plugin-autoload", f"--rootdir={TESTS}"]
    sys.exit(pytest.main(flags, plugins=[Rank(options.addresses, options.reports)]))

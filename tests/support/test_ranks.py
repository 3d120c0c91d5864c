"""The harness that runs tests inside ranks, tried on a module of planted failures."""

import re
import sys

from support import launch


def test_a_failure_on_one_rank_shows_its_values_and_spares_the_next_test():
    planted = launch.ROOT / "tests/support/planted_failure.py"
    flags = "-q", "-rA", "--disable-plugin-autoload", "-p", "no:cacheprovider"
    output = launch.run([sys.executable, "-m", "pytest", *flags, planted], cwd=launch.ROOT).stdout
    assert re.findall(r"^(PASSED|FAILED) \S+::(\S+)", output, re.MULTILINE) == [
        ("PASSED", "test_before[2]"),
        ("PASSED", "test_after[2]"),
        ("FAILED", "test_fails_on_rank_1[2]"),
    ], output
    first = r"_ test_fails_on_rank_1\S* _+\nrank 1: Traceback"
    assert re.search(rf"{first}.*AssertionError: assert \(1 \+ 40\) == 40", output, re.S), output

"""Kills ranks at seeded moments, and expects the bits of a run that was left alone.

FAULTS=100 makes each job longer, and `pytest -s` shows what it did.
"""

import collections
import contextlib
import itertools
import os
import random
import re
import signal
import threading
import time
from pathlib import Path

import pytest

from support import launch

TRAINING = Path(__file__).with_name("training.py")
FAULTS = int(os.environ.get("FAULTS", 3))
STEPS_A_LIFE = 20
SIGNALS = signal.SIGKILL, signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM


class Campaign:
    def __init__(self, launcher, state_folder, marker):
        self.tally = collections.Counter()
        self.lines = []
        self._launcher, self._folder, self._marker = launcher, state_folder, marker
        self._read = 0
        self._start_up = 0  # the seconds that the last took
        self._random = random.Random(6)
        self._reader = threading.Thread(target=self._collect_lines)
        self._reader.start()

    def run(self):
        moments = itertools.cycle(["saving", "training", "starting", "saving", "training"])
        for life, moment in zip(range(FAULTS), moments, strict=False):
            victim = 0 if moment == "saving" and life % 10 != 3 else self._random.randrange(3)
            process = int(self._wait_for(rf"\[{victim}\] process (\d+)")[1])
            # The search for strays can find a rank. Only a process that has begun to run is sure
            # to show its environment: Popen returns before that.
            assert process in processes_with(self._marker)
            sent = self._random.choice(SIGNALS)
            abandoned = self._partial_files()
            if moment == "starting":
                time.sleep(self._random.uniform(0, self._start_up * 1.1))
            else:
                self._wait_for_step(life * STEPS_A_LIFE + self._random.randrange(1, 10))
                while moment == "saving" and not self._partial_files() - abandoned:
                    if self.lines[-1].endswith("waiting\n"):
                        break
                time.sleep(self._random.uniform(0, 0.002 if moment == "saving" else 0.03))
            os.kill(process, sent)
            self._wait_for(rf"roundel: rank {victim} on \S+ was ended by {sent.name}")
            self.tally.update([moment, sent.name])
            self.tally["left half a file"] += bool(self._partial_files() - abandoned)
            self._wait_for(f"roundel: restart {life + 1}:")
        status = self._launcher.wait(launch.TIMEOUT)
        self._reader.join()
        return status

    def _collect_lines(self):
        for line in self._launcher.stdout:
            self.lines.append(line)

    def _partial_files(self):
        return set(self._folder.glob(".*.partial"))

    def _wait_for_step(self, step):
        begun = time.monotonic()
        match = self._wait_for(r"step (\d+)")
        self._start_up = time.monotonic() - begun
        while int(match[1]) < step:
            match = self._wait_for(r"step (\d+)")

    def _wait_for(self, pattern):
        deadline = time.monotonic() + launch.TIMEOUT
        while True:
            is_over = not self._reader.is_alive() or time.monotonic() > deadline
            while self._read < len(self.lines):
                self._read += 1
                if match := re.search(pattern, self.lines[self._read - 1]):
                    return match
            assert not is_over, f"no {pattern} in:\n{''.join(self.lines[-60:])}"
            time.sleep(0.002)


def processes_with(marker):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [int(path.parent.name)] * (marker.encode() in path.read_bytes())
    return found


def digests(output):
    return sorted(re.findall(r"\[\d\] digest \w+", output))


@pytest.mark.alone  # it looks at all of /dev/shm
@pytest.mark.parametrize("kind", ["sharded", pytest.param("sampler", marks=pytest.mark.full)])
def test_no_fault_changes_the_result_or_leaves_anything_behind(one_host, tmp_path, kind):
    steps = (FAULTS + 1) * STEPS_A_LIFE
    undisturbed = launch.finish(one_host.start(TRAINING, kind, steps), launch.TIMEOUT + steps)
    assert len(digests(undisturbed.stdout)) == 3, undisturbed.stdout

    segments = set(Path("/dev/shm").iterdir())
    marker = f"CAMPAIGN={tmp_path}"
    flags = "--max-restarts", FAULTS, "--state-dir", tmp_path / "state"
    script = TRAINING, kind, steps, STEPS_A_LIFE
    with one_host.start(*script, flags=flags, CAMPAIGN=tmp_path) as launcher:
        try:
            campaign = Campaign(launcher, tmp_path / "state", marker)
            status = campaign.run()
        finally:
            launcher.terminate()
    print(dict(campaign.tally))
    assert status == 0
    assert digests("".join(campaign.lines)) == digests(undisturbed.stdout)
    assert processes_with(marker) == []
    assert set(Path("/dev/shm").iterdir()) <= segments
    assert len(list((tmp_path / "state").iterdir())) == 2

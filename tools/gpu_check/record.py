"""The outcomes of a run: on the screen as they come, and in a log and a JSON summary."""

import collections
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

_LINES_OF_A_FAILURE = 30

# "skipped" is for a check that does not apply to this host, and does not fail the run.
Status = Literal["passed", "failed", "not run", "skipped"]


@dataclass(frozen=True)
class Outcome:
    """The result of one job."""

    check: str
    job: str
    status: Status
    reason: str = ""
    seconds: float = 0
    results: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        status = "FAILED" if self.status == "failed" else self.status
        line = f"{status}: {self.job}" + f" ({self.seconds:.0f} s)" * (self.seconds > 0)
        return "\n    ".join([line, *self.reason.splitlines(), *self.results])


class Record:
    """Collects the outcomes. It updates both files after each, so they survive a killed run."""

    def __init__(self, folder: Path | None) -> None:
        self.facts: dict[str, object] = {}
        self._outcomes: list[Outcome] = []
        self._folder = folder
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "log.txt").write_text("")

    def add(self, outcome: Outcome, output: str = "") -> None:
        self._outcomes.append(outcome)
        print(outcome, flush=True)
        if outcome.status == "failed" and output:
            lines = output.splitlines()[-_LINES_OF_A_FAILURE if self._folder else 0 :]
            print(*(f"  | {line}" for line in lines), sep="\n", flush=True)
        self._write(f"== {outcome}\n{output}\n", is_finished=False)

    def finish(self, notes: list[str]) -> bool:
        """Print the summary, and return whether every check that applies has passed."""
        counts = collections.Counter(outcome.status for outcome in self._outcomes)
        lines = [
            *(f"{name}: {value}" for name, value in self.facts.items()),
            *(f"{one.job}: {line}" for one in self._outcomes for line in one.results),
            *(f"{one.status}: {one.job}" for one in self._outcomes if one.status != "passed"),
            *notes,
            ", ".join(f"{count} {status}" for status, count in counts.items()),
        ]
        summary = "\n".join(["== Summary", *lines, ""])
        print(f"\n{summary}", end="")
        self._write(summary, is_finished=True)
        return self._has_passed()

    def _has_passed(self) -> bool:
        return all(outcome.status in ("passed", "skipped") for outcome in self._outcomes)

    def _write(self, text: str, is_finished: bool) -> None:
        if not self._folder:
            return
        with (self._folder / "log.txt").open("a", encoding="utf-8") as log:
            log.write(text)
        summary = {
            "finished": is_finished,
            "passed": is_finished and self._has_passed(),
            "host": self.facts,
            "checks": [asdict(outcome) for outcome in self._outcomes],
        }
        (self._folder / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")

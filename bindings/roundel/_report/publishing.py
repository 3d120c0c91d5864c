"""Turns a report's JSON file into the page and the terminal's lines, and adds the verdict."""

import json
import sys
import textwrap
from pathlib import Path
from typing import Any

from roundel._report import run_page, scale_page
from roundel._report.words import printable

_VERSION = 1
_MAKERS = {"roundel-report": run_page.make, "roundel-scale": scale_page.make}


def publish(page_path: Path) -> bool:
    """Make the report, and return whether that worked. Either way, say so on standard error."""
    data_path = page_path.with_suffix(".json")
    if not data_path.exists():
        _say(
            f"error: cannot make the report, because its data, {data_path}, does not exist. Give "
            "the path that you passed to --report, on the host that ran rank 0"
        )
        return False
    try:
        data = _read(data_path)
        made = _MAKERS[data["format"]](data)
        whole = json.dumps(data | made.data).encode()
        _replace(page_path, made.page.html().encode(errors="replace"))
        _replace(data_path, whole)
    except (KeyError, IndexError, TypeError, json.JSONDecodeError, UnicodeDecodeError):
        _say(
            f"error: {data_path} is not the data of a report, or is damaged. Run the job again "
            "with --report"
        )
        return False
    except (OSError, ValueError) as error:
        _say(f"error: cannot make the report: {error}")
        return False
    if made.table:
        print("\n".join(map(printable, made.table)), flush=True)
    for line in made.lines:
        _say("\n         ".join(textwrap.wrap(printable(line), 91, break_on_hyphens=False)))
    _say(printable(f"the plots are in {page_path}, and the data in {data_path.name}"))
    return True


def _read(path: Path) -> dict[str, Any]:
    data: dict[str, Any] = json.loads(path.read_bytes())
    if data["format"] in _MAKERS and data["version"] > _VERSION:
        raise ValueError(f"{path} is from a newer Roundel; upgrade Roundel to read it")
    return data


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(path.name + ".part")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _say(line: str) -> None:
    print("roundel:", line, file=sys.stderr, flush=True)

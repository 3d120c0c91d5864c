"""One rank of `roundel.run`. Its argument is the folder that has the call, and gets the result."""

import contextlib
import os
import pickle
import platform
import sys
import traceback
from pathlib import Path

import cloudpickle

from roundel import _exit


def main() -> None:
    scratch, rank = Path(sys.argv.pop()), os.environ["RANK"]
    if not scratch.is_dir():
        sys.exit(
            f"the host {platform.node()} cannot see {scratch}, which holds the function to run. "
            "Pass roundel.run() a folder= that all hosts share"
        )
    if rank == "0":
        (scratch / "size").write_text(os.environ["WORLD_SIZE"])
    for stem in "result", "traceback", "exception":  # from before a restart
        (scratch / f"{stem}.{rank}").unlink(missing_ok=True)
    try:
        with (scratch / "call").open("rb") as file:
            sys.path[:] = dict.fromkeys([*pickle.load(file), *sys.path])
            function, args, kwargs = pickle.load(file)
        result = function(*args, **kwargs)
        with (scratch / f"result.{rank}").open("wb") as file:
            cloudpickle.dump(result, file)
    except Exception as error:
        (scratch / f"traceback.{rank}").write_text(traceback.format_exc(), "utf-8", "replace")
        with contextlib.suppress(Exception):
            (scratch / f"exception.{rank}").write_bytes(cloudpickle.dumps(error))
        _exit.report(error)
        sys.exit(1)


if __name__ == "__main__":
    main()

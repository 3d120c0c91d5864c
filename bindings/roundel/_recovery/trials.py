"""Gives each trial of a sweep files of its own, though all name the same folder."""

import os
from pathlib import Path


def own_folder(folder: Path) -> Path:
    """Where this job writes: in a trial, a subfolder such as sweep-1a2b3c4d/trial-7-5e6f7a8b."""
    return folder / os.environ.get("ROUNDEL_TRIAL_SUBFOLDER", "")


def of_other_sweeps(folder: Path) -> list[Path]:
    """The subfolders of trials, except for those of the sweep that this job belongs to."""
    own = own_folder(folder)
    return sorted(one for one in folder.glob("sweep-*/trial-*") if one.parent != own.parent)

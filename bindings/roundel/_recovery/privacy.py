"""Checks that no other user can write an elastic commit, since loading a pickle runs code."""

import grp
import os
import pwd
import shlex
import stat
from pathlib import Path


def check_folder(folder: Path) -> None:
    """Raise PermissionError if another user can replace the files in it."""
    status = folder.stat()
    if status.st_uid not in (0, os.geteuid()):
        raise _refusal(f"{folder} belongs to another user", "Use a state folder of your own")
    # The sticky bit, as /tmp has it, keeps others from replacing a file.
    if not status.st_mode & stat.S_ISVTX:
        _check_mode(folder, status)


def check_file(path: Path, descriptor: int) -> None:
    """Raise PermissionError if another user owns the open file, or could have written it."""
    status = os.fstat(descriptor)
    if {status.st_uid, path.lstat().st_uid} != {os.geteuid()}:
        raise _refusal(f"{path} belongs to another user", "If you trust it, use a copy of your own")
    _check_mode(path, status)


def _check_mode(path: Path, status: os.stat_result) -> None:
    is_open_to_group = status.st_mode & stat.S_IWGRP and not _is_private_group(path, status.st_gid)
    if is_open_to_group or status.st_mode & stat.S_IWOTH:
        # The older commit has the same mode and would be refused next, so the chmod covers both.
        stem, folder = path.name.rpartition("-")[0], shlex.quote(str(path.parent))
        is_folder = stat.S_ISDIR(status.st_mode)
        target = shlex.quote(str(path)) if is_folder else f"{folder}/{stem}-*{path.suffix}"
        raise _refusal(
            f"other users can write to {path}",
            f"Use a state folder of your own or, if you trust this one, run: chmod go-w {target}",
        )


def _is_private_group(path: Path, group_id: int) -> bool:
    """Whether it is the group that many systems make for each user alone, and no ACL adds to it."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(group_id)
    except KeyError:
        return False
    try:
        has_acl = "system.posix_acl_access" in os.listxattr(path)
    except OSError:  # this file system has none
        has_acl = False
    is_own = user.pw_gid == group_id and {group.gr_name, *group.gr_mem} == {user.pw_name}
    return is_own and not has_acl


def _refusal(cause: str, remedy: str) -> PermissionError:
    return PermissionError(
        f"{cause}. That is unsafe, because an elastic commit is a pickle, and loading one can run "
        f"code. {remedy}"
    )

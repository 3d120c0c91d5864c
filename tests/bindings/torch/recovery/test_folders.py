"""Whose files a job reads, writes and deletes."""

import os
import subprocess
import sys
import time
import zipfile
from unittest import mock

import pytest
import torch

import roundel.torch as hvd
from bindings.torch.recovery.test_whole_state import WAYS, through_commit
from roundel._recovery import lease, privacy
from support.ranks import ONE, on
from support.training import shared_folder

# Holds a folder as a job would, with a quicker beat, and without the wait for PyTorch.
HOLDER = """
import pathlib, sys
from roundel._recovery import lease
lease.BEAT_SECONDS, lease.SILENT_BEATS = 0.05, 1000
lease.Leases().take(pathlib.Path(sys.argv[1]))
print(flush=True)
input()
"""


def make_optimizer():
    return torch.optim.SGD([torch.zeros(1)], 1)


def count_to(target):
    def work(state, save):
        found = state.count
        for state.count in range(found + 1, target + 1):
            save()
        return found

    return work


@on(ONE)
def test_keep_deletes_only_what_roundel_wrote():
    with shared_folder() as folder:
        others = [folder / f"checkpoint-00000{number}.pt" for number in (1, 2, 3)]
        torch.save({"format_version": 1}, others[0])
        others[1].write_text("notes")
        others[2].mkdir()
        others.append(folder / ".checkpoint-mine.partial")
        others[-1].touch()
        checkpoint = hvd.Checkpoint(folder, keep=1, epoch=0)
        paths = [checkpoint.save() for _ in range(3)]
        assert set(folder.iterdir()) == {*others, paths[-1], folder / lease.FILE_NAME}

        with zipfile.ZipFile(folder / "state1-000001.zip", "w") as archive:
            archive.writestr("shared", "by the program")
        (folder / "state1-000001.zip").rename(mine := folder / "mine")

        def work(_state, commit):
            mine.rename(folder / "state1-000001.zip")
            for _ in range(4):
                commit()

        through_commit(folder, {"count": 0}, work)
        assert sorted(path.stem[-1] for path in folder.glob("*.zip")) == ["1", "4", "5"]


@on(ONE)
def test_a_second_live_job_is_refused_and_a_killed_one_is_no_obstacle():
    with shared_folder() as folder:
        command, pipe = [sys.executable, "-c", HOLDER, folder], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
            holder.stdout.readline()
            checkpoint = hvd.Checkpoint(folder, epoch=0)
            assert checkpoint.restore() is None  # a job that only reads is welcome
            refusal = f"another job is using {folder} .process {holder.pid} on "
            for call in checkpoint.save, checkpoint.restore:
                with pytest.raises(OSError, match=refusal):
                    call()
            with pytest.warns(RuntimeWarning, match=f"this job cannot save: {refusal}"):
                hvd.Checkpoint(folder, optimizer=make_optimizer()).restore()
            with pytest.raises(OSError, match=refusal):
                through_commit(folder, {"count": 0}, count_to(1))
            holder.kill()
        with mock.patch.object(lease, "SILENT_BEATS", 10**6):  # on one host there is no wait
            assert checkpoint.save().name == "checkpoint-000001.pt"


@on(ONE)
def test_a_job_that_trains_holds_the_folder_from_its_restore_on():
    with shared_folder() as folder:
        hvd.Checkpoint(folder, optimizer=make_optimizer()).restore()  # as to start from another run
        assert not (folder / lease.FILE_NAME).exists()
        checkpoint = hvd.Checkpoint(folder, optimizer=make_optimizer())
        checkpoint.restore()
        second = subprocess.run(
            [sys.executable, "-c", HOLDER, folder], input=b"", capture_output=True
        )
        assert b"another job is using" in second.stderr


@on(ONE)
def test_the_lock_of_another_host_counts_until_it_has_stood_still():
    with shared_folder() as folder, mock.patch.object(lease, "SILENT_BEATS", 0.1):
        (folder / lease.FILE_NAME).write_text(f"process {os.getpid()} on far\nanother boot\n7\n")
        begun = time.monotonic()
        hvd.Checkpoint(folder, epoch=0).save()
        assert time.monotonic() - begun >= 0.1 * lease.BEAT_SECONDS
        assert "on far" not in (folder / lease.FILE_NAME).read_text()


@on(ONE)
def test_a_job_does_not_write_over_one_that_has_come_and_gone_since_it_started():
    with shared_folder() as folder:
        late = hvd.Checkpoint(folder, epoch=0)
        late.restore()
        hvd.Checkpoint(folder, epoch=5).save()
        (folder / lease.FILE_NAME).unlink()  # as that job's end does
        with pytest.raises(OSError, match=r"another job has saved checkpoint-000001\.pt there"):
            late.save()


@on(ONE)
def test_trials_resume_only_their_own_or_what_was_there_before_the_sweep():
    def trial(name, target):
        with mock.patch.dict(os.environ, ROUNDEL_TRIAL_SUBFOLDER=name):
            return way(folder, {"count": 0}, count_to(target))

    for way in WAYS:  # noqa: B007 - trial() uses it
        with shared_folder() as folder:
            assert [trial("sweep-a/trial-1", 4), trial("sweep-b/trial-1", 0)] == [0, 0]
            assert trial("", 0) == 4  # as to evaluate the only trial
            assert [trial("sweep-a/trial-2", 5), trial("sweep-a/trial-1", 4)] == [0, 4]
            assert trial("", 2) == 0
            assert [trial("sweep-c/trial-1", 9), trial("sweep-c/trial-2", 9)] == [2, 2]
            assert trial("", 2) == 2


@on(ONE)
def test_commits_are_private_and_one_that_others_could_write_is_refused():
    def resume():
        return through_commit(folder, {"count": 0}, count_to(1))

    with shared_folder() as parent:
        folder, mask = parent / "my state", os.umask(0)
        try:
            resume()
        finally:
            os.umask(mask)
        commit = folder / "state1-000001.zip"
        assert (folder.stat().st_mode & 0o777, commit.stat().st_mode & 0o777) == (0o700, 0o600)
        for path, mode in (commit, 0o602), (folder, 0o707):
            path.chmod(mode)
            with pytest.raises(PermissionError, match=f"other users can write to {path}") as caught:
                resume()
            subprocess.run(str(caught.value).partition("run: ")[2], shell=True, check=True)
            assert resume() == 1

        commit.chmod(0o660)
        user = mock.Mock(pw_name="me", pw_gid=commit.stat().st_gid)
        with mock.patch.object(privacy.pwd, "getpwuid", return_value=user):
            group = mock.Mock(gr_name="me", gr_mem=[])
            with mock.patch.object(privacy.grp, "getgrgid", return_value=group):
                assert resume() == 1
                group.gr_mem = ["you"]
                with pytest.raises(PermissionError, match="other users can write"):
                    resume()
        commit.chmod(0o600)
        with (
            mock.patch.object(privacy.os, "geteuid", return_value=os.geteuid() + 1),
            pytest.raises(PermissionError, match="belongs to another user"),
        ):
            resume()

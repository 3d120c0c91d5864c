"""print(), save() and main_process_first()."""

import errno
import io
import os
import time

import pytest
import torch

import roundel.torch as hvd
from support.ranks import THREE, TWO_HOSTS, on
from support.training import raises, shared_folder


@on(THREE)
def test_one_rank_prints():
    file = io.StringIO()
    hvd.print("a", 1, sep="=", file=file)
    assert hvd.allgather_object(file.getvalue()) == ["a=1\n", "", ""]


@on(THREE)
def test_a_saved_file_is_rank_0s_and_whole_or_as_it_was():
    with shared_folder() as folder:
        path = folder / "model.pt"
        hvd.save({"rank": hvd.rank()}, path)
        assert torch.load(path) == {"rank": 0}
        path.chmod(0o600)
        with pytest.raises(TypeError, match="pickle"):
            hvd.save([torch.ones(9), (one for one in ())], path)
        assert (torch.load(path), os.listdir(folder)) == ({"rank": 0}, ["model.pt"])
        hvd.barrier()
        hvd.save(1, str(path))
        assert (torch.load(path), path.stat().st_mode & 0o777) == (1, 0o600)
        with pytest.raises(OSError, match=r"rank 0 cannot write .*missing/model\.pt") as caught:
            hvd.save(1, folder / "missing/model.pt")
        assert caught.value.errno == errno.ENOENT
        if hvd.rank() == 0:
            os.mkfifo(folder / "pipe")
        with pytest.raises(ValueError, match="Pass the path of a file"):
            hvd.save(1, folder / "pipe")


@on(TWO_HOSTS)
def test_the_first_rank_runs_a_block_before_the_others():
    for local, firsts in (False, {0}), (True, {0, 2}):
        with shared_folder() as folder, hvd.main_process_first(local=local):
            if hvd.rank() in firsts:
                time.sleep(0.1)
                (folder / str(hvd.rank())).touch()
            else:
                assert set(map(int, os.listdir(folder))) == firsts
    failure = raises("rank 0 failed .*KeyError: 'x'") if hvd.rank() else pytest.raises(KeyError)
    with failure, hvd.main_process_first():
        raise KeyError("x")

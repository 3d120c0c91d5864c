"""A checkpoint or a commit has all that a job needs. The oracle is a loop that nothing stops."""

import contextlib
import ctypes
import functools
import gc
import itertools
import os
import re
import shutil
import warnings
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import roundel.torch as hvd
from horovod.torch import elastic as horovods
from roundel._recovery import commits
from support import launch
from support.ranks import ONE, THREE, TWO, on
from support.training import shared_folder, torch_distributed


def through_checkpoint(folder, entries, work):
    checkpoint = hvd.Checkpoint(folder, **entries)
    checkpoint.restore()
    return work(checkpoint, checkpoint.save)


def through_commit(folder, entries, work, kind=hvd.elastic.TorchState):
    commits._states = itertools.count(1)  # as after a restart
    with mock.patch.dict(os.environ, ROUNDEL_STATE_DIR=str(folder)):
        state = kind(**entries)
        return hvd.elastic.run(lambda state: work(state, state.commit))(state)


def through_nothing(entries, work):
    return work(mock.Mock(**entries), None)


WAYS = through_checkpoint, through_commit


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


def loss_of(model, batch, rank=None):
    seed = batch * 10 + (hvd.rank() if rank is None else rank)
    inputs = torch.randn(4, 3, generator=torch.Generator().manual_seed(seed))
    return model(inputs).square().mean()


def bits_of(state):
    tensors = state.model.state_dict().values()
    whole = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in tensors]
    return [one.tolist() for one in whole], state.total


def loop_until(stop, no_sync=lambda _: contextlib.nullcontext(), set_to_none=True):
    """Nine batches and a step for each three. It saves and returns after batch `stop`."""

    def work(state, save):
        while state.batch < 9:
            state.batch += 1
            is_last = state.batch % 3 == 0
            with contextlib.nullcontext() if is_last else no_sync(state):
                loss = loss_of(state.model, state.batch)
                loss.backward()
            state.total += loss.item()
            if is_last:
                nn.utils.clip_grad_norm_(state.model.parameters(), 0.5)
                state.optimizer.step()
            if state.batch == stop:  # where a used gradient has not been cleared yet
                return save()
            if is_last:
                state.optimizer.zero_grad(set_to_none)
        return bits_of(state)

    return work


def entries_of(make):
    model, optimizer = make()
    return {"model": model, "optimizer": optimizer, "batch": 0, "total": 0.0}


def assert_resumes(make, stops=(3, 5), **options):
    entries = functools.partial(entries_of, make)
    expected = through_nothing(entries(), loop_until(None, **options))
    for way, stop in itertools.product(WAYS, stops):
        with shared_folder() as folder:
            way(folder, entries(), loop_until(stop, **options))
            assert way(folder, entries(), loop_until(None, **options)) == expected, (way, stop)


def wrapped(**options):
    def make():
        model = make_model()
        return model, hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.1), **options)

    return make


@on(ONE, THREE)
def test_a_save_part_way_through_an_accumulation_keeps_the_gradients():
    assert_resumes(wrapped(backward_passes_per_step=3), stops=(1, 3, 5))
    assert_resumes(wrapped(backward_passes_per_step=3, shard=True), stops=(2, 4))
    assert_resumes(wrapped(), stops=[5], no_sync=lambda state: state.optimizer.no_sync())
    for op in hvd.Average, hvd.Sum:  # every pass reduces, so what is saved is a total
        assert_resumes(wrapped(op=op), stops=[5])


@on(TWO)
def test_adasums_ranks_keep_their_own_optimizer_states():
    assert_resumes(wrapped(op=hvd.Adasum))


@on(TWO)
def test_a_zeroed_gradient_comes_back_and_a_used_one_does_not():
    for way, set_to_none in itertools.product(WAYS, (False, None)):
        with shared_folder() as folder:
            model, optimizer = wrapped()()

            def step_and_save(_state, save):
                loss_of(model, 0).backward()  # noqa: B023
                optimizer.step()  # noqa: B023
                if set_to_none is not None:  # noqa: B023
                    optimizer.zero_grad(set_to_none=False)  # noqa: B023
                save()

            way(folder, {"model": model, "optimizer": optimizer}, step_and_save)
            model, optimizer = wrapped()()
            loss_of(model, 1).backward()
            way(folder, {"model": model, "optimizer": optimizer}, lambda *_: None)
        gradient = model[2].bias.grad
        assert gradient is None if set_to_none is None else gradient.tolist() == [0, 0]


@on(THREE)
def test_each_process_set_keeps_its_own_model():
    sets = [hvd.add_process_set(ranks) for ranks in ([0], [1, 2])]
    for shard in False, True:
        make = wrapped(process_set=sets[hvd.rank() > 0], shard=shard, backward_passes_per_step=3)
        assert_resumes(make, stops=[4])
    for one in sets:
        hvd.remove_process_set(one)


@contextlib.contextmanager
def fully_sharded(shape):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def make():
        model = make_model()
        for module in model[0], model:
            fully_shard(module, mesh=mesh)
        return model, torch.optim.Adam(model.parameters(), 0.1)

    with torch_distributed():
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        yield make


@on(THREE)
def test_a_model_from_fully_shard_and_its_optimizer_are_saved_whole():
    with fully_sharded((3,)) as make, shared_folder() as folder:
        assert_resumes(make)
        model, optimizer = make()
        loss_of(model, 0).backward()
        optimizer.step()
        path = hvd.Checkpoint(folder, model=model, optimizer=optimizer).save()
        hvd.save({"model": model.state_dict()}, folder / "weights.pt")
        expected = make_model()
        plain = hvd.DistributedOptimizer(torch.optim.Adam(expected.parameters(), 0.1))
        loss_of(expected, 0).backward()
        plain.step()
        saved = torch.load(path, weights_only=True)
        torch.testing.assert_close(saved["optimizer"]["state"], plain.state_dict()["state"])
        for one in saved, torch.load(folder / "weights.pt", weights_only=True):
            torch.testing.assert_close(one["model"], expected.state_dict())


@on(THREE)
def test_a_copy_from_fully_shard_is_local_though_one_rank_has_a_sharded_optimizer_too():
    kept = wrapped(shard=True)() if hvd.rank() == 1 else None  # as one that is yet to be collected
    with fully_sharded((3,)) as make:
        state = hvd.elastic.TorchState(**entries_of(make))
        hvd.barrier()
        state.model[0].bias.detach().zero_()
        state.restore()
        assert torch.equal(state.model[0].bias.full_tensor(), make_model()[0].bias)
    del kept


@on(THREE)
def test_gradients_that_fully_shard_holds_back_are_saved():
    @contextlib.contextmanager
    def no_sync(state):
        state.model.set_requires_gradient_sync(False)
        yield
        state.model.set_requires_gradient_sync(True)

    with fully_sharded((3,)) as make:
        expected = through_nothing(entries_of(make), loop_until(None, no_sync))[0]
        for way in WAYS:
            with shared_folder() as folder:
                entries = entries_of(make)
                way(folder, entries, loop_until(5, no_sync))
                # Into the same model, which must let go of what it holds.
                weights = way(folder, entries, loop_until(None, no_sync))[0]
            torch.testing.assert_close(*([*map(torch.tensor, one)] for one in (weights, expected)))


@on(THREE)
def test_a_value_with_tensors_from_fully_shard_stays_whole():
    def work(state, save):
        seen.append(state.average["0.bias"].full_tensor().tolist())
        state.average = {key: one * 2 for key, one in state.average.items()}
        save()

    with fully_sharded((3,)) as make, shared_folder() as folder:
        seen, bias = [], make_model()[0].bias
        for way in *WAYS, *WAYS:
            way(folder, {"average": dict(make()[0].state_dict())}, work)
    assert seen == [bias.tolist()] * 2 + [(bias * 2).tolist()] * 2


class Wrapper:
    """Has an optimizer and is none, as the warm-up of many a transformer."""

    def __init__(self, inner):
        self.inner = inner
        for name in "step", "zero_grad", "state_dict", "load_state_dict":
            setattr(self, name, getattr(inner, name))


@on(TWO)
def test_an_optimizer_within_another_object_keeps_its_gradients():
    def make():
        model, optimizer = wrapped(backward_passes_per_step=3)()
        return model, Wrapper(optimizer)

    assert_resumes(make, stops=[5])


@on(TWO)
def test_zero_grad_above_the_loop_spares_restored_gradients():
    def run(way, stop, set_to_none=True):
        def work(state, save):
            assert list(state.validation) == [0, 1]
            state.optimizer.zero_grad(set_to_none)
            for batch in state.loader:
                loss_of(state.model, batch).backward()
                if batch % 3 == 2:
                    state.optimizer.step()
                    state.optimizer.zero_grad()
                if batch == stop:
                    return save()
            return bits_of(state)

        loaders = {"loader": DataLoader(range(6), None), "validation": DataLoader(range(2), None)}
        return way(entries_of(wrapped(backward_passes_per_step=3)) | loaders, work)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "all 2 ranks read the whole data set")
        expected = run(through_nothing, None)
        for way in WAYS:
            with shared_folder() as folder:
                run(functools.partial(way, folder), 4)
                with pytest.raises(RuntimeError, match="has erased the restored gradients"):
                    run(functools.partial(way, folder), None, set_to_none=False)
                assert run(functools.partial(way, folder), None) == expected


@on(TWO)
def test_a_loop_that_has_lost_its_count_of_passes_loses_none_and_is_told():
    entries = functools.partial(entries_of, wrapped(backward_passes_per_step=3))
    with shared_folder() as folder:
        through_checkpoint(folder, entries(), loop_until(1))
        hvd.Checkpoint(folder, **(resumed := entries())).restore()
        with pytest.warns(RuntimeWarning, match="count the batches and save that count"):
            weights = through_nothing(resumed, loop_until(None))[0]
    expected = entries()
    loss_of(expected["model"], 1).backward()
    expected["optimizer"].synchronize()
    expected = through_nothing(expected, loop_until(None))[0]
    torch.testing.assert_close(*([*map(torch.tensor, one)] for one in (weights, expected)))


@on(TWO)
def test_a_rank_gets_its_own_values_unless_the_program_asks_for_rank_0s():
    def work(state, save):
        if state.last is not None:
            return state.best, state.last
        state.last = {"loss": 1 + hvd.rank()}
        state.best = {"loss": 0} if hvd.rank() else state.last  # one dict on rank 0 alone
        return save()

    firsts = {"loss": 1}, {"loss": 1}
    own = ({"loss": 0}, {"loss": 2}) if hvd.rank() else firsts
    cases = [(way, {}, own) for way in WAYS]
    cases += [(way, {"from_rank_0": ["best", "last"]}, firsts) for way in WAYS]
    cases += [(functools.partial(through_commit, kind=horovods.TorchState), {}, firsts)]
    for way, options, expected in cases:
        with shared_folder() as folder:
            results = [way(folder, {"best": None, "last": None, **options}, work) for _ in "12"]
        assert results[1] == expected


@on(TWO)
def test_tensors_with_one_crc_are_told_apart():
    # Adding CRC-32's polynomial to a message leaves its checksum as it was.
    pair = bytes(8), (0x1DB710641).to_bytes(8, "little")
    assert zlib.crc32(pair[0]) == zlib.crc32(pair[1])
    with shared_folder() as folder:
        hvd.Checkpoint(folder, own=torch.tensor([*pair[hvd.rank()]], dtype=torch.uint8)).save()
        restored = hvd.Checkpoint(folder, own=None)
        restored.restore()
    assert bytes(restored.own.tolist()) == pair[hvd.rank()]


@on(TWO)
def test_a_second_function_leaves_each_rank_what_the_first_gave_it():
    def first(state):
        loss_of(state.model, 0).backward()
        state.optimizer.step()
        state.total = state.rate = hvd.rank()
        state.commit()
        return bits_of(state)

    sets = [hvd.add_process_set([rank]) for rank in range(2)]
    entries = entries_of(wrapped(process_set=sets[hvd.rank()]))
    state = hvd.elastic.TorchState(**entries, rate=0)
    expected = hvd.elastic.run(first)(state)
    if hvd.rank() == 0:
        state.rate = 7
    state.save()
    assert (hvd.elastic.run(bits_of)(state), state.rate) == (expected, 7)
    for one in sets:
        hvd.remove_process_set(one)


@on(ONE)
def test_parameters_in_a_dict_stay_the_optimizers_and_odd_dicts_are_saved():
    with shared_folder() as folder:
        frozen = torch.fx.immutable_collections.immutable_dict(weight=torch.ones(2))
        hvd.Checkpoint(folder, params=frozen).save()
        params = {"weight": (weight := nn.Parameter(torch.zeros(2)))}
        hvd.Checkpoint(folder, params=params).restore()
        assert params["weight"] is weight
        assert weight.tolist() == [1, 1]
        cycle = {"frozen": frozen}
        cycle["self"] = cycle
        hvd.save(cycle, folder / "cycle.pt")
        assert torch.load(folder / "cycle.pt", weights_only=False)["self"]["frozen"].keys() == {
            "weight"
        }


@contextlib.contextmanager
def stored_files():
    """Format 2, from `loop_until(5)` on two ranks, with shard=True and three passes to a step."""
    with shared_folder() as folder:
        for path in Path(__file__).with_name("stored-2").iterdir() if hvd.rank() == 0 else ():
            shutil.copyfile(path, folder / path.name)
            (folder / path.name).chmod(0o600)
        hvd.barrier()
        yield folder


def weights_after_change_of_size():
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for batch in range(1, 10):
        size = 2 if batch <= 5 else hvd.size()
        (sum(loss_of(model, batch, rank) for rank in range(size)) / size).backward()
        if batch % 3 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return list(model.state_dict().values())


@on(ONE, TWO, THREE)
def test_stored_files_from_part_way_go_on_at_any_count():
    as_horovod = functools.partial(through_commit, kind=horovods.TorchState)
    expected = weights_after_change_of_size()
    for way, shard in (*itertools.product(WAYS, (False, True)), (as_horovod, False)):
        entries = entries_of(wrapped(backward_passes_per_step=3, shard=shard))
        with stored_files() as folder:
            if hvd.size() != 2 and way is not as_horovod:
                refusal = r"by 2 ranks that did not all have the same 'total'.*from_rank_0=\['total"
                with pytest.raises(ValueError, match=refusal):
                    way(folder, entries, loop_until(None))
                entries["from_rank_0"] = ["total"]
            totals = []

            def work(state, save, totals=totals):
                totals.append(state.total)
                return loop_until(None)(state, save)

            weights, _ = way(folder, entries, work)
        torch.testing.assert_close(list(map(torch.tensor, weights)), expected)
        are_own = hvd.size() == 2 and way is not as_horovod
        assert len(set(hvd.allgather_object(totals[0]))) == (2 if are_own else 1)


@on(THREE)
def test_gradients_that_are_no_sum_keep_to_their_rank_count():
    with stored_files() as folder:
        model, optimizer = wrapped(op=hvd.Max)()
        with pytest.raises(
            ValueError, match="not a sum over all ranks, so it can only be resumed with 2 ranks"
        ):
            hvd.Checkpoint(folder, model=model, optimizer=optimizer).restore()


@on(THREE)
def test_a_file_of_two_ranks_loads_into_fully_shard_on_three():
    for shape in (3,), (3, 1):
        with fully_sharded(shape) as make, stored_files() as folder:
            model, optimizer = make()
            checkpoint = hvd.Checkpoint(folder, model=model, optimizer=optimizer)
            with pytest.raises(ValueError, match=r"part-way .* FSDP cannot load gradients"):
                checkpoint.restore()
            saved = torch.load(folder / "checkpoint-000001.pt", weights_only=True)
            for own in saved["per_rank"]:
                del own["gradients"]
            hvd.save(saved, folder / "checkpoint-000002.pt")
            checkpoint.restore()
            state = optimizer.state[model[0].weight]
            assert torch.equal(model[0].weight.full_tensor(), saved["model"]["0.weight"])
            assert state["exp_avg"].placements == model[0].weight.placements
            assert state["exp_avg"].full_tensor().equal(saved["optimizer"]["state"][0]["exp_avg"])


@on(TWO)
def test_tensors_of_every_kind_come_back_and_open_with_torch_load():
    def make(seed):
        torch.manual_seed(seed)
        base = torch.randn(3, 4)
        return {
            "transposed": base.t(),
            "gaps": base[:, ::2],
            "repeats": base[0].expand(2, 4),
            "channels last": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
            "conjugate": torch.randn(2, dtype=torch.complex64).conj(),
            "sparse": base.relu().to_sparse(),
            "others": [base.bfloat16(), base > 0, base.sum(), base[:0], (base.long(), "text")],
            "over a buffer": torch.randn(1_100_000),
        }

    def assert_same(one, other):
        assert (one["others"][4][1], other["others"][4][1]) == ("text", "text")
        strip = lambda state: state | {"others": [*state["others"][:4], state["others"][4][0]]}  # noqa: E731
        torch.testing.assert_close(strip(one), strip(other), rtol=0, atol=0)

    with shared_folder() as folder:
        path = hvd.Checkpoint(folder, all=make(hvd.rank())).save()
        for mmap in False, True:
            assert_same(torch.load(str(path), weights_only=True, mmap=mmap)["all"], make(0))
        restored = hvd.Checkpoint(folder, all={})
        restored.restore()
        assert_same(restored.all, make(hvd.rank()))
        hvd.barrier()
        if hvd.rank() == 0:  # as a program may, to mend a value
            torch.save(torch.load(path, weights_only=True) | {"epoch": 7}, path)
        restored = hvd.Checkpoint(folder, all={}, epoch=0)
        restored.restore()
        assert_same(restored.all, make(hvd.rank()))
        assert restored.epoch == 7


def mebibytes(field):
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) >> 10


def peak_of(action, base):
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    action()
    return mebibytes("VmHWM:") - base


def measure_sharded_memory(folder):
    """Prints the peak MiB above the weights in a step, and in each way to save and restore."""
    ctypes.CDLL(None).mallopt(-3, 65536)  # so that freed memory goes back at once
    hvd.init()

    def make():
        model = nn.ParameterList(torch.ones(1 << 18) for _ in range(48))  # 48 MiB
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()), shard=True)
        gc.collect()
        return {"model": model, "optimizer": optimizer}, mebibytes("VmRSS:")

    def step():
        sum((one * one).sum() for one in entries["model"]).backward()
        entries["optimizer"].step()

    def nothing(*_):
        pass

    entries, base = make()
    peaks = [peak_of(step, base)]
    for way in WAYS:
        peaks.append(peak_of(lambda: way(folder, entries, lambda _, save: save()), base))  # noqa: B023
    for way in WAYS:
        entries = None
        entries, base = make()
        peaks.append(peak_of(lambda: way(folder, entries, nothing), base))  # noqa: B023
        assert len(entries["optimizer"].state) == 48 // hvd.size()
    print("peaks", *peaks)


def run_on(ranks, call):
    program = f"import bindings.torch.recovery.test_whole_state as t\nt.{call}"
    return launch.succeed(launch.python_on(ranks, "-c", program))


def test_with_shards_saving_and_restoring_take_no_more_memory_than_a_step(tmp_path):
    output = run_on(2, f"measure_sharded_memory('{tmp_path}')")
    lines = re.findall(r"peaks ([\d ]+)", output)
    assert len(lines) == 2, output
    for line in lines:
        step, *others = map(int, line.split())
        # The weights are 48 MiB, and the whole state 96.
        assert step >= 96, output
        assert max(others) <= step + 24, output

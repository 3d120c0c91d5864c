"""A Horovod program that writes down all that it observes: FOLDER/RANK.json.

It runs unchanged under the real Horovod, which has Python 3.9, and under roundel-horovod. Its
floats are multiples of 1/8, whose sums are exact in any order.
"""

import collections
import contextlib
import copy
import importlib
import inspect
import itertools
import json
import os
import random
import sys
import time
import warnings
from pathlib import Path

import torch
from mpi4py import MPI
from torch import nn

import horovod
import horovod.torch as hvd
from horovod.common import exceptions, util
from horovod.runner.common.util.env import get_env_rank_and_size

REDUCED = torch.int32, torch.int64, torch.float16, torch.float32, torch.float64
MOVED = *REDUCED, torch.uint8, torch.int8, torch.int16
OPS = "Average", "Sum", "Min", "Max", "Product"
FACTORS = (1.0, 1.0), (0.25, 1.0), (1.0, 0.3), (2.0, 1.7)
CATCHABLE = (ValueError, TypeError, IndexError, KeyError, AssertionError, NotImplementedError)
CATCHABLE += (hvd.HorovodInternalError,)
MODULES = {
    "torch": "",
    "torch.mpi_ops": "is_homogeneous allreduce_async_ synchronize init rank Average",
    "torch.optimizer": "DistributedOptimizer",
    "torch.functions": "broadcast_parameters broadcast_optimizer_state allgather_object",
    "torch.compression": "Compression Compressor NoneCompressor FP16Compressor",
    "torch.sync_batch_norm": "SyncBatchNorm",
    "torch.elastic": "run TorchState ElasticSampler",
    "torch.elastic.state": "StateHandler ModelStateHandler OptimizerStateHandler TorchState "
    "SamplerStateHandler get_handler_registry set_handler_registry",
    "torch.elastic.sampler": "ElasticSampler",
    "common.elastic": "State ObjectState run_fn",
    "common.basics": "",
    "common.process_sets": "ProcessSet global_process_set add_process_set remove_process_set",
    "common.exceptions": "HorovodInternalError HostsUpdatedInterrupt HorovodVersionMismatchError",
    "runner": "run",
    "runner.launch": "run_commandline",
}

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
seen = collections.defaultdict(dict)  # by section, then by name


def plain(value):
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense()
        return [str(value.dtype), str(value.layout), list(value.shape), dense.flatten().tolist()]
    if isinstance(value, (list, tuple)):
        return {type(value).__name__: [plain(one) for one in value]}
    if isinstance(value, dict):
        return {str(key): plain(one) for key, one in value.items()}
    return value


def note(name, value, section="exact"):
    assert name not in seen[section], name
    seen[section][name] = plain(value)


def attempt(name, call, section="raises"):
    kinds = []
    try:
        call()
    except Exception as error:
        kinds = [kind.__name__ for kind in CATCHABLE if isinstance(error, kind)] or [repr(error)]
    seen[section][name] = kinds


def data(dtype, *shape, seed=0, rank=RANK):
    generator = random.Random(f"{seed} {rank} {shape}")
    numbers = [generator.randint(-12, 12) for _ in range(torch.Size(shape).numel())]
    tensor = torch.tensor(numbers, dtype=torch.float64).view(shape)
    if dtype.is_floating_point:
        return (tensor / 8).to(dtype)
    return (tensor.abs() if dtype == torch.uint8 else tensor).to(dtype)


def before_init():
    note("not yet", [hvd.is_initialized(), hvd.mpi_enabled(), str(hvd.global_process_set)])
    for name in "rank size local_rank local_size cross_rank cross_size join barrier".split():  # noqa: SIM905
        attempt(f"early {name}", getattr(hvd, name))
    attempt("early threads", hvd.mpi_threads_supported)
    attempt("early set", hvd.global_process_set.size)
    attempt("early allreduce", lambda: hvd.allreduce(torch.ones(1)))
    attempt("early add", lambda: hvd.add_process_set([0]))
    attempt("early object", lambda: hvd.broadcast_object(1))
    attempt("early wrap", lambda: hvd.DistributedOptimizer(sgd(make_model())))
    attempt("set of words", lambda: hvd.ProcessSet("ab"))
    attempt("comm of words", lambda: hvd.init(comm=object()))
    hvd.shutdown()


def interface():
    for path, names in MODULES.items():
        module = importlib.import_module(f"horovod.{path}")
        note(f"module {path}", [hasattr(module, name) for name in names.split()])
    subjects = {name: getattr(hvd, name) for name in dir(hvd) if not name.startswith("_")}
    subjects.update({"run": horovod.run, "check_extension": None})
    for name, subject in subjects.items():
        if inspect.isroutine(subject) or subject in (hvd.ProcessSet, hvd.SyncBatchNorm):
            arguments = inspect.signature(subject).parameters.values()
            seen["signatures"][name] = [
                [one.name, one.default if isinstance(one.default, (int, float, type(None))) else ""]
                for one in arguments
                if one.kind == one.POSITIONAL_OR_KEYWORD
            ]
    note("version", horovod.__version__)
    note("ops", [getattr(hvd, name) for name in (*OPS, "Adasum")])
    note(
        "error",
        [
            exceptions.HorovodInternalError.__name__,
            exceptions.HorovodInternalError.__base__.__name__,
        ],
    )
    note("interrupt", exceptions.HostsUpdatedInterrupt(True).skip_sync)
    mismatch = exceptions.HorovodVersionMismatchError("torch", "1", "2")
    note("mismatch", [mismatch.name, mismatch.version, mismatch.installed_version])
    note("launcher", get_env_rank_and_size())
    note("split", [util.split_list(list(range(n)), 3) for n in (1, 7, 9)])
    note("power", [util.num_rank_is_power_2(n) for n in range(6)])
    versions = "2.1.0", "2.1.0+cpu", "2.1.0rc1", "2.0.9", "2.10.1", "3.0"
    note("versions", [util.is_version_greater_equal_than(one, "2.1.0") for one in versions])
    note("extensions", [util.extension_available(name) for name in ("torch", "mxnet")])
    with util.env(PARITY_SET="1", PARITY_UNSET=None):
        note("env", sorted(name for name in os.environ if name.startswith("PARITY")))


def start():
    """Returns this rank's part of a split communicator, and the set of the last two ranks."""
    parts, ends = hvd.ProcessSet(WORLD.Split(RANK % 2, RANK)), hvd.ProcessSet([SIZE - 1, SIZE - 2])
    sets = [ends, parts] if SIZE > 2 else [parts]
    note("unregistered", [parts.ranks, parts.included(), ends.size(), ends.rank(), str(ends)])
    attempt("a set twice", lambda: hvd.init(WORLD, [*sets, hvd.ProcessSet(range(SIZE))]))
    note("still up", hvd.is_initialized())
    hvd.init(WORLD, sets)
    for index, one in enumerate(sets):
        place = one.rank() if one.included() else None
        note(f"set {index}", [one.process_set_id, one.ranks, one.size(), one.included(), place])
    names = "rank size local_rank local_size cross_rank cross_size mpi_threads_supported"
    names += " mpi_enabled mpi_built gloo_enabled ddl_built ccl_built rocm_built"
    note("basics", [getattr(hvd, name)() for name in names.split()])
    note("world", [hvd.global_process_set.mpi_comm is WORLD, hvd.mpi_ops.is_homogeneous()])
    return parts, ends


def dynamic_sets():
    added = [hvd.add_process_set(ranks) for ranks in ([0, 1], [0])] if SIZE > 2 else []
    note("added", [[one.process_set_id, one.ranks] for one in added])
    note("removed", [hvd.remove_process_set(one) for one in [*added[::-1], *added[:1]]])
    note("global stays", hvd.remove_process_set(hvd.global_process_set))
    attempt("the world again", lambda: hvd.add_process_set(range(SIZE)))
    if added:
        note("reused id", hvd.add_process_set([0, 1]).process_set_id)
        attempt("removed set", lambda: hvd.allreduce(torch.ones(1), process_set=added[1]))


def reductions(process_set, tag):
    for dtype, name, (before, after) in itertools.product(REDUCED, OPS, FACTORS):
        op, key = getattr(hvd, name), f"{tag} {dtype} {name} {before} {after}"
        if name == "Product" and dtype == torch.float16 and process_set.size() > 2:
            continue  # its partial products round, and Roundel's do not
        tensor = data(dtype, 5, 3)
        result = hvd.allreduce(
            tensor, None, "x", hvd.Compression.none, op, before, after, process_set
        )
        note(f"allreduce {key}", [result, tensor])
        if name in ("Average", "Sum"):
            share = hvd.reducescatter(
                tensor, "x", hvd.Compression.none, op, process_set, before, after
            )
            note(f"reducescatter {key}", share)


def every_form(process_set, tag):
    size, options = process_set.size(), {"process_set": process_set}
    root = process_set.ranks[-1]

    def both(name, *arguments, **more):
        for form in name, name.rstrip("_") + "_async" + "_" * name.endswith("_"):
            given = copy.deepcopy(arguments[0])
            result = getattr(hvd, form)(given, *arguments[1:], **more, **options)
            result = hvd.synchronize(result) if "async" in form else result
            note(f"{form} {tag} {dtype} {len(seen['exact'])}", [result, given, result is given])

    for dtype in MOVED:
        for shape in (), (0, 2), (2, 1, 3):
            for name in "broadcast", "broadcast_":
                both(name, data(dtype, *shape), root)
            for name in ("allreduce", "allreduce_") if dtype in REDUCED else ():
                both(name, data(dtype, *shape))
        both("allgather", data(dtype, RANK, 2))
        both("grouped_allgather", [data(dtype, RANK + 1), data(torch.float32, 2, 2)])
        both("alltoall", data(dtype, 2 * size, 2))
        splits = [(RANK + other) % 3 for other in range(size)]
        both("alltoall", data(dtype, 9, 2), splits)
        both("alltoall", data(dtype, 9), torch.tensor(splits, dtype=torch.int32))
        if dtype in REDUCED:
            group = [data(dtype, 7, 2), data(torch.float64, 1)]
            both("reducescatter", group[0])
            for name in "grouped_allreduce", "grouped_allreduce_", "grouped_reducescatter":
                both(name, group, op=hvd.Sum, postscale_factor=0.5)


def gradients(process_set, tag):
    size, options = process_set.size(), {"process_set": process_set}
    splits = [(RANK + other) % 2 + 1 for other in range(size)]
    factors = {"prescale_factor": 0.5, "postscale_factor": 4.0, **options}
    calls = {
        "allgather": (RANK + 1, lambda x: [hvd.allgather(x, **options)]),
        "grouped_allgather": (RANK + 1, lambda x: hvd.grouped_allgather([x, x * 2], **options)),
        "broadcast": (3, lambda x: [hvd.broadcast(x, process_set.ranks[-1], **options)]),
        "alltoall": (2 * size, lambda x: [hvd.alltoall(x, **options)]),
        "alltoall splits": (sum(splits), lambda x: hvd.alltoall(x, splits, **options)[:1]),
        "compressed": (
            3,
            lambda x: [hvd.allreduce(x, compression=hvd.Compression.fp16, **options)],
        ),
    }
    for name in OPS:
        op = {"op": getattr(hvd, name), **factors}
        calls[f"allreduce {name}"] = 3, lambda x, op=op: [hvd.allreduce(x, **op)]
        calls[f"grouped {name}"] = 3, lambda x, op=op: hvd.grouped_allreduce([x, x[:1] * 2], **op)
        if name in ("Average", "Sum"):
            calls[f"scatter {name}"] = 5, lambda x, op=op: [hvd.reducescatter(x, **op)]
            calls[f"scatters {name}"] = 5, lambda x, op=op: hvd.grouped_reducescatter([x, -x], **op)
    for name, (rows, call) in calls.items():
        tensor = data(torch.float64, rows, 2).requires_grad_()
        outputs = list(call(tensor))
        seeds = [
            data(torch.float64, *one.shape, seed=index + 1) for index, one in enumerate(outputs)
        ]
        torch.autograd.backward(outputs, seeds)
        note(f"gradient {tag} {name}", [outputs, tensor.grad], "close")


def the_rest():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [hvd.allreduce(data(torch.float32, 3), average) for average in (True, False)]
    note("average", [results, [one.category.__name__ for one in caught]])
    noisy = data(torch.float32, 9, rank=0) / 3 * (RANK == 0)
    note("fp16", hvd.allreduce(noisy, compression=hvd.Compression.fp16, op=hvd.Sum))
    note("fp16 leaves integers", hvd.Compression.fp16.compress(torch.ones(1).int())[0])
    for name in "Average", "Sum", "Max":
        sparse = data(torch.float32, 4, 3).relu().to_sparse(1)
        result = hvd.sparse_allreduce_async(sparse, "sparse", getattr(hvd, name))()
        note(f"sparse {name}", [result, result._nnz(), result.is_coalesced()], "close")
    own = {"rank": RANK, "tuple": (1.5, None)}
    theirs = hvd.broadcast_object(own, SIZE - 1)
    everyones = hvd.allgather_object(own)
    note("objects", [theirs, theirs is own, everyones, everyones[RANK] is own])

    names = [f"tensor {index}" for index in range(4)]
    order = names[RANK:] + names[:RANK]
    handles = {
        name: hvd.allreduce_async(data(torch.int32, 2, seed=name), name=name) for name in order
    }
    while not hvd.poll(handles[names[0]]):
        time.sleep(0.001)
    note("any order", [hvd.synchronize(handles[name]) for name in names])
    note("used handle", [hvd.synchronize(handles[names[0]]), hvd.barrier()])
    attempt("poll", lambda: hvd.poll(handles[names[0]]))

    for dtype in (torch.float32, torch.float64) if SIZE != 3 else ():
        group = [data(dtype, 9, 5), data(dtype, 3) * RANK, data(dtype, 4, rank=0)]
        results = hvd.grouped_allreduce(group, op=hvd.Adasum, prescale_factor=2, postscale_factor=3)
        note(f"adasum {dtype}", results, "close")


def joining():
    WORLD.Barrier()
    for _ in range(RANK):
        for name in "Average", "Sum", "Min":
            # Horovod takes the minimum with a joined rank's zeros, which these values are below.
            result = hvd.allreduce(data(torch.float32, 6) - 2, name=name, op=getattr(hvd, name))
            note(f"join {len(seen['exact'])}", result)
    note("last to join", hvd.join())


def misuse():
    ones, none = torch.ones(SIZE, 2), hvd.Compression.none
    parameters = list(make_model().named_parameters())

    def wrap(**options):
        return hvd.DistributedOptimizer(torch.optim.SGD([p for _, p in parameters], 1), **options)

    for name, call in {
        "op and average": lambda: hvd.allreduce(ones, True, op=hvd.Sum),
        "root": lambda: hvd.broadcast(ones, SIZE),
        "no id": lambda: hvd.allreduce(ones, process_set=hvd.ProcessSet([0])),
        "short splits": lambda: hvd.alltoall(ones, [1]),
        "large splits": lambda: hvd.alltoall(ones, [2] * SIZE),
        "2-d splits": lambda: hvd.alltoall(ones, torch.zeros(SIZE, 2, dtype=torch.int32)),
        "float splits": lambda: hvd.alltoall(ones, torch.ones(SIZE)),
        "uneven rows": lambda: hvd.alltoall(torch.ones(SIZE + 1)),
        "0-d scatter": lambda: hvd.reducescatter(torch.tensor(1.0)),
        "0-d gather": lambda: hvd.allgather(torch.tensor(1.0)),
        "0-d async": lambda: hvd.synchronize(hvd.allgather_async(torch.tensor(1.0), "0-d")),
        "scattered adasum": lambda: hvd.reducescatter(ones, "adasum", none, hvd.Adasum),
        "shapes": lambda: hvd.allreduce(torch.ones(RANK + 1), name="shapes"),
        "dtypes": lambda: hvd.allreduce(ones.double() if RANK else ones, name="dtypes"),
        "ops": lambda: hvd.allreduce(ones, name="ops", op=hvd.Max if RANK else hvd.Sum),
        "factors": lambda: hvd.allreduce(ones, name="factors", prescale_factor=RANK + 1.0),
        "roots": lambda: hvd.broadcast(ones, RANK, "roots"),
        "columns": lambda: hvd.allgather(torch.ones(1, RANK + 1), "columns"),
        "rows": lambda: hvd.reducescatter(torch.ones(RANK + 4), "rows"),
        "a module": lambda: hvd.broadcast_parameters(make_model(), 0),
        "no pairs": lambda: wrap(named_parameters=[p for _, p in parameters]),
        "names twice": lambda: wrap(named_parameters=parameters + parameters),
        "names lacking": lambda: wrap(named_parameters=parameters[1:]),
        "no passes": lambda: wrap(backward_passes_per_step=0),
        "predivided sum": lambda: wrap(op=hvd.Sum, gradient_predivide_factor=2.0),
        "no groups": lambda: wrap(groups=-1),
        "groups of words": lambda: wrap(groups=[["a"]]),
        "grouped twice": lambda: wrap(groups=[[parameters[0][1]]] * 2),
        "wrapped twice": lambda: hvd.DistributedOptimizer(wrap()),
        "1-d batch": lambda: hvd.SyncBatchNorm(2)(torch.ones(2)),
    }.items():
        attempt(name, call)
    first, second = ("a", "b") if RANK else ("b", "a")
    handles = [hvd.allreduce_async(ones, name=first)]
    attempt("name in flight", lambda: hvd.allreduce_async(ones, name=first))
    WORLD.Barrier()
    handles.append(hvd.allreduce_async(ones, name=second))
    note("after all that", [hvd.synchronize(handle) for handle in handles])


def what_roundel_lifts():
    ones = torch.ones(SIZE, 2)
    calls = {
        "strides": lambda: hvd.allreduce(ones.t(), name="strides"),
        "int64 splits": lambda: hvd.alltoall(ones, torch.ones(SIZE).long(), "splits"),
        "scattered max": lambda: hvd.reducescatter(ones, "max", op=hvd.Max),
        "generator": lambda: hvd.broadcast_parameters(make_model().named_parameters(), 0),
        "lbfgs": lambda: hvd.broadcast_optimizer_state(
            torch.optim.LBFGS(make_model().parameters()), 0
        ),
        "set_to_none": lambda: hvd.DistributedOptimizer(sgd(make_model())).zero_grad(True),
        "cpu batch norm": lambda: hvd.SyncBatchNorm(2)(ones),
    }
    for dtype in torch.bool, torch.bfloat16, torch.complex64, torch.uint8:
        calls[str(dtype)] = lambda d=dtype: hvd.allreduce(ones.to(d), name=str(d), op=hvd.Sum)
    for name, call in calls.items():
        attempt(name, call, "lifted")


def make_model(seed=0):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    for param in model.parameters():
        param.data = data(torch.float64, *param.shape, rank=seed)
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def training():
    variants = {
        "plain": {},
        "sum": {"op": hvd.Sum},
        "max": {"op": hvd.Max},
        "predivide": {"gradient_predivide_factor": 4.0},
        "groups": {"groups": 2},
        "accumulate": {"backward_passes_per_step": 2},
        "clip": {},
        "sparse": {},
        "as dense": {"sparse_as_dense": True},
    }
    if SIZE == 2:
        variants["fp16"] = {"compression": hvd.Compression.fp16}
    if SIZE != 3:
        variants["adasum"] = {"op": hvd.Adasum}
    for name, options in variants.items():
        model = make_model(RANK)
        if name in ("sparse", "as dense"):
            table = nn.Embedding.from_pretrained(data(torch.float64, 25, 3), False, sparse=True)
            model.insert(0, table)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05) if len(model) == 4 else sgd(model)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
        hvd.broadcast_parameters(model.state_dict(), root_rank=SIZE - 1)
        for step in range(3):
            optimizer.zero_grad()
            for index in range(optimizer.backward_passes_per_step):
                inputs = data(torch.float64, 5, 3, seed=(step, index))
                model(
                    (inputs[:, 0] * 8 + 12).long() if len(model) == 4 else inputs
                ).square().mean().backward()
            if name == "clip":
                optimizer.synchronize()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with optimizer.skip_synchronize() if name == "clip" else contextlib.nullcontext():
                optimizer.step()
        note(f"train {name}", dict(model.state_dict()), "close")

    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 * (RANK + 1), betas=(0.5, 0.75))
    model(data(torch.float64, 5, 3)).sum().backward()
    optimizer.step()
    hvd.broadcast_optimizer_state(optimizer, SIZE - 1)
    group = optimizer.param_groups[0]
    note("state", [optimizer.state_dict()["state"], group["lr"], group["betas"]], "close")


def elastic_states():
    for shuffle in True, False:
        sampler, shares = hvd.elastic.ElasticSampler(range(23), shuffle, seed=5), []
        for epoch in 0, 3:
            sampler.set_epoch(epoch)
            shares.append(list(sampler))
            sampler.record_batch(0, 2)
            sampler.load_state_dict(sampler.state_dict())
            shares += list(sampler), len(sampler), sampler.total_size, sampler.remaining_indices
        note(f"sampler {shuffle}", [shares, sampler.state_dict()])

    model = nn.Linear(2, 1)
    nn.init.constant_(model.weight, RANK + 1)
    state = hvd.elastic.TorchState(model, sgd(model), sampler=sampler, epoch=RANK, batch=0)

    def look(name):
        note(f"state {name}", [state.model.weight, state.epoch, state.batch, sampler.processed_num])

    def advance():
        state.model.weight.data += 1
        state.batch += 1
        sampler.record_batch(0, 1)

    for name in "sync", "commit", "restore", "save", "sync":
        advance()
        getattr(state, name)()
        look(f"{name} {len(seen['exact'])}")
    other = nn.Linear(2, 1)
    nn.init.constant_(other.weight, 7)
    state.model = other
    advance()
    state.restore()
    look("swapped")
    note("state run", hvd.elastic.run(lambda state, extra: state.epoch + extra)(state, extra=5))


def main():
    before_init()
    with util.env(HOROVOD_DYNAMIC_PROCESS_SETS="1"):
        parts, ends = start()
        interface()
        dynamic_sets()
    reductions(hvd.global_process_set, "all")
    training()
    elastic_states()
    misuse()
    what_roundel_lifts()
    the_rest()
    # Horovod numbers all unnamed operations in one count, so every rank must make as many.
    for process_set in hvd.global_process_set, parts:
        every_form(process_set, process_set.ranks)
        gradients(process_set, process_set.ranks)
    joining()
    if RANK < SIZE - 2:
        attempt("outsider", lambda: hvd.allreduce(torch.ones(1), process_set=ends))
        attempt("outsider's place", ends.rank)
    WORLD.Barrier()
    hvd.shutdown()
    attempt("late", lambda: hvd.allreduce(torch.ones(1)))
    Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()

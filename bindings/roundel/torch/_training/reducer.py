"""What the native reducer needs of PyTorch. Its protocol is in runtime/reducer/reducer.hpp."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from roundel import _callers, _core, _session
from roundel._compression import NoneCompressor
from roundel._objects import broadcast_object
from roundel._options import indices_in_groups
from roundel._process_sets import id_of, members_of
from roundel.torch._instances import scaler_in_use
from roundel.torch._structures import broadcast_gradients
from roundel.torch._training import agreement
from roundel.torch._training.buffers import buffers
from roundel.torch._training.norms import Norms, Scaling, norms_of
from roundel.torch._training.options import Options
from roundel.torch._training.packing import Packer
from roundel.torch._training.parameters import Parameters
from roundel.torch._training.sparse import reduce_sparse
from roundel.torch._training.watch import Watch, watch_of


class Progress(NamedTuple):
    """How far an optimizer has got towards its next step."""

    passes: int  # since the last sync
    is_pending: bool  # whether it has gradients that no step has used
    are_totals: bool  # whether those have been reduced


class Reducer(_core.Reducer):
    """Makes one optimizer's gradients final by the end of backward, or else in step().

    It is called by one thread at a time: the program's, or autograd's while the program waits.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, options: Options, passes: int) -> None:
        is_compressed = options.compression is not NoneCompressor
        super().__init__(id_of(options.process_set), options.arithmetic, is_compressed)
        self.passes_per_step = passes
        self.parameters = Parameters(optimizer, options)
        self.packer = Packer(options)
        self._norms: Norms = {}  # measured after the last backward pass that did not sync
        self._scaling: Scaling | None = None  # their change, if step() came part-way
        self._stream: torch.cuda.Stream | None = None
        self._extras: Iterator[_core.Work] = iter(())
        self._awaited: _core.Work | None = None
        self.follow(self.parameters.outline, self.parameters.names.reductions)
        self.parameters.on_change(self._take_parameters)
        _core.lead_from_this_thread()

    def copy_from(self, root: int) -> None:
        """Copy the root's gradients and its position in an accumulation. It is collective."""
        watches, name = list(map(watch_of, self.parameters.all)), f"{self.name()}.gradients"
        own = self.passes, self.has_totals(), [watch.is_sparse for watch in watches]
        process_set = self.parameters.options.process_set
        self.passes, has_totals, sparse = broadcast_object(own, root, name, process_set)
        # If the ranks' parameters differ, the broadcast of their weights has said how.
        for watch, is_sparse in zip(watches, sparse, strict=False):
            watch.is_sparse = is_sparse
        self._copy_gradients(self.parameters.all, root)
        if not has_totals:
            self.end_step()

    def _copy_gradients(self, params: list[torch.Tensor], root: int) -> None:
        process_set = self.parameters.options.process_set
        broadcast_gradients(params, root, f"{self.name()}.gradients", process_set)
        self.accept_totals()

    def _take_parameters(self) -> None:
        params, groups = self.parameters.all, self.parameters.options.groups
        entries = [
            (watch_of(one), label, one.numel() * one.element_size(), one.requires_grad, gpu)
            for label, one in self.parameters.named()
            for gpu in [one.get_device() if one.is_cuda else -1]
        ]
        self.needs_packing = self.packer.is_always_needed(params)
        self.set_parameters(entries, indices_in_groups(groups, params, id), _core.bucket_size())

    # The native reducer calls the rest: see runtime/reducer/ports.hpp.

    warn, has_loss_scaler = staticmethod(_callers.warn), staticmethod(scaler_in_use)

    def name(self) -> str:
        return self.parameters.name()

    def refresh_parameters(self) -> None:
        self.parameters.refresh()

    def hash_of_rates(self) -> int:
        return hash(agreement.rates_of(self.parameters.optimizer()))

    def hash_of_batch(self) -> int | None:
        batch = _session.current.batch
        if batch is None or not batch.loader.is_training:
            return None
        return hash((batch.loader.number, batch.epoch, batch.number))

    def act_on(self, checks: _core.StepChecks) -> None:
        scaling, self._scaling = self._scaling, None
        agreement.check(checks, self.parameters, self.planned(), scaling)
        if checks.leader is not None:
            process_set = self.parameters.options.process_set
            self._copy_gradients(self.planned(), members_of(process_set)[checks.leader])

    def measure(self) -> None:
        is_captured = _session.current.captured_steps is not None
        self._norms = {} if is_captured else norms_of(self.parameters.all)

    def growth(self, ignored: torch.Tensor | None) -> float:
        if _session.current.captured_steps is not None:  # where nothing can be read back
            if self.has_changed_gradients():
                raise RuntimeError(
                    "a CUDA graph cannot capture a change to gradients that are not yet reduced; "
                    "call optimizer.synchronize() before it, or put the factor into the loss"
                )
            return 1.0
        scaling = Scaling.since({key: n for key, n in self._norms.items() if key is not ignored})
        self._scaling = scaling if ignored is None and scaling.norm != 0 else None
        return scaling.factor

    def enter_stream(self, gpu: int, follows_another: bool) -> None:
        previous, self._stream = self._stream, torch.cuda.current_stream(gpu)
        if follows_another and previous is not None:
            self._stream.wait_stream(previous)

    def send_extras(self, sparse: list[Watch], joined: list[int]) -> bool:
        options, name = self.parameters.options, self.name()
        has_buffers = options.process_set.process_set_id == 0 and _session.current.has_buffers
        self._extras = itertools.chain(
            reduce_sparse(sparse, name, options) if sparse else (),
            buffers().exchange(name, joined) if has_buffers else (),
        )
        self._awaited = next(self._extras, None)
        return self._awaited is not None

    def wait_for_extras(self, when: _core.Defer) -> bool:
        while self._awaited is not None:
            if not self._awaited.wait_or_defer(when):
                return False
            self._awaited = next(self._extras, None)
        return True

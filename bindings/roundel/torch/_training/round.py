"""One reduction of all of an optimizer's gradients."""

import contextlib
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from roundel import _core, _session
from roundel._basics import Max, Sum
from roundel._maximum import start_max
from roundel._process_sets import id_of
from roundel.torch._training.buffers import buffers
from roundel.torch._training.plan import Plan
from roundel.torch._training.sparse import reduce_sparse

# The status is reduced with Max, which leaves out a member that has joined. These numbers come
# first, then for each parameter whether its gradient is absent, dense or sparse.
(
    _BACKWARD,  # this and the next hold a member's seniority, and so give the lowest that sets them
    _LEADS,
    _CUT_SHORT,
    _JOINING,
    _STEPPING,
    _UNREDUCED,
    _REPLACED,
    _CHANGED,
    _GROWN,
    _YIELDS,
    _RATES,  # a hash, and its complement, which gives the least
    _NOT_RATES,
    _BATCH,  # likewise, of the batch's place in the data. Both are 0 without a prepared loader
    _NOT_BATCH,
    _HEADER,
) = range(15)
_ABSENT, _DENSE, _SPARSE = range(3)
_ALL_BITS = 2**31 - 1
_STATUS_LABELS = [f"{_HEADER} numbers and one for each trainable parameter"]


class StepReport(NamedTuple):
    """What a member that comes from step() has to say. It is the status from _UNREDUCED on."""

    unreduced: bool  # it has gradients that no round has seen
    replaced: bool  # it has put others in place of reduced ones
    changed: bool  # it has changed reduced ones
    grown: bool  # it has changed unreduced ones
    # It holds a total, perhaps clipped by now. If others add to theirs, it sends zeros: see Carry.
    yields: bool


class Round:
    """Every member sends one status, from the end of its backward pass or from step().

    The buckets follow if any member ran backward or has gradients that are not reduced yet. A
    member starts a round only when its last has ended, so rounds pair up by number while their
    names, and with them their cache entries, stay the same.
    """

    is_cut_short = False
    # Set by finish().
    reduced = False  # whether gradients were exchanged
    all_stepping = False  # whether every member came from step()
    rank_to_follow: int | None = None  # whose gradients all must take before they step
    lost_share = 0.0  # see Carry
    any_yielded = any_joining = False
    any_changed = any_grown = rates_differ = batches_differ = False

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._set_id = id_of(plan.options.process_set)
        self._status: tuple[array[int], _core.Work] | None = None
        self._sent: dict[int, _core.Work] = {}
        # Dense tensors that went in place of gradients which are absent or sparse.
        self._stand_ins: dict[torch.Tensor, torch.Tensor] = {}
        self._compressed: list[tuple[torch.Tensor, tuple[torch.Tensor, Any]]] = []
        self._yields = False
        self._sequel: Iterator[_core.Work] | None = None
        self._awaited: _core.Work | None = None

    def has_sent(self, param: torch.Tensor) -> bool:
        return self.plan.bucket_of.get(param) in self._sent

    def send_bucket(self, index: int, wait_follows: bool) -> None:
        plan = self.plan
        params = plan.buckets[index].params
        if plan.carry.is_active or plan.has_complex:
            self._prepare(params)
        leaves_out = plan.sparse
        gradients = [
            self._stand_in_for(param)
            if (gradient := param.grad) is None
            or gradient.is_sparse
            or (leaves_out and param in leaves_out)
            else gradient
            for param in params
        ]
        try:
            self._send(index, gradients, wait_follows)
            return
        except ValueError:  # autograd can give two parameters views of one gradient
            for place, param in enumerate(params):
                if param not in self._stand_ins:
                    param.grad = gradients[place] = gradients[place].clone()
        self._send(index, gradients, wait_follows)

    def send_after_backward(self) -> None:
        for index in self._unsent():
            self.send_bucket(index, True)
        self._send_status([self.plan.seniority] + [0] * (_HEADER - 1))

    def send_before_join(self) -> None:
        """Adds what this member has accumulated to the others' next round."""
        for index in self._unsent():
            self.send_bucket(index, True)
        self._send_status([place == _JOINING for place in range(_HEADER)])

    def send_from_step(self, report: StepReport, rates: tuple[float, ...], leads: bool) -> None:
        bits = hash(rates) & _ALL_BITS
        seniority = leads * self.plan.seniority
        self._yields = report.yields
        header = [0, seniority, False, False, True, *report, bits, _ALL_BITS - bits, 0, 0]
        if (batch := _session.current.batch) is not None and batch.loader.is_training:
            bits = hash((batch.loader.number, batch.epoch, batch.number)) & _ALL_BITS
            header[_BATCH:] = bits, _ALL_BITS - bits
        self._send_status(header)

    def cut_short(self) -> None:
        """Give up a round whose backward pass raised. Does nothing once the status is sent."""
        if self._status is not None:
            return
        self.is_cut_short = True
        # What has been sent may still be written to, and the program is about to clear it.
        for index in self._sent:
            for param in self.plan.buckets[index].params:
                if param.grad is not None:
                    param.grad = param.grad.clone()
        self._send_status([place == _CUT_SHORT for place in range(_HEADER)])
        # At once, since the program may next call a collective that the others cannot yet reach.
        # A refusal here is the one that has just ended the pass, and finish() would repeat it.
        with contextlib.suppress(ValueError):
            self._send_fillers()

    def finish(self, give_way: _core.Defer) -> bool:
        """Wait for the round, or return False if the wait gave way. It can be called again."""
        assert self._status is not None
        status, pending = self._status
        if not pending.wait_or_defer(give_way):
            return False
        if status[_CUT_SHORT]:
            self._discard(status)
            return True
        ranks = self.plan.ranks
        if status[_BACKWARD] or status[_UNREDUCED] or status[_REPLACED] or status[_JOINING]:
            if not self._reduce(status, pending.absent_ranks(), give_way):
                return False
            if status[_BACKWARD] and status[_STEPPING]:
                self.rank_to_follow = ranks[-status[_BACKWARD]]
        elif status[_LEADS]:
            self.rank_to_follow = ranks[-status[_LEADS]]
        if not status[_BACKWARD]:
            self.all_stepping = True
            self.any_changed, self.any_grown = status[_CHANGED] != 0, status[_GROWN] != 0
            self.rates_differ = status[_RATES] + status[_NOT_RATES] != _ALL_BITS
            self.batches_differ = status[_BATCH] + status[_NOT_BATCH] > _ALL_BITS
        return True

    def _reduce(self, status: "array[int]", absent: list[int], give_way: _core.Defer) -> bool:
        plan = self.plan
        if status[_REPLACED] and plan.options.op == Sum:
            raise _core.CollectiveError(
                "a .grad was replaced between backward() and step(), and with op=Sum there is no "
                "telling whether the new one is a total already; change gradients in place, step "
                "in optimizer.skip_synchronize() if it is, or use op=Average"
            )
        some_yield = bool(status[_BACKWARD] and status[_YIELDS])
        if status[_STEPPING]:
            for index in self._unsent():
                if some_yield and self._yields:
                    _clear(plan.buckets[index].params)
                self.send_bucket(index, True)
        self._wait_for_buckets()
        kinds = status[_HEADER:]
        has_more = absent or some_yield or plan.sparse or _SPARSE in kinds or self._has_buffers()
        if self._sequel is None and has_more:
            self._sequel = self._exchange_the_rest(kinds, absent, some_yield)
            self._awaited = next(self._sequel, None)
        while self._sequel is not None and self._awaited is not None:
            if not self._awaited.wait_or_defer(give_way):
                return False
            self._awaited = next(self._sequel, None)
        self.any_yielded, self.any_joining = some_yield, status[_JOINING] != 0
        if self._stand_ins:
            for param, kind in zip(plan.params, kinds, strict=True):
                if kind == _DENSE and param.grad is None:
                    param.grad = self._stand_ins.get(param)
        self.reduced = True
        return True

    def _exchange_the_rest(
        self, kinds: "array[int]", absent: list[int], some_yield: bool
    ) -> Iterator[_core.Work]:
        """Unlike buckets, these are sent late, by members that may have given way meanwhile."""
        plan = self.plan
        sent_zeros = array("b", [rank in absent for rank in plan.ranks])
        if some_yield:
            sent_zeros[-plan.seniority] = self._yields
            name = f"{plan.name}.yields"
            yield start_max(sent_zeros, name, self._set_id)
        self.lost_share = plan.carry.lost_share(sent_zeros)
        sparse = [
            param
            for param, kind in zip(plan.params, kinds, strict=True)
            if kind == _SPARSE or (kind == _DENSE and param in plan.sparse)
        ]
        if sparse:
            yield from reduce_sparse(plan, sparse, self._stand_ins)
        if self._has_buffers():
            yield from buffers().exchange(plan.name, absent)

    def _has_buffers(self) -> bool:
        return self._set_id == 0 and not buffers().is_empty()

    def _discard(self, status: "array[int]") -> None:
        """See off the buckets of a failed pass, which cannot be called back."""
        self._send_fillers()
        self._compressed.clear()
        self._wait_for_buckets()
        if status[_BACKWARD]:
            raise _core.CollectiveError(
                "backward() raised on some ranks after part of their gradients had been sent, and "
                "finished on others, whose gradients are now wrong; clear the gradients and repeat "
                "or skip this step on every rank"
            )

    def _send_fillers(self) -> None:
        for index in self._unsent():
            self._send(index, list(map(self._zeros_for, self.plan.buckets[index].params)), False)

    def _wait_for_buckets(self) -> None:
        # Every member is in the round by now, so these waits will end.
        for index in range(len(self.plan.buckets)):
            self._sent[index].wait()
        while self._compressed:
            gradient, sent = self._compressed.pop()
            gradient.detach().copy_(self.plan.options.compression.decompress(*sent))

    def _unsent(self) -> list[int]:
        return [index for index in range(len(self.plan.buckets)) if index not in self._sent]

    def _send(self, index: int, gradients: list[Any], wait_follows: bool) -> None:
        plan = self.plan
        name, labels = plan.bucket_names[index], plan.buckets[index].labels
        tensors, compressed = gradients, []
        if plan.is_compressed:
            compressed = [plan.options.compression.compress(one.detach()) for one in gradients]
            tensors = [tensor for tensor, _ in compressed]
        op, before, after = plan.arithmetic
        self._sent[index] = _core.allreduce(
            tensors,
            op,
            name,
            self._set_id,
            prescale=before,
            postscale=after,
            wait_follows=wait_follows,
            labels=labels,
            is_compressed=plan.is_compressed,
        )
        if compressed:
            self._compressed += zip(gradients, compressed, strict=True)

    def _send_status(self, header: list[int]) -> None:
        plan = self.plan
        kinds = [
            _ABSENT if (gradient := param.grad) is None else _DENSE + gradient.is_sparse
            for param in plan.params
        ]
        status = array("i", header + kinds)
        # start_max(), without the Python call, since this runs twice in every step.
        pending = _core.allreduce(
            [status], Max, plan.status_name, self._set_id, labels=_STATUS_LABELS
        )
        self._status = status, pending

    def _prepare(self, params: list[torch.Tensor]) -> None:
        for param in params:
            if self.plan.carry.is_active:
                self.plan.carry.before_sending(param)
            if param.grad is not None and param.grad.is_conj():
                param.grad = param.grad.resolve_conj()

    def _stand_in_for(self, param: torch.Tensor) -> torch.Tensor:
        """It becomes the gradient only if some member has one."""
        if param.grad is not None and self.plan.options.sparse_as_dense:
            stand_in = param.grad.detach().to_dense()
        else:
            stand_in = self._zeros_for(param)
        self._stand_ins[param] = stand_in
        return stand_in

    def _zeros_for(self, param: torch.Tensor) -> torch.Tensor:
        return param.detach().new_empty(0) if param in self.plan.sparse else torch.zeros_like(param)


def _clear(params: list[torch.Tensor]) -> None:
    with torch.no_grad():
        for param in params:
            if param.grad is not None:
                param.grad.zero_()

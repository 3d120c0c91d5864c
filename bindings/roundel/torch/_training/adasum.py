"""The hooks around step() for op=Adasum: each rank steps alone, and the updates are combined."""

from typing import Any

import torch

from roundel import _core, _session
from roundel._basics import Adasum, Max
from roundel._compat.torch import never_compiled
from roundel._process_sets import id_of
from roundel.torch._instances import scaler_in_use
from roundel.torch._training.buffers import buffers
from roundel.torch._training.hooking import Call
from roundel.torch._training.replica import Replica

_SCALER_SKIPPED = (
    "this rank called step(), while another rank went on to a collective. That rank's GradScaler "
    "has probably skipped the step because of an overflow, which the others cannot see since "
    "op=Adasum does not reduce gradients. Use bfloat16, which needs no scaler, or op=Average."
)


class AdasumStep:
    """Copies the weights before step(), and afterwards combines the ranks' changes to them."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        # The weights from before each step under way: a subclass's step() may call its base's.
        self._starts: list[dict[torch.Tensor, torch.Tensor]] = []

    @never_compiled
    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        parameters = self._replica.parameters
        parameters.refresh()
        self._replica.before_step()
        trainable = (param for param in parameters.all if param.requires_grad)
        self._starts.append({param: param.detach().clone() for param in trainable})
        return args, kwargs

    @never_compiled
    def after(self, *_call: object) -> None:
        parameters, starts = self._replica.parameters, self._starts.pop()
        compression = parameters.options.compression
        name, set_id = f"{parameters.name()}.updates", id_of(parameters.options.process_set)
        named = [(label, param) for label, param in parameters.named() if param in starts]
        sizes = [param.numel() * param.element_size() for _, param in named]
        # A bucket at a time, so that the updates take little memory.
        for bucket in _core.cut_into_buckets(sizes, _core.bucket_size()):
            labels, params = zip(*(named[index] for index in bucket), strict=True)
            sent = [compression.compress(p.detach() - starts[p]) for p in params]
            updates: list[object] = [update for update, _ in sent]
            sums = _core.allreduce(updates, Adasum, name, set_id, labels=labels)
            if not sums.wait_or_defer(_core.Defer.AS_LAST_RESORT):
                if scaler_in_use():
                    raise _core.CollectiveError(_SCALER_SKIPPED)
                sums.wait()
            for param, (update, context) in zip(params, sent, strict=True):
                param.detach().copy_(
                    starts.pop(param).add_(compression.decompress(update, context))
                )
        if set_id == 0 and _session.current.has_buffers:
            roll_call = _core.allreduce([], Max, name, set_id)
            roll_call.wait()
            for work in buffers().exchange(name, roll_call.absent_ranks()):
                work.wait()
        parameters.names.reductions[parameters.name()] += 1
        _session.current.reductions += 1
        self._replica.after_step()

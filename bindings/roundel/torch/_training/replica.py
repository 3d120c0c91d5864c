"""Checks that every rank has the same weights, before the first step and periodically after."""

import math
import weakref

import torch

from roundel import _core, _session
from roundel._callers import warn
from roundel._process_sets import ProcessSet, id_of
from roundel.torch._data.forgotten import SamplerCheck
from roundel.torch._replicas import Difference, Mends, first_difference, is_rounding
from roundel.torch._state import broadcast_named
from roundel.torch._training.buffers import buffers as prepared_buffers
from roundel.torch._training.optimizer_state import broadcast_state_of
from roundel.torch._training.parameters import Parameters
from roundel.torch._training.reducer import Reducer

_REFRESH_STEPS = 256  # how often the ranks agree on which prepared models are still alive

# It lasts as long as the optimizers do, so that join() finds those kept across shutdown().
_replicas: list["weakref.ref[Replica]"] = []  # oldest first


class Replica:
    """This rank's copy of what one optimizer trains."""

    def __init__(self, parameters: Parameters, reducer: Reducer | None) -> None:
        self.reducer = reducer  # None with Adasum
        self._has_warned = False
        self.parameters = parameters
        self.steps = 0
        self._known_equal: list[torch.Tensor] | None = None
        self._check_steps = _core.replica_check_steps()
        self._any_period = math.gcd(self._check_steps, _REFRESH_STEPS)
        self._sampler_check: SamplerCheck | None = SamplerCheck(
            parameters.all, parameters.options.process_set
        )
        _replicas.append(weakref.ref(self, _replicas.remove))

    @staticmethod
    def all() -> list["Replica"]:
        """Return the replicas whose optimizers are alive, newest first."""
        alive = (reference() for reference in _replicas[::-1])
        return [one for one in alive if one is not None and one.parameters.is_alive()]

    @staticmethod
    def all_in(process_set: ProcessSet) -> list["Replica"]:
        return [
            replica
            for replica in Replica.all()
            if replica.parameters.options.process_set.process_set_id == id_of(process_set)
        ]

    def copy_from(self, root: int) -> None:
        """Copy the root's weights, optimizer state and options. It is collective."""
        parameters, process_set = self.parameters, self.parameters.options.process_set
        parameters.name()  # assign the name now, while all ranks are known to be at the same call
        broadcast_named(parameters.named(), root, "DistributedOptimizer", id_of(process_set))
        broadcast_state_of(parameters.optimizer(), parameters.all, root, process_set)
        self._known_equal = parameters.all

    def before_step(self) -> None:
        if self._known_equal is self.parameters.all:
            return
        if _session.current.captured_steps is not None:
            raise RuntimeError(
                "a CUDA graph cannot capture an optimizer's first step, before which the ranks "
                "compare their weights; run the step once before capturing it"
            )
        difference = self._compare(lambda *_: True)
        self._known_equal = self.parameters.all
        if difference is not None:
            for param in self.parameters.all:
                param.grad = None  # which came from the old weights
            warn(
                f"the ranks have different weights ('{difference.label}' is the first that "
                f"differs), so all now take those of rank {difference.root}. This step's gradients "
                "came from the old weights, and are dropped. To avoid this, pass root_rank=0 to "
                "DistributedOptimizer, or call broadcast_parameters(model.state_dict(), "
                "root_rank=0) before training."
            )

    def after_step(self) -> None:
        if (captured_steps := _session.current.captured_steps) is not None:
            captured_steps.append(self)  # each replay calls this again
            return
        self.steps = steps = self.steps + 1
        if self._sampler_check is not None and self._sampler_check.after_step(steps):
            self._sampler_check = None
        if steps & (steps - 1) and steps % self._any_period:  # a quick test that no check is due
            return
        if self.parameters.options.process_set.process_set_id == 0 and is_check_step(
            steps, _REFRESH_STEPS
        ):
            prepared_buffers().refresh()
        if self.is_check_step(steps):
            self.refuse_drift(f"after step {steps}")

    def checks_for_drift(self) -> bool:
        return self._check_steps != 0

    def is_check_step(self, step: int) -> bool:
        return is_check_step(step, self._check_steps)

    def refuse_drift(self, when: str) -> None:
        """Raise if the ranks' weights differ by more than rounding. It is collective."""
        difference = self._compare(is_rounding)
        if difference is not None and difference.is_mended and not self._has_warned:
            self._has_warned = True
            warn(
                f"{when}, {difference}. That is small enough to be a rounding difference between "
                "hosts with different CPUs or thread counts, so all ranks take rank "
                f"{difference.root}'s values. Later differences of this size are corrected without "
                "a warning."
            )
        if difference is not None and not difference.is_mended:
            raise _core.CollectiveError(
                f"the ranks' weights have drifted apart: {when}, {difference}. Something changes "
                "the weights, the gradients or the optimizer differently on each rank. Common "
                "causes are a checkpoint that only one rank loaded (follow it with "
                "broadcast_parameters and broadcast_optimizer_state), different optimizer options, "
                "random noise (draw it in hvd.same_randomness()), GradScalers with different "
                "scales, and an embedding with max_norm. If the ranks are meant to differ, set "
                "ROUNDEL_REPLICA_CHECK_STEPS=0."
            )

    def _compare(self, mends: Mends) -> Difference | None:
        parameters = self.parameters
        name, process_set = f"{parameters.name()}.weights", parameters.options.process_set
        return first_difference(parameters.named(), name, process_set, mends)


def is_check_step(step: int, period: int) -> bool:
    """Whether a check is due: at steps 1, 2, 4 and so on, and then every `period` steps.

    Most mistakes show in the first few steps.
    """
    return period != 0 and not (step & (step - 1) if step < period else step % period)

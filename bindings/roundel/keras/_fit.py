"""Keeps the ranks together through one fit(), whichever callbacks and data each of them has."""

from typing import Any

import keras

from roundel import _basics, _core
from roundel._compat.keras import RESTORED_EPOCH, accumulators_of, passes_of, variables_of
from roundel._process_sets import members_of
from roundel.keras import _layer_state, _logs, _weights, _writers
from roundel.keras._backends import BACKEND
from roundel.keras._logs import Logs
from roundel.keras._peers import Peers
from roundel.keras._rates import MOST_STEPS
from roundel.keras._replica import Replica
from roundel.keras.callbacks import BroadcastGlobalVariablesCallback

_NEXT = "fit.next"  # the collective that a rank enters to begin an epoch, or to end fit()
_stock = keras.callbacks
# Hooks for the end of a batch that decide nothing by its logs, and so need no exchange.
_IDLE = (
    _stock.Callback.on_batch_end,
    _stock.Callback.on_train_batch_end,
    _stock.ProgbarLogger.on_train_batch_end,
    BroadcastGlobalVariablesCallback.on_train_batch_end,
)
_IDLE_BY_EPOCH = (
    _stock.BackupAndRestore.on_train_batch_end,
    _stock.ModelCheckpoint.on_train_batch_end,
    _stock.TensorBoard.on_train_batch_end,
)


def _acts_on_batches(callback: Any) -> bool:
    frequency = getattr(callback, "save_freq", getattr(callback, "update_freq", None))
    idle = _IDLE + _IDLE_BY_EPOCH if frequency == "epoch" else _IDLE
    hooks = callback.on_batch_end, callback.on_train_batch_end
    return any(getattr(hook, "__func__", hook) not in idle for hook in hooks)


class Fit:
    """One rank's side of a call of fit(). Its methods are collective, and in the order of use."""

    def __init__(self, peers: Peers, callbacks: list[Any]) -> None:
        self.peers = peers
        self.model = peers.model
        self.callbacks = _writers.kept_on_this_rank(peers, callbacks)
        self.callback_list: Any = None  # the CallbackList that Keras builds from them
        self._given = callbacks
        self._shares_batch_logs = self._has_even_steps = self._joins = self._has_validated = False
        self._last_batch = -1

    def before_training(self, callback_list: Any) -> None:
        self.callback_list, params = callback_list, callback_list.params
        own = params.get("steps"), any(map(_acts_on_batches, self.callbacks))
        steps, acts = zip(*self.peers.gather(own, "fit.begin").values(), strict=True)
        self._shares_batch_logs = any(acts)
        self._has_even_steps = None not in steps and len(set(steps)) == 1
        if None not in steps and not self._has_even_steps:
            params[MOST_STEPS] = max(steps)

    def resume(self) -> None:
        """Resume all ranks from a backup that one of them has restored."""
        epochs = self.peers.gather(getattr(self.model, RESTORED_EPOCH), "fit.backup")
        restored = {rank: epoch for rank, epoch in epochs.items() if epoch is not None}
        if len(set(epochs.values())) > 1:
            root = max(restored, key=restored.__getitem__)
            setattr(self.model, RESTORED_EPOCH, restored[root])
            for replica in self.peers.replicas:
                replica.agreement.announced_root = root
            self._copy_weights_from(root)

    def begin_epoch(self) -> None:
        # Our join() would also end that of a rank that calls it itself, after fewer epochs.
        going_on = [*self.peers.gather(None, _NEXT).values()].count(None)
        is_whole = going_on == len(members_of(self.peers.process_set))
        self._joins = is_whole and not self._has_even_steps
        self._has_validated, self._last_batch = False, -1

    def logs_of_batch(self, batch: int, logs: Any) -> Any:
        self._last_batch = batch
        is_shared = self._shares_batch_logs and isinstance(logs, dict)
        return _logs.of_training(self.peers, logs) if is_shared else logs

    def end_batch(self) -> None:
        if self._shares_batch_logs:
            self.agree_on_stopping()

    def end_steps(self, logs: Logs) -> Logs:
        """After this rank's last batch, wait for the others, and make the ranks' state equal."""
        if self._joins:
            BACKEND.in_order(_basics.join)(process_set=self.peers.process_set)
        replicas = self.peers.replicas
        passes = [int(_weights.on_host(passes_of(replica.optimizer))) for replica in replicas]
        progress = self.peers.gather((self._last_batch, passes), "fit.steps")
        furthest = max(progress, key=progress.__getitem__)
        for index, replica in enumerate(replicas):
            self._share_sums(replica, [passes[index] for _, passes in progress.values()])
        is_behind = progress[_core.placement().rank] != progress[furthest]
        _layer_state.equalise(self.peers, 0 if is_behind else _logs.samples_seen(self.model))
        if min(progress.values()) != progress[furthest]:
            for replica in replicas:
                replica.agreement.copy_from(furthest)
        return _logs.of_training(self.peers, logs)

    def end_validation(self, logs: Logs) -> Logs:
        self._has_validated = True
        return _logs.of_validation(self.peers, logs)

    def logs_of_epoch(self, logs: Logs) -> Logs:
        """Complete the logs in place, also on a rank that was given no data to validate."""
        if not self._has_validated:
            _logs.of_validation(self.peers, None)
        logs |= _logs.mean_of(logs, 1, "fit.logs", self.peers.process_set)
        return logs

    def agree_on_stopping(self) -> None:
        """Stop all ranks if one stops. None goes on before the others' callbacks have written."""
        stops = self.peers.gather(bool(self.model.stop_training), "fit.stop")
        self.model.stop_training = any(stops.values())

    def end(self) -> None:
        """Share what callbacks have done on some ranks only."""
        restores = any(getattr(one, "restore_best_weights", False) for one in self.callbacks)
        checkpoints = {
            _writers.destination_of(one): one
            for one in self._given
            if isinstance(one, _stock.ModelCheckpoint)
        }
        bests = {where: one.best for where, one in checkpoints.items() if one in self.callbacks}
        by_rank = self.peers.gather((restores, bests), _NEXT)
        if None in by_rank.values():
            return
        for _, bests in by_rank.values():
            for where in bests.keys() & checkpoints.keys():
                checkpoints[where].best = bests[where]
        restorers = [rank for rank, (restores, _) in by_rank.items() if restores]
        if 0 < len(restorers) < len(by_rank):
            self._copy_weights_from(restorers[0])

    def _copy_weights_from(self, root: int) -> None:
        weights = _weights.all_but(self.peers.local_keys(), self.model.weights)
        _weights.copy_from(root, weights, "fit.weights", self.peers.process_set)

    def _share_sums(self, replica: Replica, passes: list[int]) -> None:
        """Average the sums of an unfinished accumulation, so that one rank's checkpoint has all."""
        optimizer = replica.optimizer
        length = optimizer.gradient_accumulation_steps or 1
        unfinished = [count for count in passes if count % length]
        if any(count // length < max(passes) // length for count in unfinished):
            raise BACKEND.TENSORS.mismatch(
                f"the ranks have taken {passes} backward passes, so one ran out of data in the "
                f"middle of a gradient accumulation of {length}, and its gradients were never "
                "applied. Give fit() the same steps_per_epoch= on all ranks"
            )
        if unfinished:
            shared = _weights.all_but(replica.agreement.local_keys(), variables_of(optimizer))
            sums = accumulators_of(optimizer, shared)
            _weights.average(sums, 1, "fit.sums", replica.reduction.options.process_set)

"""The callback that makes a fastai Learner data-parallel."""

import contextlib
import copy
import functools
import os
from typing import Any

import torch
from fastai.callback.core import Callback, TrainEvalCallback
from fastai.callback.progress import CSVLogger, ProgressCallback, ShowGraphCallback
from fastai.torch_core import find_bs, to_detach
from fastcore.basics import noop

import roundel.torch as hvd
from roundel._compat.fastai import LR_FINDER_FILE, set_device, training_metrics, validation_metrics
from roundel.fastai._loader import shard
from roundel.fastai._metrics import MetricsOverRanks
from roundel.torch._distributed.rendezvous import ensure_default_group
from roundel.torch._prepare import broadcast_module
from roundel.torch._prepared.optimizers import distribute


class _Gradients(torch.optim.Optimizer):
    """A no-op optimizer for DistributedOptimizer to hook, since fastai's are not PyTorch's."""

    no_sync: Any

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        pass


class RoundelCallback(Callback):  # type: ignore[misc]
    """A fastai callback that trains data-parallel on the ranks that the launcher has started.

    It calls `init()`, divides the loaders among the ranks, averages the gradients, and reports the
    losses and metrics of all ranks. Every rank must then call `fit()`, `validate()` and
    `lr_find()`. `get_preds()` and `predict()` stay local, and an exported `Learner` loads without
    Roundel. Its methods are fastai's events, which the `Learner` calls.

    ```python
    from roundel.fastai import RoundelCallback

    learn = vision_learner(dls, resnet34, metrics=accuracy, cbs=RoundelCallback())
    learn.fine_tune(3)
    ```

    Args:
        **options: Keyword arguments for `roundel.torch.DistributedOptimizer`, such as
            `compression`. `shard=True` is not supported.
    """

    order = TrainEvalCallback.order - 1  # first, so that other callbacks see all ranks' values

    def __init__(self, **options: Any) -> None:
        if options.get("shard"):
            raise ValueError(
                "RoundelCallback does not support shard=True, which works only with PyTorch's "
                "own optimizers; leave it out"
            )
        hvd.init()
        # fastai goes by these to save on rank 0 alone, and to wait for that before it loads.
        os.environ.update(RANK=str(hvd.rank()), WORLD_SIZE=str(hvd.size()))
        ensure_default_group()
        self._options = options
        self._gradients: _Gradients | None = None
        self._metrics_of_pass: MetricsOverRanks | None = None
        self._during_backward = contextlib.ExitStack()
        self._during_fit = contextlib.ExitStack()
        self._is_accumulating = False

    def before_fit(self) -> None:
        """Move and broadcast the model. fastai also calls it for `validate()` and `get_preds()`."""
        learn = self.learn
        self._finish()  # a fit that raised has had no after_fit
        learn.to_detach = functools.partial(to_detach, gather=False)
        if self._is_predicting():
            return
        is_kept_on_cpu = getattr(learn.dls, "device", None) == torch.device("cpu")
        if hvd.device().type == "cuda" and not is_kept_on_cpu:
            _move(learn, hvd.device())
        broadcast_module(learn.model)
        if hasattr(learn, "lr_finder"):
            # It chose its epochs for an unsharded loader. It stops itself, so allow enough.
            learn.n_epoch = learn.lr_finder.num_it + 1
        if hvd.rank() != 0:
            self._silence()

    def before_epoch(self) -> None:
        """For `lr_find()`, save the weights that it will go back to."""
        finder = getattr(self.learn, "lr_finder", None)
        if finder is not None and self.learn.epoch == 0:
            # lr_find() later restores the weights from a folder of each rank's own, so all must
            # save.
            os.environ["RANK"] = "0"
            try:
                self.learn.save(f"{finder.tmp_p}/{LR_FINDER_FILE}")
            finally:
                os.environ["RANK"] = str(hvd.rank())

    def before_train(self) -> None:
        """Distribute the optimizer, and give this rank its part of the training data."""
        learn = self.learn
        if self._gradients is None:
            trained = (param for group in learn.opt.param_lists for param in group)
            params = dict.fromkeys([*learn.model.parameters(), *trained])  # frozen ones too
            self._gradients = _Gradients(list(params), {})
            distribute(self._gradients, [learn.model], **self._options)
        learn.dl = shard(learn.dl, is_training=True)
        self._metrics_of_pass = MetricsOverRanks(learn, training_metrics(learn.recorder))

    def before_validate(self) -> None:
        """Give this rank its part of the validation data."""
        learn = self.learn
        if not self._is_predicting():
            learn.dl = shard(learn.dl, is_training=False)
            self._metrics_of_pass = MetricsOverRanks(learn, validation_metrics(learn.recorder))

    def before_backward(self) -> None:
        """Weight this rank's loss by its batch size, and show callbacks the loss of all ranks."""
        assert self._gradients is not None
        learn = self.learn
        own = find_bs(learn.yb)
        total = int(
            hvd.allreduce(torch.tensor(own, device="cpu"), op=hvd.Sum, name="fastai's batch")
        )
        weight = own * hvd.size() / total  # so that the mean over ranks is that over samples
        # Callbacks that stop at a loss which is too high or NaN must stop on all ranks.
        learn.loss = hvd.allreduce(learn.loss.detach().mean() * weight, name="fastai's loss")
        other = getattr(learn, "gradient_accumulation", None)
        self._is_accumulating = other is not None and other.count + total < other.n_acc
        if other is not None:
            # It has weighted the loss by this rank's samples, and is about to count only those.
            weight = hvd.size()
            other.count += total - own
        learn.loss_grad = learn.loss_grad * weight
        if self._is_accumulating:
            self._during_backward.enter_context(self._gradients.no_sync())

    def after_backward(self) -> None:
        """Finish the reduction of the gradients, unless they are being accumulated."""
        assert self._gradients is not None
        self._during_backward.close()
        if not self._is_accumulating:
            self._gradients.step()

    def after_batch(self) -> None:
        """Feed the other ranks' predictions to the metrics that are not means."""
        if self._metrics_of_pass is not None and not self._is_predicting():
            self._metrics_of_pass.after_batch()

    def after_train(self) -> None:
        """Combine the ranks' metrics."""
        if self._metrics_of_pass is not None and not self._is_predicting():
            self._metrics_of_pass.after_pass()
            self._metrics_of_pass = None

    after_validate = after_train

    def after_epoch(self) -> None:
        """Give every rank the log of rank 0."""
        if not self._is_predicting():
            # Sums in another order differ in the last bit, and early stopping would too.
            recorder = self.learn.recorder
            recorder.log = hvd.broadcast_object(recorder.log, 0, "fastai's log")

    def after_fit(self) -> None:
        """Undo what was set up for this fit."""
        self._finish()

    def __reduce_ex__(self, _protocol: object) -> Any:
        """An exported Learner loads without Roundel."""
        return Callback, ()

    def __deepcopy__(self, memo: dict[int, object]) -> "RoundelCallback":
        other = memo[id(self)] = RoundelCallback(**self._options)
        other.learn = copy.deepcopy(self.learn, memo)
        return other

    def _is_predicting(self) -> bool:
        return hasattr(self.learn, "gather_preds")

    def _silence(self) -> None:
        learn = self.learn
        self._during_fit.callback(setattr, learn, "logger", learn.logger)
        learn.logger = noop
        for callback in learn.cbs:
            if isinstance(callback, ProgressCallback | ShowGraphCallback | CSVLogger):
                callback.run = False  # until the fit has ended

    def _finish(self) -> None:
        self._during_backward.close()
        self._during_fit.close()
        self._gradients = self._metrics_of_pass = None


def _move(learn: Any, device: torch.device) -> None:
    """Move a Learner to `device`. What was made before init() is on GPU 0, on every rank."""
    for loader in learn.dls.loaders:
        getattr(loader, "to", noop)(device)
    set_device(learn.dls, device)
    learn.model.to(device)
    for state in getattr(learn.opt, "state", {}).values():
        on_gpu = {key: one for key, one in state.items() if getattr(one, "is_cuda", False)}
        state.update({key: one.to(device) for key, one in on_gpu.items()})

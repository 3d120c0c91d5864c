"""Hooks at the places in a Trainer's run for which Lightning offers a strategy none."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

Method = tuple[Any, str]  # an object, and the name of one of its methods


class Hooks(contextlib.ExitStack):
    """Wraps methods of a Trainer's own objects, until `close()`."""

    def around(self, method: Method, hook: Callable[..., Any]) -> None:
        """`hook` is called in the method's place, with the method as its first argument."""
        owner, name = method
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, functools.partial(hook, getattr(owner, name)))

    def before(self, method: Method, hook: Callable[[], None]) -> None:
        def both(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            hook()
            return call(*args, **kwargs)

        self.around(method, both)

    def after(self, method: Method, hook: Callable[[], None]) -> None:
        def both(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            hook()
            return result

        self.around(method, both)


def evaluation_loops(trainer: Trainer) -> list[Any]:
    """The evaluation loops of `fit()`, `validate()` and `test()`."""
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]

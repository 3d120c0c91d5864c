"""The private names of JAX, from 0.6 on. It has no public way to define an ordered effect."""

from typing import Any

from jax._src import core, dispatch, effects

Effect = effects.Effect
abstract_token = core.abstract_token


def register_effects(base: type[Effect], ordered: type[Effect]) -> None:
    """Allows `base` under jit, control flow and differentiation, and orders its subclass."""
    effects.ordered_effects.add_type(ordered)
    for allowed in (
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
    ):
        allowed.add_type(base)


# This thread's tokens: `current_tokens` maps an ordered effect to the token of the last function
# that was dispatched with it, and `clear()` forgets them.
runtime_tokens: Any = dispatch.runtime_tokens

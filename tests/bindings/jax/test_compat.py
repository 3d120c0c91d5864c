"""What Roundel relies on in each private name of JAX."""

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir

from roundel._compat import jax as compat


class Base(compat.Effect):
    pass


class Ordered(Base):
    pass


def test_an_ordered_effect_has_a_token_and_is_allowed_in_control_flow():
    compat.register_effects(Base, Ordered)
    effect, token_types = Ordered(), []

    def lower(context, operand):
        token = context.tokens_in.get(effect)
        token_types.append(token.type == mlir.aval_to_ir_type(*arguments_for(context)))
        context.set_tokens_out(context.tokens_in)
        return [operand]

    def arguments_for(context):
        """Newer releases take the module's context first."""
        takes_context = mlir.aval_to_ir_type.__code__.co_argcount > 1
        return [context.module_context] * takes_context + [compat.abstract_token]

    primitive = core.Primitive("with_an_ordered_effect")
    primitive.def_effectful_abstract_eval(lambda aval: (aval, {effect}))
    mlir.register_lowering(primitive, lower)

    @jax.jit
    def program(value):
        return jax.lax.fori_loop(0, 2, lambda _, one: jax.checkpoint(primitive.bind)(one), value)

    assert program(jnp.float32(3)) == 3
    assert token_types
    assert all(token_types)
    compat.runtime_tokens.current_tokens[effect].block_until_ready()
    jax.effects_barrier()
    compat.runtime_tokens.clear()
    assert effect not in compat.runtime_tokens.current_tokens

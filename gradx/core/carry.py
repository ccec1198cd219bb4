"""16-bit params lose no step to rounding.

A step below half the spacing of a 16-bit param vanishes in `p + u`. So the state carries each such param's
value in float32, steps are added to that, and the update is whatever still separates the param from it. Like a
rule, this advances first and then emits from the new state alone, so XLA copies nothing.

The value's last bit is not a digit. It says that the latest step was zero, and the update is then exactly zero
too, so that a skipped step changes no bit of the params.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.types import Array

_EXPONENT = np.int32(0x7F800000)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _with_last_bit(x: Array, bit: int) -> Array:
    return (x.view(jnp.int32) & ~1 | bit).view(x.dtype)


_with_last_bit.defjvp(lambda bit, primals, tangents: (_with_last_bit(*primals, bit), tangents[0]))


@jax.jit
def exact_value(param: Array, carry: Array) -> Array:
    """The float32 value that a 16-bit `param` stands for."""
    info, rounded = jnp.finfo(param.dtype), param.astype(carry.dtype)
    binade = (rounded.view(jnp.int32) & _EXPONENT).view(carry.dtype)
    spacing = jnp.maximum(binade, float(info.tiny)) * float(info.eps)
    value = _with_last_bit(carry, 0)
    # A larger gap than rounding can leave means that the caller has set the param, as by loading or projecting.
    return jnp.where(jnp.abs(value - rounded) <= 0.75 * spacing, value, rounded)


@jax.jit
def take_step(step: Array, param: Array, value: Array) -> tuple[Array, Array]:
    """The 16-bit update for a float32 `step` from `value`, and the next carry."""
    # Ending on a selection between two arrays keeps XLA from repeating all of this in the pass over the params.
    carry = jnp.where(step == 0, _with_last_bit(value, 1), jax.lax.reduce_precision(value + step, 8, 22))
    still = carry.view(jnp.int32) & 1 == 1
    return jnp.where(still, -0.0, carry - param.astype(carry.dtype)).astype(param.dtype), carry

"""Moving averages of trees, for hand-written `(init, update)` pairs."""

import jax
import jax.numpy as jnp

from gradx.core import numerics, precision
from gradx.core.types import ArrayTree, Scalar
from gradx.tree.arithmetic import map_present


def update_moment(updates: ArrayTree, moments: ArrayTree, decay: Scalar, order: float) -> ArrayTree:
    """One step of the moving average of `updates**order`, and `None` wherever `updates` has it."""
    weights = numerics.Decay(decay, 1 - decay)
    return map_present(lambda update, moment: numerics.ema(moment, update**order, weights), updates, moments)


def update_moment_per_elem_norm(
    updates: ArrayTree, moments: ArrayTree, decay: Scalar, order: float
) -> ArrayTree:
    """One step of the moving average of `|updates|**order`."""
    return update_moment(jax.tree.map(jnp.abs, updates), moments, decay, order)


def bias_correction(moment: ArrayTree, decay: Scalar, count: Scalar) -> ArrayTree:
    """A moving average of `count` values, corrected for having started at zero."""
    mass = numerics.gathered_mass(decay, 1 - decay, jnp.asarray(count, float))
    return jax.tree.map(lambda leaf: leaf / precision.cast(mass, jnp.result_type(leaf, 1.0)), moment)

"""Moving averages of trees, for hand-written `(init, update)` pairs."""

import jax
import jax.numpy as jnp

from gradx.core import numerics, precision
from gradx.core.types import ArrayTree, Scalar
from gradx.tree.arithmetic import map_present


def update_moment(updates: ArrayTree, moments: ArrayTree, decay: Scalar, order: float) -> ArrayTree:
    """One step of the moving average of `updates**order`, and `None` wherever `updates` has it.

    Args:
        updates: The new sample, usually the gradients.
        moments: The average so far, in the same structure. Start it at `zeros_like(params)`.
        decay: How much of the average survives a step. It remembers about 1 / (1 − decay) steps.
        order: 1 for the mean, or 2 for the mean square. For complex values, see
            `update_moment_per_elem_norm`.
    """
    weights = numerics.Decay(decay, 1 - decay)
    return map_present(lambda update, moment: numerics.ema(moment, update**order, weights), updates, moments)


def update_moment_per_elem_norm(
    updates: ArrayTree, moments: ArrayTree, decay: Scalar, order: float
) -> ArrayTree:
    """One step of the moving average of `|updates|**order`.

    Args:
        updates: The new sample, usually the gradients.
        moments: The average so far, in the same structure. Start it at `zeros_like(params)`.
        decay: How much of the average survives a step. It remembers about 1 / (1 − decay) steps.
        order: Usually 2, for a mean square that is real even if the updates are complex.
    """
    return update_moment(jax.tree.map(jnp.abs, updates), moments, decay, order)


def update_infinity_moment(updates: ArrayTree, moments: ArrayTree, decay: Scalar, eps: Scalar) -> ArrayTree:
    """One step of a decaying maximum of `|updates| + eps`, which Adamax divides by.

    Args:
        updates: The new sample, usually the gradients. Wherever it has `None`, so does the result.
        moments: The maximum so far, in the same structure. Start it at `zeros_like(params)`.
        decay: How much of the maximum survives a step.
        eps: The least that the result can be.
    """
    return map_present(
        lambda update, peak: jnp.maximum(jnp.abs(update) + eps, decay * peak), updates, moments
    )


def bias_correction(moment: ArrayTree, decay: Scalar, count: Scalar) -> ArrayTree:
    """A moving average divided by `1 - decay**count`, which corrects it for having started at zero.

    Args:
        moment: The average, as `update_moment` returns it.
        decay: The decay with which it was gathered.
        count: How many values it has taken in, the latest included: 1 at the first step.
    """
    mass = numerics.gathered_mass(decay, 1 - decay, jnp.asarray(count, float))
    return jax.tree.map(lambda leaf: leaf / precision.cast(mass, jnp.result_type(leaf, 1.0)), moment)

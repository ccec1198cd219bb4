"""Small functions that training scripts use beside an optimizer."""

from typing import Any

import jax
import jax.numpy as jnp

from gradx import tree
from gradx.core import precision
from gradx.core.boundary import lenient_promotion
from gradx.core.ranges import UNIT, check_range
from gradx.core.settings import without_settings
from gradx.core.sharding import AxisName
from gradx.core.types import Array, ArrayTree, EmptyState, Scalar

__all__ = [
    "bias_correction",
    "global_norm",
    "incremental_update",
    "init_empty_state",
    "periodic_update",
    "scale_gradient",
    "tree_map_params",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
]

bias_correction = tree.bias_correction
tree_map_params = tree.map_params
update_infinity_moment = tree.update_infinity_moment
update_moment = tree.update_moment
update_moment_per_elem_norm = tree.update_moment_per_elem_norm


def init_empty_state(params: ArrayTree) -> EmptyState:
    """The `init` of a hand-written transformation that keeps nothing.

    Args:
        params: Taken so that this fits as an `init`. They are not read.
    """
    return EmptyState()


def global_norm(updates: ArrayTree, *, axis_name: AxisName = None) -> Array:
    """The Euclidean norm of all entries: `tree.norm(updates)`.

    Args:
        updates: Any pytree of arrays, such as gradients. All leaves count as one vector.
        axis_name: Inside `shard_map` or `pmap`, the axis or axes along which the leaves are split.
    """
    return tree.norm(updates, axis_name=axis_name)


def incremental_update(new_tensors: ArrayTree, old_tensors: ArrayTree, step_size: Scalar) -> ArrayTree:
    """Move `old_tensors` the share `step_size` of the way to `new_tensors`, as for a target network.

    The result has the old leaves' types. Keep those in float32: in 16 bits, a small share rounds to nothing.
    Leaves that are not floats, and a model's settings, take their new value.

    Args:
        new_tensors: The latest values, such as the params being trained.
        old_tensors: The copy that follows them, in the same structure.
        step_size: From 0 to 1. The copy lags by about 1 / step_size calls; 0.005 is usual for a target
            network.
    """
    check_range(step_size, UNIT, "incremental_update: step_size")

    def blend(new: Any, old: Any, trained: Any) -> Any:
        if not precision.is_float(trained):
            return new
        start = precision.widen(old)
        return precision.cast(
            start - step_size * start + step_size * precision.widen(new), precision.dtype_of(old)
        )

    with lenient_promotion():
        return jax.tree.map(
            blend, new_tensors, old_tensors, without_settings(new_tensors), is_leaf=lambda node: node is None
        )


def periodic_update(
    new_tensors: ArrayTree, old_tensors: ArrayTree, steps: Scalar, update_period: Scalar
) -> ArrayTree:
    """`new_tensors` when `steps` is a multiple of `update_period`, and `old_tensors` otherwise.

    Args:
        new_tensors: The latest values, such as the params being trained.
        old_tensors: The copy that follows them, with the same structure, shapes and types.
        steps: The step count, which may be traced. Step 0 makes a copy too.
        update_period: The number of steps between copies. Longer gives a steadier but staler copy.
    """
    check_range(update_period, "[1, inf)", "periodic_update: update_period", whole=True)
    return jax.lax.cond(jnp.remainder(steps, update_period) == 0, lambda: new_tensors, lambda: old_tensors)


@jax.custom_jvp
def scale_gradient(inputs: ArrayTree, scale: Scalar) -> ArrayTree:
    """`inputs` unchanged, with derivatives through them multiplied by `scale`.

    Args:
        inputs: Any pytree of arrays, inside the function that is differentiated.
        scale: The factor: 0 stops the gradient, and -1 reverses it, as for an adversarial head.
    """
    return inputs


@scale_gradient.defjvp
def _scale_gradient_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    inputs, scale = primals

    def scaled(tangent: Any) -> Any:
        if not precision.is_float(tangent):
            return tangent
        # Selected away at 0, so that it stops a NaN as `stop_gradient` would.
        return jnp.where(scale == 0, 0, tangent * jnp.asarray(scale, tangent.dtype))

    return inputs, jax.tree.map(scaled, tangents[0])

"""Small functions that training scripts use beside an optimizer."""

from typing import Any

import jax
import jax.numpy as jnp

from gradx import tree
from gradx.core import precision
from gradx.core.entry import lenient_promotion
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
    "update_moment",
    "update_moment_per_elem_norm",
]

bias_correction = tree.bias_correction
tree_map_params = tree.map_params
update_moment = tree.update_moment
update_moment_per_elem_norm = tree.update_moment_per_elem_norm


def init_empty_state(params: ArrayTree) -> EmptyState:
    """The `init` of a hand-written transformation that keeps nothing."""
    return EmptyState()


def global_norm(updates: ArrayTree, *, axis_name: AxisName = None) -> Array:
    """The Euclidean norm of all entries: `tree.norm(updates)`."""
    return tree.norm(updates, axis_name=axis_name)


def incremental_update(new_tensors: ArrayTree, old_tensors: ArrayTree, step_size: Scalar) -> ArrayTree:
    """Move `old_tensors` the share `step_size` of the way to `new_tensors`, as for a target network.

    The result has the old leaves' types. Keep those in float32: in 16 bits, a small share rounds to nothing.
    Leaves that are not floats, and a model's settings, take their new value.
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
    """`new_tensors` when `steps` is a multiple of `update_period`, and `old_tensors` otherwise."""
    check_range(update_period, "[1, inf)", "periodic_update: update_period", whole=True)
    return jax.lax.cond(steps % update_period == 0, lambda: new_tensors, lambda: old_tensors)


@jax.custom_jvp
def scale_gradient(inputs: ArrayTree, scale: Scalar) -> ArrayTree:
    """`inputs` unchanged, with derivatives through them multiplied by `scale`."""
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

"""Limiting updates, by entry, by unit, by leaf or over the whole tree."""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import boundary, norms, precision
from gradx.core.context import Context
from gradx.core.factors import LeafScale, TreeScale
from gradx.core.module import hyper
from gradx.core.numerics import abs_square, below_overflow, divide, sqrt
from gradx.core.ranges import LIMIT, check_range
from gradx.core.rule import At, Elementwise, PerLeaf
from gradx.core.sharding import Axes, AxisName, axis_names
from gradx.core.traits import DIAGONAL, ISOTROPIC, ORDERED
from gradx.core.types import Array, ArrayTree, Hyper, Leaves, Scalar
from gradx.rules.per_example import clipped_sums, count_examples


def shrinkage(size: Array, limit: Any) -> Array:
    """The factor that brings `size` down to `limit`, or 1. A NaN size gives NaN."""
    within = size <= limit
    return jnp.where(within, 1, divide(jnp.where(within, 1, limit), jnp.where(within, 1, size)))


class clip(Elementwise):
    """Limit each entry to [-max_delta, max_delta].

    Args:
        max_delta: The largest size of an entry. Unlike a limit on the norm, this changes the direction.
    """

    max_delta: Hyper = hyper(within=LIMIT)

    traits = ORDERED

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        return jnp.clip(grad, -self.max_delta, self.max_delta)


class clip_by_global_norm(TreeScale):
    """Scale all updates together so that their norm is at most `max_norm` (Pascanu et al., 2013).

    Args:
        max_norm: Ahead of the optimizer, 1 is usual. `with_norms` shows the norms that your run has.
        axis_name: Inside `shard_map` or `pmap`, the axis or axes along which the gradients are split.
    """

    max_norm: Hyper = hyper(within=LIMIT)
    _: dataclasses.KW_ONLY
    axis_name: AxisName = dataclasses.field(default=None, repr=False)

    def validate(self) -> None:
        self.assign(axis_name=axis_names(self.axis_name))

    def step(self, updates: Leaves, slots: None, ctx: Context) -> tuple[Leaves, None]:
        return super().step(updates, slots, ctx.but(axes=self.axis_name) if self.axis_name else ctx)

    def factor(self, norm: Array, ctx: Context) -> Array:
        return shrinkage(norm, self.max_norm)


class clip_by_block_rms(LeafScale):
    """Scale each leaf so that its root mean square is at most `threshold`.

    Args:
        threshold: The limit, which suits leaves of any size. After an adaptive rule, 1 is usual.
    """

    threshold: Hyper = hyper(within=LIMIT)

    def factor(self, grad: Array, param: None, across: Axes) -> Array:
        return shrinkage(norms.rms(grad, across), self.threshold)


class adaptive_grad_clip(PerLeaf):
    """Limit each unit's gradient norm to `clipping` times its weights' norm (Brock et al., 2021).

    Args:
        clipping: The largest ratio of the two norms. Try 0.01 for large batches, and more for small ones.
        eps: A floor on the weights' norm, so that units which start at zero can move.
        axis: The axes that a unit's norm runs over. By default that is all of a vector, the first of two or
            three axes, and all but the last of more.
    """

    clipping: Hyper = hyper(within=LIMIT)
    eps: Hyper = hyper(default=1e-3)
    axis: Any = None

    reads_params = True
    traits = DIAGONAL

    def validate(self) -> None:
        self.assign(axis=tuple(self.axis) if isinstance(self.axis, list) else self.axis)

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        axis = self.axis
        if axis is None and sum(length != 1 for length in grad.shape) > 1:
            axis = 0 if grad.ndim <= 3 else tuple(range(grad.ndim - 1))
        # One plain pass is enough for the weights, since `eps` covers any that are too small to square.
        weights = sqrt(below_overflow(jnp.sum(abs_square(at.param), axis, keepdims=True)))
        limit = self.clipping * jnp.maximum(weights, self.eps)
        return grad * shrinkage(norms.norm(grad, axis, keepdims=True), limit)


class ZeroNansState(NamedTuple):
    found_nan: Any


class zero_nans(PerLeaf):
    """Replace NaN entries by zero. The slot `found_nan` says which leaves had any in the last step."""

    traits = ISOTROPIC

    def slot_axes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"found_nan": ()}

    def init_slots(self, param: Array) -> ZeroNansState:
        return ZeroNansState(jnp.zeros((), bool))

    def advance(self, grad: Array, slots: ZeroNansState, at: At) -> ZeroNansState:
        return ZeroNansState(jnp.isnan(jnp.sum(jnp.abs(grad))))

    def emit(self, grad: Array, slots: ZeroNansState, at: At) -> Array:
        return jnp.where(jnp.isnan(grad), 0, grad)


def per_example_global_norm_clip(grads: ArrayTree, l2_norm_clip: Scalar) -> tuple[ArrayTree, Array]:
    """Clip each example's gradient to the norm `l2_norm_clip`, and sum them, as in DP-SGD.

    An example whose norm is NaN or infinite adds nothing, and counts as clipped.

    Args:
        grads: Gradients whose leaves all have the examples along their first axis.
        l2_norm_clip: The largest norm that one example may contribute.

    Returns:
        The sum, and the number of examples that were clipped. Float leaves keep their types, and integer leaves
        give floats.
    """
    check_range(l2_norm_clip, LIMIT, "per_example_global_norm_clip: l2_norm_clip")
    count_examples("per_example_global_norm_clip", jax.tree.leaves(grads))
    return _clip_together(grads, l2_norm_clip)


def per_example_layer_norm_clip(
    grads: ArrayTree, global_l2_norm_clip: Scalar, uniform: bool = True
) -> tuple[ArrayTree, ArrayTree]:
    """Clip each leaf of each example's gradient to its share of a norm, and sum them (McMahan et al., 2018).

    A leaf of an example that has a NaN or infinite norm adds nothing, and counts as clipped.

    Args:
        grads: Gradients whose leaves all have the examples along their first axis.
        global_l2_norm_clip: The largest norm that one example may contribute. The leaves divide its square.
        uniform: Whether their shares are equal. If not, they go by the number of entries.

    Returns:
        The sum, and a tree with the number of examples that were clipped at each leaf.
    """
    check_range(global_l2_norm_clip, LIMIT, "per_example_layer_norm_clip: global_l2_norm_clip")
    count_examples("per_example_layer_norm_clip", jax.tree.leaves(grads))
    return _clip_apart(grads, global_l2_norm_clip, uniform)


@jax.jit
def _clip_together(grads: ArrayTree, limit: Array) -> tuple[ArrayTree, Array]:
    leaves, layout = jax.tree.flatten(grads)
    (sums,), (clipped,) = clipped_sums([leaves], [limit])
    return jax.tree.unflatten(layout, map(_stored_like, sums, leaves)), clipped


@partial(jax.jit, static_argnums=2)
def _clip_apart(grads: ArrayTree, limit: Array, uniform: bool) -> tuple[ArrayTree, ArrayTree]:
    leaves, layout = jax.tree.flatten(grads)
    shares = [1 if uniform else max(math.prod(leaf.shape[1:]), 1e-30) for leaf in leaves]
    with boundary.lenient_promotion():
        limits = [precision.widen(limit) * math.sqrt(share / sum(shares)) for share in shares]
    sums, clipped = clipped_sums([[leaf] for leaf in leaves], limits)
    totals = (_stored_like(total, leaf) for (total,), leaf in zip(sums, leaves, strict=True))
    return jax.tree.unflatten(layout, totals), jax.tree.unflatten(layout, clipped)


def _stored_like(total: Array, leaf: Array) -> Array:
    return total.astype(leaf.dtype) if precision.is_float(leaf) else total

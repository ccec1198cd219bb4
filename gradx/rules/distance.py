"""Rates that come from how far the params have moved."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import norms, precision
from gradx.core.context import Context, each
from gradx.core.module import hyper
from gradx.core.numerics import abs_square, below_overflow, divide, headroom, inner, saturate, sqrt
from gradx.core.ranges import ANY, POSITIVE
from gradx.core.roles import Role
from gradx.core.rule import At, PerLeaf
from gradx.core.traits import DIAGONAL
from gradx.core.types import Array, Hyper, Leaves
from gradx.rules.scaling import role_of_factor


@jax.jit
def _squared_gap(param: Array, start: Array) -> Array:
    return jnp.sum(abs_square(param - start))


def with_norm(leaves: Leaves, ctx: Context) -> tuple[Leaves, Array]:
    """`leaves` and their norm, both cut short of overflow so that the norm is never the less.

    Unlike `ctx.norm`, it takes one plain sum, with no loop and no temporary.
    """
    room = headroom(sum(leaf.size for leaf in leaves if leaf is not None))
    norm = sqrt(below_overflow(ctx.total(each(inner, leaves, leaves))))
    return each(lambda leaf: _saturate(leaf, room), leaves), norm


_saturate = jax.jit(saturate, static_argnums=1)


def travelled(updates: Leaves, origin: Any, ctx: Context, asker: str) -> Array:
    """The distance of all params from the slot `origin`, which every leaf that has an update must be in."""
    params, starts = ctx.params(asker), ctx.layout.read(origin)
    ctx.require_slots(starts, updates, asker)
    return sqrt(below_overflow(ctx.total(each(_squared_gap, params, starts))))


class ScaleByDistanceOverGradientsState(NamedTuple):
    max_dist: Any
    grad_sum_of_squares: Any
    init_params: Any


class scale_by_distance_over_gradients(PerLeaf):
    """Layer-wise DoG: multiply each leaf's gradient by `r / √(Σ ‖g‖² + eps)` (Ivgi et al., 2023).

    r is the farthest that the leaf has been from the params that `init` saw, and the sum is over all steps so far.
    The authors evaluate an average of the weights, as `averaged` keeps. `dog` has one rate for the whole tree.

    Args:
        reps_rel: r starts at this times 1 + the leaf's norm. Under batch normalisation, try 1e-4.
        eps: Leaves whose squared gradients sum to well below this get shorter steps.
        param_dtype: The type that stores the first params, by default float32 or theirs if that is wider. What a
            narrower one rounds away counts as distance, and so lengthens the first steps.
        global_scale: Multiplies the result. With -1 this is a whole optimizer.
    """

    reps_rel: Hyper = hyper(default=1e-6, within=POSITIVE, schedule=False)
    eps: Hyper = hyper(default=1e-8)
    param_dtype: Any = jnp.float32
    global_scale: Hyper = hyper(default=1.0, within=ANY)

    reads_params = True
    reduces = False  # Stacking would copy the first params at every step.
    traits = DIAGONAL

    def validate(self) -> None:
        self.assign(param_dtype=precision.storage_dtype(self.param_dtype))

    def role(self) -> Role | None:
        return role_of_factor(self.global_scale)

    def slot_axes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"max_dist": (), "grad_sum_of_squares": ()}

    def init_slots(self, param: Array) -> ScaleByDistanceOverGradientsState:
        kept = precision.slot_like(param, None if self.param_dtype == jnp.float32 else self.param_dtype)
        size = norms.norm(param)
        reach = precision.cast(self.reps_rel * (1 + size), size.dtype)
        return ScaleByDistanceOverGradientsState(reach, jnp.zeros_like(size), param.astype(kept.dtype))

    def advance(self, grad: Array, slots: Any, at: At) -> ScaleByDistanceOverGradientsState:
        distance = sqrt(below_overflow(_squared_gap(at.param, slots.init_params)))
        squares = below_overflow(slots.grad_sum_of_squares + inner(grad, grad))
        return slots._replace(max_dist=jnp.maximum(slots.max_dist, distance), grad_sum_of_squares=squares)

    def emit(self, grad: Array, slots: Any, at: At) -> Array:
        rate = divide(self.global_scale * slots.max_dist, sqrt(slots.grad_sum_of_squares + self.eps))
        return rate * saturate(grad, headroom(grad.size))

"""Directions that learn curvature from how the gradient changes. They need exact, full-batch gradients.

Apart from L-BFGS, they hold all leaves as one vector. The slot `offsets` has the params' structure, so that a
checkpoint does not restore into a tree whose leaves were renamed or reordered.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.context import Context, each
from gradx.core.grouping import joined
from gradx.core.module import hyper
from gradx.core.norms import global_norm
from gradx.core.numerics import divide
from gradx.core.ranges import POSITIVE, check_choice, check_size
from gradx.core.stage import Stage
from gradx.core.traits import ISOTROPIC, MIXING
from gradx.core.types import Array, Hyper, Leaves
from gradx.solvers.secants import History, bfgs_update, inner, row_products, times
from gradx.solvers.vectors import offsets, real_size, to_leaves, to_vector

DENSE_LIMIT = 20_000


class SecantState(NamedTuple):
    """The last point and gradient as vectors, and what the method has learnt."""

    last_point: Array
    last_gradient: Array
    curvature: Any
    started: Array
    offsets: Any


class SecantRule(Stage):
    """A stage that works on one vector, from the last step and the change of the gradient over it."""

    reads_params: ClassVar[bool] = True
    traits = MIXING

    def blank(self, zeros: Array) -> Any:
        """What is known of the curvature at first."""
        raise NotImplementedError

    def direction(self, grad: Array, s: Array, y: Array, slots: SecantState) -> tuple[Array, Any]:
        """The direction uphill, and the new curvature. At the first step, `s` and `y` are zero."""
        raise NotImplementedError

    def start(self, ctx: Context) -> SecantState:
        zeros = jnp.zeros(sum(map(real_size, ctx.like)), ctx.dtype)
        starts = each(jnp.uint32, ctx.select(offsets(ctx.like)))
        return SecantState(zeros, zeros, self.blank(zeros), jnp.zeros((), bool), ctx.layout.bare(starts))

    def step(self, updates: Leaves, slots: SecantState, ctx: Context) -> tuple[Leaves, SecantState]:
        dtype, starts = slots.last_point.dtype, ctx.layout.read(slots.offsets)
        params, size = ctx.params(self.title), sum(map(real_size, ctx.like))
        if size != slots.last_point.size:
            raise ValueError(
                f"{self.title}: the params have {size} entries, but the state was made for "
                f"{slots.last_point.size}. Call init with the params that you pass to update."
            )

        point, grad = to_vector(params, dtype), to_vector(ctx.filled(updates), dtype)
        s = jnp.where(slots.started, point - slots.last_point, 0)
        y = jnp.where(slots.started, grad - slots.last_gradient, 0)
        result, curvature = self.resolved(ctx.count, dtype).direction(grad, s, y, slots)
        leaves = each(lambda leaf, _: leaf, to_leaves(result, ctx.like, starts), updates)
        return leaves, SecantState(point, grad, curvature, jnp.ones((), bool), slots.offsets)


def _unit_step(grad: Leaves) -> Array:
    """The factor that limits a first step to length 1."""
    return 1 / jnp.maximum(global_norm(grad), 1)


class LbfgsState(NamedTuple):
    """The last point and gradient, a `History`, and its products with that gradient."""

    params: Any
    updates: Any
    diff_params_memory: Any
    diff_updates_memory: Any
    step_change: Array
    change_change: Array
    newest: Array
    products: Array


class scale_by_lbfgs(Stage):
    """Multiply by an inverse Hessian built from the last few steps (Liu and Nocedal, 1989).

    Follow it with a negative scale and `scale_by_zoom_linesearch`, whose steps keep the estimate positive definite.

    Args:
        memory_size: How many steps to remember. Each takes 8 bytes a parameter.
        scale_init_precond: Whether to build on the identity scaled to the latest curvature, with a first
            direction no longer than 1.
    """

    memory_size: int = 10
    scale_init_precond: bool = True

    reads_params: ClassVar[bool] = True
    traits = MIXING

    def validate(self) -> None:
        check_size(self.memory_size, f"{self.title}: memory_size")

    def start(self, ctx: Context) -> LbfgsState:
        zeros = ctx.layout.slot(each(jnp.zeros_like, ctx.like))
        history = History.empty(self.memory_size, ctx.like, ctx.dtype)
        rows, products = ctx.layout.bare(history.steps), jnp.zeros((2, self.memory_size), ctx.dtype)
        return LbfgsState(zeros, zeros, rows, rows, history[2], history[3], history.newest, products)

    def step(self, updates: Leaves, slots: LbfgsState, ctx: Context) -> tuple[Leaves, LbfgsState]:
        params, grad, started = ctx.params(self.title), ctx.filled(updates), slots.newest >= 0
        last_params, last_grad, steps, changes = map(ctx.layout.read, slots[:4])
        ctx.layout.check_like(last_params, self.title, "state")
        dtype = slots.products.dtype
        old = History(steps, changes, slots.step_change, slots.change_change, slots.newest)

        def remember() -> tuple[History, Array]:
            s, y = each(jnp.subtract, params, last_params), each(jnp.subtract, grad, last_grad)
            sides = joined(s), joined(y)
            own = [row_products([part[None] for part in side], sides[1], dtype) for side in sides]
            return old.pushed(s, y), jnp.concatenate(own)

        def begin() -> tuple[History, Array]:
            return old._replace(newest=old.newest + self.memory_size), jnp.zeros(2, dtype)

        # The `cond` also keeps XLA from fusing the new rows into their readers, for which it would copy them all.
        history, own = jax.lax.cond(started, remember, begin)
        products = history.products(grad)
        # y is a difference of gradients, so its products with the older pairs need no pass of their own.
        history = history.linked((products - slots.products).at[:, history.newest].set(own))
        scale: Any = 1
        if self.scale_init_precond:
            informed = started & jnp.isfinite(own).all()
            scale = jax.lax.cond(informed, lambda: history.scale(1), lambda: _unit_step(grad).astype(dtype))
        result = each(lambda leaf, _: leaf, history.solve(grad, products, scale), updates)
        # The condition always holds. It makes XLA wait until the old values are read, and not copy them first.
        params, grad = (each(lambda x: jnp.where(history.newest >= 0, x, 0), side) for side in (params, grad))
        trees = map(ctx.layout.write, slots[:4], (params, grad, history.steps, history.changes))
        return result, LbfgsState._make(
            (*trees, *history[2:], jnp.where(jnp.isfinite(products), products, 0))
        )


class DenseInverse(NamedTuple):
    """BFGS's matrix, and whether any pair has gone into it yet."""

    inverse_hessian: Array
    informed: Array


class scale_by_bfgs(SecantRule):
    """Multiply by a dense inverse Hessian that every step refines (Nocedal and Wright, 2006, algorithm 6.1).

    It takes fewer steps than `scale_by_lbfgs`, at n² memory and time for each. A step that shows no positive
    curvature is left out.

    Args:
        scale_init_precond: Whether to scale the first matrix to the first curvature seen.
    """

    scale_init_precond: bool = True

    def blank(self, zeros: Array) -> DenseInverse:
        if zeros.size > DENSE_LIMIT:
            raise ValueError(
                f"{self.title} keeps a matrix of n² entries, and n is {zeros.size}, above its limit of "
                f"{DENSE_LIMIT}. Use lbfgs."
            )
        return DenseInverse(jnp.eye(zeros.size, dtype=zeros.dtype), jnp.zeros((), bool))

    def direction(self, grad: Array, s: Array, y: Array, slots: SecantState) -> tuple[Array, Any]:
        inverse, informed = slots.curvature
        scale = divide(inner(s, y), inner(y, y))
        usable = (scale > 0) & jnp.isfinite(scale)
        if self.scale_init_precond:
            inverse = inverse * jnp.where(usable & ~informed, scale, 1)
            grad = grad * jnp.where(usable | informed, 1, _unit_step([grad]))
        inverse = bfgs_update(inverse, s, y)
        return times(inverse, grad), DenseInverse(inverse, informed | usable)


class scale_by_conjugate_gradient(SecantRule):
    """Add β times the last direction to the gradient, with β chosen to keep directions conjugate.

    It starts again from the gradient when β is negative or the sum would not descend. It needs a near-exact search.

    Args:
        variant: The formula for β: "polak_ribiere", "fletcher_reeves", "hestenes_stiefel" or "dai_yuan".
    """

    variant: str = "polak_ribiere"

    def validate(self) -> None:
        choices = ("polak_ribiere", "fletcher_reeves", "hestenes_stiefel", "dai_yuan")
        check_choice(self.variant, choices, f"{self.title}: variant")

    def blank(self, zeros: Array) -> Array:
        return zeros

    def direction(self, grad: Array, s: Array, y: Array, slots: SecantState) -> tuple[Array, Any]:
        last = slots.curvature
        above = inner(grad, y if self.variant in ("polak_ribiere", "hestenes_stiefel") else grad)
        if self.variant in ("polak_ribiere", "fletcher_reeves"):
            below = inner(slots.last_gradient, slots.last_gradient)
        else:
            below = -inner(last, y)
        beta = divide(above, below)
        mixed = grad + beta * last
        slope = inner(mixed, grad)
        result = jnp.where((beta > 0) & (slope > 0) & jnp.isfinite(slope), mixed, grad)
        return result, result


class scale_by_barzilai_borwein(SecantRule):
    """Multiply by the inverse of the curvature seen over the last step (Barzilai and Borwein, 1988).

    The value may rise on some steps. That is part of why it is far quicker than a fixed rate.

    Args:
        initial_step: The factor of the first step.
        max_step: The largest factor.
        variant: "long" is s·s / s·y, and "short" is s·y / y·y. Where s·y is not positive, both give ‖s‖ / ‖y‖.
    """

    initial_step: Hyper = hyper(default=1e-3, within=POSITIVE)
    max_step: Hyper = hyper(default=1e10, within="(0, inf]")
    variant: str = "long"

    traits = ISOTROPIC

    def validate(self) -> None:
        check_choice(self.variant, ("long", "short"), f"{self.title}: variant")

    def blank(self, zeros: Array) -> Array:
        return jnp.zeros((), zeros.dtype)

    def direction(self, grad: Array, s: Array, y: Array, slots: SecantState) -> tuple[Array, Any]:
        length, change = global_norm([s]), global_norm([y])
        cosine = inner(divide(s, length), divide(y, change))
        cosine = jnp.where(cosine > 0, cosine, 1)
        factor = divide(length, change) * (1 / cosine if self.variant == "long" else cosine)
        factor = jnp.where(factor > 0, factor, jnp.where(slots.started, slots.curvature, self.initial_step))
        factor = jnp.minimum(factor, self.max_step)
        return factor * grad, factor

"""Keeping params inside a set, by projecting them after each step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from gradx.core.context import Context, each, overlay
from gradx.core.module import child, show
from gradx.core.roles import DOUBTFUL, Role, has_role
from gradx.core.selectors import Mask
from gradx.core.stage import Stage
from gradx.core.state import State
from gradx.core.types import Array, Leaves, MaskOrFn
from gradx.wrappers.base import Wrapper


class AfterTheStep(Wrapper):
    """A wrapper that decides where the leaves that its `mask` chooses end up, once `tx` has made its step."""

    mask: MaskOrFn = dataclasses.field(default=None, kw_only=True)

    reads_params = True

    def validate(self) -> None:
        super().validate()
        self.assign(mask=None if self.mask is None else Mask.of(self.mask))

    def start(self, ctx: Context) -> State:
        stepping = Role.SETS_STEP, Role.HOLDS_STILL, *DOUBTFUL
        if not all(has_role(roles, *stepping) for roles in self.chosen(ctx).select(self.roles(ctx)) if roles):
            raise ValueError(
                f"{self.title} acts on steps, but no stage inside it gives a step size. "
                "Put it around the whole optimizer, learning rate included."
            )
        return self.wrapped.start(ctx)

    def chosen(self, ctx: Context) -> Context:
        return ctx if self.mask is None else ctx.only(ctx.choose(self.mask))


class projected(AfterTheStep):
    """Take `tx`'s step, and then move the params to the nearest point of a set.

        θ ← projection(θ + step)

    With `sgd` this is projected gradient descent, which finds the constrained minimum. So does any optimizer within
    a box. On other sets, one that scales each entry, such as Adam, stays feasible but settles elsewhere.

    Args:
        tx: The whole optimizer.
        projection: From a tree of params to the nearest in the set, such as
            `lambda params: gradx.projections.projection_l2_ball(params, 2.0)`. Leaves that are masked out, frozen
            or not floats are `None` in that tree.
        mask: The leaves to project: path globs, a tree of bools, or a function from the params to one. By default,
            all of them.
    """

    tx: Stage = child()
    projection: Callable[[Any], Any]

    def validate(self) -> None:
        super().validate()
        if not callable(self.projection):
            raise TypeError(
                f"projected: projection must be a function of the params, but is {show(self.projection)}."
            )

    def step(self, updates: Leaves, slots: State, ctx: Context) -> tuple[Leaves, State]:
        steps, slots = self.wrapped.step(updates, slots, ctx)
        params = self.chosen(ctx).params(self.title)
        targets = self._project(each(jnp.add, params, steps), ctx)
        return overlay(each(_step_to, targets, params), steps), slots

    def report(self, params: Leaves, slots: State, ctx: Context) -> Leaves:
        """An optimizer's average of its own iterates may lie outside the set."""
        reported = super().report(params, slots, ctx)
        if all(new is old for new, old in zip(reported, params, strict=True)):
            return params
        moves = [not has_role(roles, Role.HOLDS_STILL) for roles in self.roles(ctx)]
        return overlay(self._project(self.chosen(ctx).only(moves).select(reported), ctx), reported)

    def _project(self, leaves: Leaves, ctx: Context) -> Leaves:
        if all(leaf is None for leaf in leaves):
            return leaves
        results = ctx.layout.align(self.projection(ctx.layout.tree(leaves)), "What projection returns")
        ctx.layout.check_like(results, self.title, "projection")
        return each(lambda result, leaf: jnp.asarray(result, leaf.dtype), results, leaves)


def _step_to(target: Array, param: Array) -> Array:
    """The difference, less its last digit if adding it would round to a point past the target, and past a bound."""
    step = target - param
    if jnp.iscomplexobj(step):
        return step
    overshoots = jnp.where(step > 0, param + step > target, param + step < target)
    return jnp.where(overshoots, step * (1 - jnp.finfo(step.dtype).eps), step)

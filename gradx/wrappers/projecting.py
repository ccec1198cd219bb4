"""Keeping params inside a set, by projecting them after each step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core.compatibility import Placed, placed_stages
from gradx.core.context import Context, Withheld, each, overlay
from gradx.core.dependence import is_entrywise
from gradx.core.factors import scaled
from gradx.core.module import child, show
from gradx.core.numerics import divide, sqrt
from gradx.core.roles import DOUBTFUL, Role, has_role
from gradx.core.selectors import Mask
from gradx.core.stage import Stage
from gradx.core.state import State
from gradx.core.traits import ISOTROPIC, Traits
from gradx.core.types import Array, Leaves, MaskOrFn
from gradx.rules.clipping import shrinkage
from gradx.wrappers.base import Wrapper

_NO_INNER_GRADIENT = Withheld(
    "projected must adjust each gradient for this set and optimizer, but a stage inside it takes gradients of its own. "
    "Put projected inside sam, around the optimizer that descends."
)


class AfterTheStep(Wrapper):
    """A wrapper that decides where the leaves that its `mask` chooses end up, once `tx` has made its step."""

    mask: MaskOrFn = dataclasses.field(default=None, kw_only=True)

    reads_params = True

    def validate(self) -> None:
        super().validate()
        self.assign(mask=None if self.mask is None else Mask.of(self.mask))

    @property
    def traits(self) -> Traits:
        return ISOTROPIC.but(constrains=True, constraint_mask=self.mask)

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

    With `sgd` this is projected gradient descent. An optimizer that scales each entry, such as Adam, finds the
    constrained minimum too. Unless the set is a box, it is then given the gradient without the part that points out of
    the set, which costs a second projection and a trial step. An optimizer that mixes entries, as Muon does, or keeps
    its own iterate, as Schedule-Free does, is refused.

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
        params = self.chosen(ctx).params(self.title)
        if not self._is_isotropic(ctx) and not self._is_box(ctx):
            if "grad_fn" in self.needs:
                ctx = ctx.but(extra=ctx.extra | {"grad_fn": _NO_INNER_GRADIENT})
            updates = overlay(self._gradient_mapping(updates, slots, ctx), updates)
        steps, slots = self.wrapped.step(updates, slots, ctx)
        targets = self._project(each(jnp.add, params, steps), ctx)
        return overlay(each(_step_to, targets, params), steps), slots

    def report(self, params: Leaves, slots: State, ctx: Context) -> Leaves:
        """An optimizer's average of its own iterates may lie outside the set."""
        reported = super().report(params, slots, ctx)
        if all(new is old for new, old in zip(reported, params, strict=True)):
            return params
        return overlay(self._project(self._moving(ctx).select(reported), ctx), reported)

    def _moving(self, ctx: Context) -> Context:
        """The leaves that are projected."""
        return self.chosen(ctx).only([not has_role(roles, Role.HOLDS_STILL) for roles in self.roles(ctx)])

    def _is_isotropic(self, ctx: Context) -> bool:
        """Whether `tx` treats all the projected entries alike, as `sgd` does."""
        moving = self._moving(ctx)
        for placed in placed_stages(Placed(self.tx, ctx)):
            reached = [
                leaf is not None
                for leaf, projected in zip(placed.ctx.like, moving.like, strict=True)
                if projected is not None
            ]
            if any(reached) and not (all(reached) and placed.stage.traits.isotropic):
                return False
        return True

    def _is_box(self, ctx: Context) -> bool:
        """Whether the projection treats each entry by itself."""
        leaves = self._moving(ctx).like
        try:
            return is_entrywise(lambda params, _: (self._project(params, ctx), None), [leaves], norms=False)
        except jax.errors.JAXTypeError:  # It runs only eagerly. The gradient mapping suits any set.
            return False

    def _gradient_mapping(self, grads: Leaves, slots: State, ctx: Context) -> Leaves:
        """(θ − projection(θ − t · g)) / t, which for any t and a convex set is zero only at the minimum.

        The gradient itself points out of the set there. Scaled entry by entry, it would push the params along the
        boundary.
        """
        trial, _ = self.wrapped.step(grads, slots, ctx)
        grads = each(lambda grad, _: grad, self.chosen(ctx).select(grads), trial)
        params = each(lambda param, _: param, ctx.like, grads)
        size, stride, slope = (
            ctx.norm(each(lambda x, _: x, leaves, grads)) for leaves in (params, trial, grads)
        )
        # The probe must shrink with the steps, or noise would bias it. It must shrink more slowly than they do, or
        # params that jitter across the boundary would bring the outward part back.
        reach = jnp.maximum(stride, sqrt(stride) * sqrt(size))
        # The floor keeps rounding from swamping the difference, and serves when the trial is no step at all.
        reach = jnp.maximum(reach, size * jnp.finfo(ctx.dtype).eps ** 0.5)
        time = divide(reach, slope)
        usable = jnp.isfinite(time) & (time > 0)
        time = jnp.where(usable, time, 1)
        times = [-time if has_role(roles, Role.MAXIMIZES) else time for roles in self.roles(ctx)]
        probes = each(lambda param, grad, t: param - t.astype(grad.dtype) * grad, params, grads, times)

        def mapped(grad: Array, param: Array, probe: Array, target: Array, t: Array) -> Array:
            return jnp.where(usable & (target != probe), (param - target) / t.astype(grad.dtype), grad)

        results = each(mapped, grads, params, probes, self._project(probes, ctx), times)
        # It is longer than the gradient only if the params start outside the set.
        return scaled(results, shrinkage(ctx.norm(results), jnp.where(usable, slope, jnp.inf)))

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

"""Other people's transformations inside ours, and ours inside theirs."""

from __future__ import annotations

import functools
import sys
from typing import Any

import jax

from gradx.core.context import Context, each
from gradx.core.eval_points import eval_point_in
from gradx.core.module import call_repr, show
from gradx.core.pair import GradientTransformation, GradientTransformationExtraArgs
from gradx.core.roles import Role
from gradx.core.stage import Stage
from gradx.core.state import find_slots
from gradx.core.traits import Traits
from gradx.core.types import Leaves, TransformInitFn, TransformUpdateFn


class Foreign(Stage):
    """An `(init, update)` pair as a stage. It sees float32 trees, with `None` for leaves out of play."""

    init_fn: TransformInitFn
    update_fn: TransformUpdateFn

    traits = Traits(key="custom", may_keep_nothing=True)

    def role(self) -> Role:
        return Role.FOREIGN

    def start(self, ctx: Context) -> Any:
        state = self.init_fn(ctx.layout.tree(ctx.like))
        for slots in find_slots(state, lambda node: hasattr(type(node), "refuse_nesting")):
            slots.refuse_nesting()
        return state if jax.tree.leaves(state) else None

    def report(self, params: Leaves, slots: Any, ctx: Context) -> Leaves:
        return eval_point_in(slots, params, ctx)

    def step(self, updates: Leaves, slots: Any, ctx: Context) -> tuple[Leaves, Any]:
        like = ctx.layout.tree(ctx.like)
        state = self.init_fn(like) if slots is None else slots
        if slots is None and jax.tree.leaves(state):
            raise ValueError(f"This state has no slots for {self!r}. Pass the state that init made.")
        tree, state = self.update_fn(
            ctx.layout.tree(ctx.filled(updates)),
            state,
            like if ctx.has_params else None,
            **(ctx.extra if self.keywords else {}),
        )
        results = ctx.select(ctx.layout.align(tree, f"What {self!r} returns"))
        ctx.layout.check_like(results, repr(self), "update")
        return each(lambda result, _: result, results, updates), state if jax.tree.leaves(state) else None

    def __repr__(self) -> str:
        return call_repr("GradientTransformation", [show(self.init_fn), show(self.update_fn)])


class ForeignExtraArgs(Foreign):
    """A pair that is given every extra keyword."""

    keywords = ("value", "grad", "value_fn")


def as_stage(tx: Any) -> Stage:
    """Any transformation as a gradx pytree: one of ours, one of Optax's, or an `(init, update)` pair.

    Args:
        tx: The transformation. One that is a `Stage` already is returned as it is.
    """
    if isinstance(tx, Stage):
        return tx
    functions = (tx.init, tx.update) if hasattr(tx, "init") and hasattr(tx, "update") else tx
    if isinstance(tx, type) or not (
        isinstance(functions, tuple) and list(map(callable, functions)) == [True, True]
    ):
        remedy = (
            " Call it to make one."
            if callable(tx)
            else " Pass each one as its own argument." * isinstance(tx, list)
        )
        raise TypeError(f"Expected a gradient transformation, but got {show(tx)}.{remedy}")
    optax_type = getattr(sys.modules.get("optax"), "GradientTransformationExtraArgs", ())
    takes_extra = isinstance(tx, (GradientTransformationExtraArgs, optax_type))
    return (ForeignExtraArgs if takes_extra else Foreign)(*functions)


def with_extra_args_support(tx: GradientTransformation) -> GradientTransformationExtraArgs:
    """`tx`, with an `update` that accepts extra keywords and ignores those that it does not take.

    Args:
        tx: One of gradx's or Optax's transformations, or an `(init, update)` pair.
    """
    if isinstance(tx, Stage):
        return tx
    stage = as_stage(tx)
    assert isinstance(stage, Foreign)
    update = stage.update_fn if stage.keywords else functools.partial(_without_extra, stage.update_fn)
    return GradientTransformationExtraArgs(stage.init_fn, update)


def _without_extra(update: TransformUpdateFn, updates: Any, state: Any, params: Any = None, **_: Any) -> Any:
    return update(updates, state, params)


def to_optax(tx: GradientTransformation) -> Any:
    """`tx` as an instance of Optax's own type, for libraries that check it, such as NumPyro.

    `init` then allows leaves that get no step size, since a later stage of an Optax chain may give them one.

    Args:
        tx: The transformation to hand over. Optax must be installed.
    """
    import optax

    stage = as_stage(tx)
    return optax.GradientTransformationExtraArgs(
        functools.partial(stage.init, whole_optimizer=False), stage.update
    )

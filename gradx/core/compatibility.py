"""Which stages cannot work together, by what they declare in their `Traits`.

A stage that declares nothing, such as one of Optax's, is traced, and is judged by its operations.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.context import Context, each
from gradx.core.dependence import is_entrywise, reads_values
from gradx.core.pipeline import Step
from gradx.core.roles import Role
from gradx.core.types import Leaves

_UNDECLARED = (
    " That was found by tracing it, since it declares nothing. If the finding is too strict, use gradx's own version "
    "of it, or make it a gradx stage that has `traits`."
)


class Placed(NamedTuple):
    """A stage, and where it stands in a whole transformation.

    Attributes:
        ctx: The context of the leaves that reach it, or `None` if the params are not known yet.
        wrappers: The stages that hold it, from the outermost.
        masked: Whether it may act on only some of the leaves.
    """

    stage: Step
    ctx: Any
    wrappers: tuple[Step, ...] = ()
    masked: bool = False

    def is_inside(self, wrapper: Step) -> bool:
        """Whether `wrapper` holds this stage, at any depth."""
        return any(wrapper is one for one in self.wrappers)


def check_stages(tx: Step, ctx: Context | None = None) -> None:
    """Raise if two stages of `tx` would give a wrong result together.

    Without a `ctx`, as when `tx` is built, whatever depends on the leaves is left for `init` to find.
    """
    stages = list(placed_stages(Placed(tx, ctx)))
    for one in stages:
        if one.stage.traits.constrains:
            _check_constraint(one, stages)
        for wrapper in one.wrappers:
            if wrapper.traits.alters_steps:
                _check_inside(wrapper, one)


def placed_stages(whole: Placed) -> Iterator[Placed]:
    """Each stage that decides a step, at any depth."""
    pipeline = whole.stage.pipeline
    contexts = [None] * len(pipeline.parts) if whole.ctx is None else pipeline.contexts(whole.ctx)
    for (stage, masks, _), ctx in zip(pipeline.parts, contexts, strict=True):
        if ctx is not None and all(leaf is None for leaf in ctx.like):
            continue
        masked = whole.masked or bool(masks)
        yield Placed(stage, ctx, whole.wrappers, masked)
        for inner in stage.governing(None):
            own = inner.confine(ctx) if inner.confine and ctx is not None else ctx
            wrappers = (*whole.wrappers, stage)
            yield from placed_stages(Placed(inner.stage, own, wrappers, masked or bool(inner.confine)))


def _check_constraint(constraint: Placed, stages: list[Placed]) -> None:
    name, mask = constraint.stage.title, constraint.stage.traits.constraint_mask
    if constraint.ctx is None and (constraint.masked or mask is not None):
        return
    held = constraint.ctx
    if mask is not None:
        held = held.only(held.choose(mask))
    for other in stages:
        # A wrapper that alters steps has its own say about a constraint inside it.
        holds_it = other.stage.traits.alters_steps and constraint.is_inside(other.stage)
        if holds_it or not _share_leaves(held, other.ctx):
            continue
        _check_iterate(constraint.stage, other)
        if constraint.stage.traits.hides_held_gradients and other.is_inside(constraint.stage):
            continue
        if _mixes_entries(other):
            raise ValueError(
                f"{name} cannot be used with {_name(other.stage)}, which mixes entries: the gradient of an entry that "
                "is held at a bound would keep pushing the others, so the run could miss the minimum. Use an optimizer "
                "such as sgd or adam for the constrained leaves, with partition or mask= to keep the two apart. For "
                "a smooth function in a box, use minimize(..., bounds=...)."
                + _how_found(other.stage.traits.mixes_entries)
            )


def _check_inside(wrapper: Step, inner: Placed) -> None:
    if inner.stage.traits.constrains and not wrapper.traits.keeps_constraints:
        raise ValueError(
            f"{wrapper.title} would change the steps after {inner.stage.title} has placed them, and so break the "
            f"constraint. {wrapper.traits.remedy.format(other=inner.stage.title)}"
        )
    if inner.stage.traits.jumps_back:
        raise ValueError(
            f"{wrapper.title} would change the steps by which {inner.stage.title} returns to earlier params. "
            f"Put {wrapper.title} inside {inner.stage.title}, around the optimizer."
        )
    _check_iterate(wrapper, inner)


def _check_iterate(changer: Step, other: Placed) -> None:
    if not _keeps_iterate(other):
        return
    if changer.traits.keeps_iterate:
        remedy = "Both keep one, so use only one of them."
    else:
        remedy = other.stage.traits.remedy.format(other=changer.title)
    raise ValueError(
        f"{changer.title} changes the steps of {_name(other.stage)}, which keeps an iterate of its own and would not "
        f"learn of the change, so the run could miss the minimum. {remedy}"
        + _how_found(other.stage.traits.keeps_iterate)
    )


def _share_leaves(one: Context | None, other: Context | None) -> bool:
    if one is None or other is None:
        return True
    return any(a is not None and b is not None for a, b in zip(one.like, other.like, strict=True))


def _first_slots(placed: Placed, params: Leaves) -> Any:
    return placed.stage.start(placed.ctx.but(like=params)) if placed.stage.stateful else None


def _keeps_iterate(placed: Placed) -> bool:
    """What the stage declares, or else whether it starts from the params' values or reports another point."""
    stage, ctx = placed.stage, placed.ctx
    if stage.traits.keeps_iterate is not None or ctx is None:
        return bool(stage.traits.keeps_iterate)

    def other_point(params: Leaves) -> Leaves:
        reported = stage.report(params, _first_slots(placed, params), ctx.but(like=params))
        return [new for new, old in zip(reported, params, strict=True) if new is not old]

    first_slots = functools.partial(_first_slots, placed)
    return reads_values(first_slots, ctx.like) or reads_values(other_point, ctx.like)


def _mixes_entries(placed: Placed) -> bool:
    """What the stage declares, or else whether one step of it does more than scale each entry."""
    stage, ctx = placed.stage, placed.ctx
    if stage.traits.mixes_entries is not None or ctx is None:
        return bool(stage.traits.mixes_entries)

    def step(updates: Leaves, params: Leaves, slots: Any) -> tuple[Leaves, Any]:
        extra = {"value": jnp.zeros((), ctx.dtype)} if "value" in stage.keywords else {}
        return stage.step(updates, slots, ctx.but(like=params, extra=extra))

    slots = jax.eval_shape(functools.partial(_first_slots, placed), ctx.like)
    try:
        return not is_entrywise(step, [each(jnp.zeros_like, ctx.like), ctx.like], slots, norms=True)
    except TypeError:  # It cannot be traced, or needs more than the loss's value, as a line search does.
        return True


def _name(stage: Step) -> str:
    return "a transformation that is not gradx's" if stage.role() is Role.FOREIGN else stage.title


def _how_found(declared: bool | None) -> str:
    return _UNDECLARED if declared is None else ""

"""The way in and out of the outermost transformation: from trees to wide leaves and back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import carry, gaps, precision
from gradx.core.compatibility import check_stages
from gradx.core.context import Context, each, overlay
from gradx.core.layout import Layout
from gradx.core.pipeline import Step
from gradx.core.roles import Role, check_coverage, has_role
from gradx.core.settings import has_settings
from gradx.core.sharding import axis_names, on_mesh_of
from gradx.core.state import State
from gradx.core.types import Leaves, Params, Updates


@contextlib.contextmanager
def lenient_promotion() -> Iterator[None]:
    """Let rules mix real with complex and broadcast freely, whatever the user's settings. Results are cast."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def is_concrete(tree: Any) -> bool:
    """Whether `tree` holds only values that `jit` takes, none of them traced: the sign of an eager call."""
    leaves = jax.tree.leaves(tree)
    kinds = set(map(type, leaves))
    return all(
        issubclass(kind, jax.Array | np.ndarray | np.generic | float)
        and not issubclass(kind, jax.core.Tracer)
        for kind in kinds
    ) and not (float in kinds and has_settings(tree, leaves))


def floats(leaves: Leaves) -> Leaves:
    """`leaves`, with `None` for those that an optimizer leaves alone."""
    return [leaf if precision.is_float(leaf) else None for leaf in leaves]


def open_params(params: Params, state: State | None = None) -> Context:
    """A context over `params`, which for 16-bit leaves holds the float32 values that they stand for."""
    layout = Layout(params)
    like = each(precision.widen, floats(layout.leaves))
    if isinstance(state, State) and state.carry is not None:
        owed = each(carry.exact_value, floats(layout.leaves), layout.read(state.carry))
        like = overlay(owed, like)
    return Context(layout, like, has_params=True, count=getattr(state, "count", 0))


def init(stage: Step, params: Params, whole_optimizer: bool) -> State:
    """`stage.init`."""
    with lenient_promotion():
        ctx = open_params(params).but(count=np.int32(0))
        if any(one.traits.constrains or one.traits.alters_steps for one in stage.pipeline.descendants()):
            check_stages(stage, ctx)
        passed = stage.pipeline.roles(ctx)
        if whole_optimizer:
            check_coverage(passed, ctx)
        # The updates of a whole optimizer are steps, even if someone else's code sets their size.
        stepping = (Role.SETS_STEP, Role.MAY_SET_STEP, *[Role.FOREIGN] * whole_optimizer)
        carried = [
            like if has_role(roles, *stepping) and precision.is_narrow(precision.dtype_of(param)) else None
            for param, like, roles in zip(ctx.layout.leaves, ctx.like, passed, strict=True)
        ]
        state = stage.pipeline.start(ctx, jnp.zeros((), jnp.int32))
        if any(leaf is not None for leaf in carried):
            state = state._replace(carry=ctx.layout.slot(carried))
        return on_mesh_of(params, _unaliased(state, params))


def _unaliased(state: State, params: Params) -> State:
    """Copy any slot that is a param or another slot, since one buffer cannot be donated twice."""
    seen = {id(leaf) for leaf in jax.tree.leaves(params)}

    def own(leaf: Any) -> Any:
        shared = id(leaf) in seen and isinstance(leaf, jax.Array)
        seen.add(id(leaf))
        return jnp.copy(leaf) if shared else leaf

    return jax.tree.map(own, state)


def update(
    stage: Step,
    gradients: Updates,
    state: State,
    params: Params | None,
    extra: dict[str, Any],
    split: Any = None,
) -> tuple[Updates, State]:
    """`stage.update`."""
    axes = axis_names(extra.get("axis_name"))
    stages = stage.pipeline.descendants() if axes else ()
    if unable := [
        one.title for one in stages if not (one.traits.ignores_layout or one.traits.handles_shards)
    ]:
        raise ValueError(
            f"{unable[0]} cannot work on one shard of a leaf at a time, so it does not take axis_name. "
            "Call update under jit, outside shard_map or pmap, where it sees whole arrays."
        )
    with lenient_promotion():
        ctx, grads = _open_gradients(stage, gradients, state, params)
        layout = ctx.layout
        wide = each(lambda grad, like: precision.cast(grad, like.dtype), grads, ctx.like)
        _check_carry(stage, state, ctx)
        filled, inner = wide, ctx.but(extra=extra, axes=axes, split=split)
        if any(update is None for update in wide):
            filled, inner = gaps.fill(wide, state, inner)
        steps, new_state = stage.pipeline.step(filled, state, inner)
        steps = each(lambda step, like: precision.cast(step, like.dtype), steps, ctx.like)

        settled: Leaves = [None] * len(steps)
        if state.carry is not None:
            carried = each(lambda value, _: value, ctx.like, layout.read(state.carry))
            settled = each(carry.take_step, steps, layout.leaves, carried)
            new_state = new_state._replace(
                carry=layout.write(state.carry, each(lambda pair: pair[1], settled))
            )
        # Without params and without a carry, a stepped leaf is known to have 32 bits or more.
        narrow = any(
            w is not None and w.dtype != precision.dtype_of(g) for w, g in zip(wide, grads, strict=True)
        )
        passed = stage.pipeline.roles(ctx) if narrow and params is None else [frozenset()] * len(steps)
        updates = [
            pair[0]
            if pair is not None
            else _finish(step, leaf, grad, has_role(roles, Role.SETS_STEP, Role.MAY_SET_STEP))
            for pair, step, leaf, grad, roles in zip(
                settled, steps, layout.leaves, grads, passed, strict=True
            )
        ]
        return layout.tree(layout.but_settings(updates)), new_state


def _check_carry(stage: Step, state: State, ctx: Context) -> None:
    """Raise if params have been cast to or from 16 bits since `init`, after which steps would be lost."""
    leaves = floats(ctx.layout.leaves) if ctx.has_params else []
    narrow = [leaf is not None and precision.is_narrow(precision.dtype_of(leaf)) for leaf in leaves]
    carried = [None] * len(narrow) if state.carry is None else ctx.layout.read(state.carry)
    odd = [index for index, value in enumerate(carried) if narrow[index] != (value is not None)]
    passed = stage.pipeline.roles(ctx) if odd else []
    for index in odd:
        if not narrow[index] or has_role(passed[index], Role.SETS_STEP):
            raise ValueError(
                f"The param at {ctx.layout.name(index)} is {precision.dtype_of(leaves[index])}, but had another "
                "type when the optimizer's state was made. Cast the params before calling init, and pass its state."
            )


def _open_gradients(stage: Step, gradients: Updates, state: State, params: Params) -> tuple[Context, Leaves]:
    if params is None:
        if state.carry is not None:
            raise ValueError(
                "With 16-bit params, update must see them to make up for what rounding drops. "
                "Call update(grads, state, params)."
            )
        layout = Layout(gradients)
        if any(leaf is None for leaf in layout.leaves):
            layout = Layout(gaps.outline(gradients, state))
        like, grads = each(precision.widen, floats(layout.leaves)), layout.align(gradients, stage.title)
        return Context(layout, like, has_params=False, count=state.count), layout.but_settings(floats(grads))
    ctx = open_params(params, state)
    grads = ctx.select(ctx.layout.align(gradients, f"{stage.title}: the tree of gradients"))
    grads = [None if getattr(grad, "dtype", None) == jax.dtypes.float0 else grad for grad in grads]
    ctx.layout.check_like(grads, stage.title, "gradient")
    return ctx, ctx.layout.but_settings(grads)


def _finish(step: Any, leaf: Any, grad: Any, stays_wide: bool) -> Any:
    """The update of a leaf that has no carry."""
    if step is None:
        numeric = hasattr(leaf, "dtype") and (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool)
        # Adding -0.0 changes no bit, whereas adding 0.0 turns a param of -0.0 into 0.0.
        return jnp.full_like(leaf, -0.0) if numeric or precision.is_float(leaf) else None
    stays_wide = stays_wide or grad is None or precision.dtype_of(grad) != precision.dtype_of(leaf)
    return step if stays_wide else precision.cast(step, precision.dtype_of(leaf))

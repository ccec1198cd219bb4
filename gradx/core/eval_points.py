"""The point to evaluate, read from a state alone, where someone else's transformation hides the stages.

gradx's slots that stand for such a point have a method `eval_point(params, read)`. Optax's are known by their types.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from gradx.core.context import Context, each, overlay
from gradx.core.state import find_slots
from gradx.core.types import Array, Leaves

# From a slot to its value for each leaf.
Reader: TypeAlias = Callable[[Any], Leaves]


def is_from_optax(node: Any, name: str) -> bool:
    """Whether `node` is of the type that Optax exports as `name`. It cannot be, if Optax was never imported."""
    modules = (sys.modules.get(module) for module in ("optax", "optax.contrib"))
    return isinstance(node, tuple(getattr(module, name, ()) for module in modules))


def eval_point_in(state: Any, params: Leaves, ctx: Context) -> Leaves:
    """The point to evaluate under any optimizer's `state`."""

    def is_masked(node: Any) -> bool:
        return is_from_optax(node, "MaskedNode")

    def read(slot: Any) -> Leaves:
        slot = jax.tree.map(lambda node: None if is_masked(node) else node, slot, is_leaf=is_masked)
        leaves = ctx.select(ctx.layout.align(slot, "eval_params: the optimizer's copy of the params"))
        ctx.layout.check_like(leaves, "eval_params", "state")
        return leaves

    return _eval_point(state, params, read)


def _eval_point(state: Any, params: Leaves, read: Reader) -> Leaves:
    def has_point(node: Any) -> bool:
        is_optax = is_from_optax(node, "ScheduleFreeState") or is_from_optax(node, "SAMState")
        return is_optax or hasattr(type(node), "eval_point")

    for slots in find_slots(state, has_point):
        if is_from_optax(slots, "ScheduleFreeState"):
            params = schedule_free_average(params, read(slots.z), jnp.asarray(slots.b1))
        elif is_from_optax(slots, "SAMState"):
            params = sam_eval_point(slots, params, read)
        else:
            params = slots.eval_point(params, read)
    return params


def schedule_free_average(params: Leaves, z: Leaves, b1: Array) -> Leaves:
    """The average x, where the params are y = b1 x + (1 - b1) z."""
    reach = (1 - b1) / b1
    return overlay(each(lambda y, z: y + reach.astype(y.dtype) * (y - z.astype(y.dtype)), params, z), params)


def before_climb(params: Leaves, cache: Leaves, steps_since_sync: Array) -> Leaves:
    """Where SAM's current climb began."""
    return each(lambda param, kept: jnp.where(steps_since_sync == 0, param, kept), params, cache)


def sam_eval_point(slots: Any, params: Leaves, read: Reader) -> Leaves:
    """The point to evaluate under SAM, whose slots are alike in gradx and in Optax."""
    if slots.cache is not None:
        params = overlay(before_climb(params, read(slots.cache), slots.steps_since_sync), params)
    return _eval_point(slots.opt_state, params, read)

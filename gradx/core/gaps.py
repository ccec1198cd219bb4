"""A leaf whose gradient is `None` now, but which had one earlier in the same cycle of an accumulator.

Such a leaf must move when the cycle ends, whereas one that had no gradient at all must not. Only the running
program knows which it is. So it gets zeros, and `Context.active` says whether to keep what comes of them.

An accumulator's slots take part through a method `pending()`, which gives each tree of sums with whether its cycle
is under way. An entry of such a tree is +0.0 until it has had a gradient.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core.context import Context
from gradx.core.layout import is_position
from gradx.core.state import State
from gradx.core.types import Array, Leaves, Updates


def pending_sums(state: Any) -> Iterator[tuple[Any, Array]]:
    """What `pending` gives for every accumulator in `state`."""

    def accumulates(node: Any) -> bool:
        return isinstance(node, tuple) and hasattr(type(node), "pending")

    for node in filter(accumulates, jax.tree.leaves(state, is_leaf=accumulates)):
        yield from node.pending()


def outline(gradients: Updates, state: State) -> Updates:
    """For a call without params: `gradients`, with arrays of the right shape for any that are being summed."""
    for sums, _ in pending_sums(state):
        try:
            gradients = jax.tree.map(
                lambda g, kept: kept if g is None else g, gradients, sums, is_leaf=is_position
            )
        except ValueError:  # The accumulator says what is wrong, with the remedy.
            break
    return gradients


def fill(updates: Leaves, state: State, ctx: Context) -> tuple[Leaves, Context]:
    """`updates` with zeros in the gaps, and a context that says which of those leaves are active."""
    gaps = [index for index, like in enumerate(ctx.like) if like is not None and updates[index] is None]
    active: dict[int, Array] = {}
    for tree, under_way in pending_sums(state) if gaps else ():
        sums = ctx.layout.read(tree)
        for index in gaps:
            if (kept := sums[index]) is not None:
                touched = jnp.any((kept != 0) | jnp.signbit(kept.real))
                active[index] = active.get(index, False) | (under_way & touched)
    filled = [jnp.zeros_like(ctx.like[i]) if i in active else update for i, update in enumerate(updates)]
    return filled, ctx.but(active=active)

"""Transformations made from a user's function of the updates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from gradx.core.context import Context
from gradx.core.foreign import Foreign
from gradx.core.roles import Role
from gradx.core.stage import Stage
from gradx.core.traits import ISOTROPIC
from gradx.core.types import Array, Leaves, Params, Updates


class stateless(Stage):
    """A transformation that returns `f(updates, params)` and keeps no state.

    Args:
        f: From the whole tree of updates, and the params or `None`, to a tree of the same structure.
    """

    f: Callable[[Updates, Params | None], Updates]

    def role(self) -> Role:
        return Role.UNKNOWN

    def apply(self, updates: Updates, params: Params | None) -> Updates:
        """The new updates, as a tree."""
        return self.f(updates, params)

    def step(self, updates: Leaves, slots: None, ctx: Context) -> tuple[Leaves, None]:
        pair = Foreign(lambda params: (), lambda tree, state, params: (self.apply(tree, params), state))
        return pair.step(updates, slots, ctx)


class stateless_with_tree_map(stateless):
    """A transformation that applies `f(update, param)` to each leaf. Without params, `param` is `None`.

    Args:
        f: From one leaf's update and its param to the new update, of the same shape.
    """

    f: Callable[[Array, Array | None], Array]

    def apply(self, updates: Updates, params: Params | None) -> Updates:
        if params is None:
            return jax.tree.map(lambda update: self.f(update, None), updates)
        return jax.tree.map(self.f, updates, params)


class SnapshotState(NamedTuple):
    measurement: dict[str, Any]


class snapshot(Stage):
    """Keep `measure(updates)` in the state, where `gradx.tree.get(state, measure_name)` finds it.

    Args:
        measure_name: The name to look it up by. Pick one that no slot has.
        measure: From the updates at this point of the chain to arrays of fixed shape, such as
            `gradx.tree.norm`. `init` calls it too, on a tree like the params.
    """

    measure_name: str
    measure: Callable[[Updates], Any]

    traits = ISOTROPIC

    def _measured(self, leaves: Leaves, ctx: Context) -> SnapshotState:
        return SnapshotState({self.measure_name: self.measure(ctx.layout.tree(ctx.filled(leaves)))})

    def start(self, ctx: Context) -> SnapshotState:
        return self._measured(ctx.like, ctx)

    def step(self, updates: Leaves, slots: SnapshotState, ctx: Context) -> tuple[Leaves, SnapshotState]:
        return updates, self._measured(updates, ctx)

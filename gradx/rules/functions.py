"""Transformations made from a user's function of the updates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from gradx.core.context import Context
from gradx.core.foreign import Foreign
from gradx.core.roles import Role
from gradx.core.stage import Stage
from gradx.core.types import Array, Leaves, Params, Updates


class stateless(Stage):
    """A transformation that returns `f(updates, params)` and keeps no state."""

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
    """A transformation that applies `f(update, param)` to each leaf. Without params, `param` is `None`."""

    f: Callable[[Array, Array | None], Array]

    def apply(self, updates: Updates, params: Params | None) -> Updates:
        if params is None:
            return jax.tree.map(lambda update: self.f(update, None), updates)
        return jax.tree.map(self.f, updates, params)


class SnapshotState(NamedTuple):
    measurement: dict[str, Any]


class snapshot(Stage):
    """Keep `measure(updates)` in the state, where `gradx.tree.get(state, measure_name)` finds it."""

    measure_name: str
    measure: Callable[[Updates], Any]

    def _measured(self, leaves: Leaves, ctx: Context) -> SnapshotState:
        return SnapshotState({self.measure_name: self.measure(ctx.layout.tree(ctx.filled(leaves)))})

    def start(self, ctx: Context) -> SnapshotState:
        return self._measured(ctx.like, ctx)

    def step(self, updates: Leaves, slots: SnapshotState, ctx: Context) -> tuple[Leaves, SnapshotState]:
        return updates, self._measured(updates, ctx)

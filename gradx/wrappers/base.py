"""What wrappers share: an inner transformation, and a way to skip it without copying its state."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from gradx.core.context import Context, each
from gradx.core.foreign import as_stage
from gradx.core.pipeline import Pipeline
from gradx.core.ranges import is_traced
from gradx.core.roles import Marks
from gradx.core.stage import Nested, Stage
from gradx.core.state import State
from gradx.core.types import Array, Leaves

COUNT = "[1, 2147483647]"


def zero_count() -> Array:
    """A new counter."""
    return jnp.zeros((), jnp.int32)


class Wrapper(Stage):
    """A stage around one other transformation."""

    inner_field: ClassVar[str] = "inner"
    """The field that holds the transformation."""
    inner_slot: ClassVar[str] = "inner_state"
    """The slot that holds its state."""

    def validate(self) -> None:
        self.assign(**{self.inner_field: as_stage(getattr(self, self.inner_field))})

    @property
    def wrapped(self) -> Pipeline:
        """The inner transformation, ready to run."""
        return getattr(self, self.inner_field).pipeline

    def nested(self, slots: Any) -> list[Nested]:
        return [Nested(getattr(self, self.inner_field), getattr(slots, self.inner_slot, None))]

    def marks(self, ctx: Context) -> list[Marks]:
        return self.wrapped.marks(ctx)

    def report(self, params: Leaves, slots: Any, ctx: Context) -> Leaves:
        return self.wrapped.report(params, getattr(slots, self.inner_slot), ctx)

    def step_if(
        self, go: Array, updates: Leaves, state: State, ctx: Context, otherwise: Leaves | None = None
    ) -> tuple[Leaves, State]:
        """Step the inner transformation, which has its own clock, if `go`. If not, give `otherwise` or zeros."""
        inner = self.wrapped
        fallback = (
            each(lambda update: jnp.full_like(update, -0.0), updates) if otherwise is None else otherwise
        )
        if not inner.replayable:
            return _either(go, lambda: inner.step(updates, state, ctx.but()), fallback, state)
        # A `cond` that returned updates would write out a whole tree of zeros. So only the state goes through
        # it, and the updates are emitted afterwards, in the same pass that applies them.
        if not ctx.replay:
            state = _cond(go, lambda: inner.step(updates, state, ctx.but())[1], lambda: state)
        before = state._replace(count=jnp.maximum(state.count - 1, 0))
        emitted, _ = inner.step(updates, before, ctx.but(replay=True))
        return each(lambda update, other: jnp.where(go, update, other), emitted, fallback), state


def _cond(go: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    # Called eagerly, `lax.cond` would compile both branches at every step.
    return jax.lax.cond(go, if_true, if_false) if is_traced(go) else (if_true if go else if_false)()


def _either(
    go: Array, step: Callable[[], tuple[Leaves, State]], fallback: Leaves, state: State
) -> tuple[Leaves, State]:
    still: list[bool] = []

    def take() -> tuple[Leaves, State]:
        updates, new_state = step()
        still[:] = [update is None for update in updates]
        # Both branches must return the same leaves, of the same types.
        pairs = zip(updates, fallback, strict=True)
        return [b if a is None or b is None else a.astype(b.dtype) for a, b in pairs], new_state

    updates, state = _cond(go, take, lambda: (fallback, state))
    if not still:  # Skipped eagerly.
        jax.eval_shape(take)
    return [None if frozen else update for update, frozen in zip(updates, still, strict=True)], state

"""Running stages in order: the one place that applies masks and files each stage's slots under its name."""

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from gradx.core.context import Context
from gradx.core.numerics import safe_increment
from gradx.core.packing import Loosened, Packing
from gradx.core.roles import Marks, placed
from gradx.core.selectors import Mask
from gradx.core.state import State
from gradx.core.types import Leaves

if TYPE_CHECKING:
    from gradx.core.stage import Stage


class Part(NamedTuple):
    """A working stage, the masks that confine it, and a name for its slots if not its own."""

    stage: "Stage"
    masks: tuple[Mask, ...] = ()
    name: str | None = None


class Pipeline:
    """A flat sequence of stages that share one `State`."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.keys: list[str] = []
        # Stateless stages are numbered apart, so that adding one never renames a slot.
        seen: collections.Counter[tuple[str, bool]] = collections.Counter()
        for part in parts:
            name, stateful = part.name or part.stage.name, part.stage.stateful
            seen[name, stateful] += 1
            self.keys.append(name if seen[name, stateful] == 1 else f"{name}_{seen[name, stateful]}")
        keepers = {key: part.stage for key, part in zip(self.keys, parts, strict=True) if part.stage.stateful}
        self._possible = set(keepers)
        self.certain = {key for key, stage in keepers.items() if not stage.may_keep_nothing}

    def _walk(self, ctx: Context) -> Iterator[tuple[str, "Stage | Loosened", Context]]:
        confined: dict[tuple[int, ...], Context] = {(): ctx}
        for key, part in zip(self.keys, self.parts, strict=True):
            route: tuple[int, ...] = ()
            for mask in part.masks:
                outer, route = confined[route], (*route, id(mask))
                if route not in confined:
                    confined[route] = outer.only(outer.choose(mask), mask.covers_extra)
            as_it_is = ctx.packing is None or part.stage.ignores_layout
            yield (
                key,
                part.stage if as_it_is else Loosened(part.stage, cast(Packing, ctx.packing)),
                confined[route],
            )

    def slots(self, state: State | None, required: bool = False) -> list[Any]:
        """Each part's slots, after checking that `state` was made by a pipeline like this one."""
        if state is None and not required:
            return [None] * len(self.parts)
        if not isinstance(state, State):
            raise TypeError(
                f"The state must come from this optimizer's init or update, but is a {type(state).__name__}. "
                "The order is update(grads, state, params). Restore a checkpoint into tx.init(params)."
            )
        if not self.certain <= state.stages.keys() <= self._possible:
            raise ValueError(
                f"This state has slots for the stages {sorted(state.stages)}, but the optimizer's stateful "
                f"stages are {sorted(self._possible)}. Pass the state that this optimizer's init made."
            )
        pairs = zip(self.keys, self.parts, strict=True)
        return [state.stages.get(key) if part.stage.stateful else None for key, part in pairs]

    def check_inputs(self, state: State | None, extra: dict[str, Any], required: bool = False) -> None:
        """Have every stage, at any depth, check the values that come with a call."""
        for part, slots in zip(self.parts, self.slots(state, required), strict=True):
            part.stage.check_inputs(slots, extra)
            for inner in part.stage.nested(slots):
                inner.stage.pipeline.check_inputs(inner.state, extra)

    def start(self, ctx: Context, count: Any = None) -> State:
        """The first state. Given a `count`, it has a clock of its own."""
        started = {key: stage.start(inner) for key, stage, inner in self._walk(ctx) if stage.stateful}
        return State(count, {key: slots for key, slots in started.items() if slots is not None})

    def step(self, updates: Leaves, state: State, ctx: Context) -> tuple[Leaves, State]:
        """Pass `updates` through every stage, and advance the state's clock if it has one."""
        all_slots, stages = self.slots(state), {}
        for (key, stage, inner), slots in zip(self._walk(on_clock(ctx, state)), all_slots, strict=True):
            result, slots = stage.step(inner.select(updates), slots, inner)
            updates = inner.merge(inner.if_active(result, [-0.0] * len(result)), updates)
            if slots is not None:
                stages[key] = slots
        return updates, State(None if state.count is None else safe_increment(state.count), stages)

    def report(self, params: Leaves, state: State, ctx: Context) -> Leaves:
        """The point to evaluate."""
        all_slots = self.slots(state)
        for (_, stage, inner), slots in zip(self._walk(on_clock(ctx, state)), all_slots, strict=True):
            params = inner.merge(stage.report(inner.select(params), slots, inner), params)
        return params

    def marks(self, ctx: Context) -> list[Marks]:
        """For each leaf, the roles of the stages that it passes through."""
        marks: list[Marks] = [frozenset()] * len(ctx.like)
        for index, (_, stage, inner) in enumerate(self._walk(ctx)):
            passed = [old | placed(new, index) for old, new in zip(marks, stage.marks(inner), strict=True)]
            marks = inner.merge(passed, marks)
        return marks

    @property
    def stateful(self) -> bool:
        """Whether any stage may keep slots."""
        return any(part.stage.stateful for part in self.parts)

    @property
    def replayable(self) -> bool:
        """Whether every stage can emit from an advanced state."""
        return all(part.stage.replayable for part in self.parts)


def on_clock(ctx: Context, state: State) -> Context:
    """`ctx`, on the state's own clock if it has one."""
    return ctx if state.count is None or state.count is ctx.count else ctx.but(count=state.count)

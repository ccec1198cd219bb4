"""What a stage defines, and running stages in order: the one place that applies masks and files their slots."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from gradx.core.context import Context, each, overlay
from gradx.core.module import Module, modules, value_at
from gradx.core.numerics import safe_increment
from gradx.core.opacity import opaque_parts
from gradx.core.ranges import is_traced
from gradx.core.roles import Role, Roles, placed
from gradx.core.selectors import Mask
from gradx.core.state import State
from gradx.core.traits import Traits
from gradx.core.types import Array, Leaves
from gradx.core.xla import by_platform, cond


class Part(NamedTuple):
    """A working stage, the masks that confine it, and a key for its slots if not its own."""

    stage: "Step"
    masks: tuple[Mask, ...] = ()
    key: str | None = None


class Nested(NamedTuple):
    """A transformation inside a wrapper. One that has only some of the leaves can `confine` a context to them."""

    stage: "Step"
    state: State | None
    label: str | None = None
    confine: Callable[[Context], Context] | None = None


class Step(Module):
    """The half of a `Stage` that a subclass writes. It works on flat lists of leaves."""

    keywords: ClassVar[tuple[str, ...]] = ()
    """The extra keywords of `update` that this stage reads."""

    def start(self, ctx: Context) -> Any:
        """The stage's first slots, as a NamedTuple, or `None` if it keeps none."""
        return None

    def step(self, updates: Leaves, slots: Any, ctx: Context) -> tuple[Leaves, Any]:
        """Transform `updates`, where `None` marks a leaf that must not move, and return the next slots."""
        raise NotImplementedError

    def report(self, params: Leaves, slots: Any, ctx: Context) -> Leaves:
        """The point to evaluate, where that is not the point at which gradients are taken."""
        for inner, own in self._governing(slots, ctx):
            if inner.state is not None:
                params = own.merge(inner.stage.pipeline.report(own.select(params), inner.state, own), params)
        return params

    def role(self) -> Role | None:
        """What this stage does to the size of the step."""
        return None

    @property
    def traits(self) -> Traits:
        """What the core may assume about this stage's own work."""
        return Traits()

    @property
    def reads_params(self) -> bool:
        """Whether `step` asks for the params."""
        return False

    @property
    def stateful(self) -> bool:
        """Whether `start` returns slots."""
        return type(self).start is not Step.start

    def check_inputs(self, slots: Any, extra: dict[str, Any]) -> None:
        """Check values that come with each call, while they are still concrete."""

    def parts(self) -> Iterator[Part]:
        """The stages that do this one's work. A mere grouping, such as a chain, yields its members."""
        yield Part(self)

    def nested(self, slots: Any) -> list[Nested]:
        """The transformations among this one's fields, paired in order with the states among its `slots`."""
        held = [slots] if isinstance(slots, State) else slots if isinstance(slots, tuple) else ()
        states = (slot for slot in held if isinstance(slot, State))
        return [Nested(field, next(states, None)) for field in self._flatten()[0] if isinstance(field, Step)]

    def settings(self, slots: Any, count: Any) -> dict[str, Any]:
        """Each hyperparameter by field: its value at step `count`, or as it was given if `count` is `None`."""
        given = {field: value for field in self.specs if (value := getattr(self, field)) is not None}
        return given if count is None else {field: value_at(value, count) for field, value in given.items()}

    def with_setting(self, field: str, value: Any) -> Self:
        """A copy with one of `settings` changed."""
        return self.checked(**{field: value})

    # Derived from the above.

    @functools.cached_property
    def pipeline(self) -> "Pipeline":
        """This stage's parts, ready to run."""
        for inner in modules(self):
            if inner is self or not isinstance(inner, Step):
                continue
            # What `inject_hyperparams` holds is not among its modules.
            for stage in inner.pipeline.descendants() if inner.traits.found_by_position else [inner]:
                if stage.traits.outermost:
                    raise TypeError(f"{stage.title} must be outermost. Write {stage.title}(chain(...), ...).")
        return Pipeline(list(self.parts()))

    @property
    def name(self) -> str:
        """The key of this stage's slots in the state, and so in a checkpoint."""
        return self.traits.key or self.title

    def roles(self, ctx: Context) -> list[Roles]:
        """For each leaf, the roles of the stages that it passes through."""
        roles: list[Roles] = [frozenset({(role := self.role(), ())})] * len(ctx.like)
        for inner, own in () if role else self._governing(None, ctx):
            found = inner.stage.pipeline.roles(own)
            roles = own.merge(
                [placed(leaf, inner.label) for leaf in found] if inner.confine else found, roles
            )
        return roles

    def governing(self, slots: Any) -> list[Nested]:
        """What decides each leaf's step: its group's transformation, or else the first of `nested`."""
        nested = self.nested(slots)
        return [inner for inner in nested if inner.confine] or nested[:1]

    def _governing(self, slots: Any, ctx: Context) -> list[tuple[Nested, Context]]:
        return [(inner, inner.confine(ctx) if inner.confine else ctx) for inner in self.governing(slots)]


class Pipeline:
    """A flat sequence of stages that share one `State`."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.keys: list[str] = []
        # Stateless stages are numbered apart, so that adding one never renames a slot.
        seen: collections.Counter[tuple[str, bool]] = collections.Counter()
        for part in parts:
            name, stateful = part.key or part.stage.name, part.stage.stateful
            seen[name, stateful] += 1
            self.keys.append(name if seen[name, stateful] == 1 else f"{name}_{seen[name, stateful]}")
        keepers = {key: part.stage for key, part in zip(self.keys, parts, strict=True) if part.stage.stateful}
        self._possible, self.stateful = set(keepers), bool(keepers)
        self.certain = {key for key, stage in keepers.items() if not stage.traits.may_keep_nothing}

    def _walk(self, ctx: Context, state: State | None = None) -> Iterator[tuple[str, Any, Any, Context]]:
        """Each stage with its key, its slots and its context, which has the state's own step count if there is one."""
        if state is not None and state.count is not None and state.count is not ctx.count:
            ctx = ctx.but(count=state.count)
        confined: dict[tuple[int, ...], Context] = {(): ctx}
        for key, part, slots in zip(self.keys, self.parts, self.slots(state), strict=True):
            route: tuple[int, ...] = ()
            for mask in part.masks:
                outer, route = confined[route], (*route, id(mask))
                if route not in confined:
                    confined[route] = outer.only(outer.choose(mask), mask.covers_extra)
            yield key, ctx.stand_in(part.stage), slots, confined[route]

    def contexts(self, ctx: Context) -> list[Context]:
        """For each part, the context of the leaves that its masks choose."""
        return [inner for *_, inner in self._walk(ctx)]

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
            # Building what it holds is what the values of `inject_hyperparams` are checked by, so it does that itself.
            for inner in () if part.stage.traits.found_by_position else part.stage.nested(slots):
                inner.stage.pipeline.check_inputs(inner.state, extra)

    def start(self, ctx: Context, count: Any = None) -> State:
        """The first state. Given a `count`, it has a step count of its own."""
        started = {key: stage.start(inner) for key, stage, _, inner in self._walk(ctx) if stage.stateful}
        return State(count, {key: slots for key, slots in started.items() if slots is not None})

    def step(self, updates: Leaves, state: State, ctx: Context) -> tuple[Leaves, State]:
        """Pass `updates` through every stage, and advance the state's step count if it has one."""
        stages = {}
        for key, stage, slots, inner in self._walk(ctx, state):
            result, slots = stage.step(inner.select(updates), slots, inner)
            updates = inner.merge(inner.if_active(result, [-0.0] * len(result)), updates)
            if slots is not None:
                stages[key] = slots
        return updates, State(None if state.count is None else safe_increment(state.count), stages)

    def step_if(
        self,
        go: Array,
        updates: Leaves,
        state: State,
        ctx: Context,
        otherwise: Leaves | None = None,
        likely: bool = False,
    ) -> tuple[Leaves, State]:
        """`step`, on the state's own count, if `go`. If not, the state stays and the result is `otherwise` or zeros.

        `likely` says that few steps are skipped.
        """
        return self.spending_step_if(go, updates, state, ctx, otherwise, likely)[:2]

    def spending_step_if(
        self,
        go: Array,
        updates: Leaves,
        state: State,
        ctx: Context,
        otherwise: Any = None,
        likely: bool = False,
    ) -> tuple[Leaves, State, Leaves]:
        """`step_if`, and what to store where `updates` came from. That is they, unless `go` has spent them."""
        zeros = functools.partial(each, lambda update: jnp.full_like(update, -0.0))
        fallback = zeros(updates) if otherwise is None else otherwise
        step, choose = functools.partial(self.step, updates, state), functools.partial(jnp.where, go)

        def emitted(state: State) -> tuple[Leaves, State, Leaves]:
            before = state._replace(count=jnp.maximum(state.count - 1, 0))
            results, _ = self.step(updates, before, ctx.but(replay=True))
            return each(choose, results, fallback), state, updates

        is_replayable = all(stage.traits.replayable for stage in self.descendants())
        if is_replayable and ctx.replay:
            return emitted(state)
        if not (is_replayable and is_traced(go)):
            return *_either(go, lambda: step(ctx.but()), fallback, state), updates
        once = jax.jit(lambda: step(ctx.but()))  # So that both forms share one trace.

        def on_cpu() -> tuple[Leaves, State, Leaves]:
            # A `cond` that returned updates would write out a whole tree of zeros. So only the state goes through
            # it, and the updates are emitted afterwards, in the same pass that applies them.
            return emitted(jax.lax.cond(go, lambda: once()[1], lambda: state))

        def on_accelerator() -> tuple[Leaves, State, Leaves]:
            # There that would be a second pass. A selection joins the first, and a `cond` can work in place.
            if likely:
                results, new = once()
                return each(choose, results, fallback), jax.tree.map(choose, new, state), updates
            results, new = _either(go, once, updates, state)
            return each(choose, results, fallback), new, overlay(results, updates)

        return by_platform(cpu=on_cpu, accelerator=on_accelerator)

    def report(self, params: Leaves, state: State, ctx: Context) -> Leaves:
        """The point to evaluate."""
        for _, stage, slots, inner in self._walk(ctx, state):
            params = inner.merge(stage.report(inner.select(params), slots, inner), params)
        return params

    def roles(self, ctx: Context) -> list[Roles]:
        """For each leaf, the roles of the stages that it passes through."""
        roles: list[Roles] = [frozenset()] * len(ctx.like)
        for index, (_, stage, _, inner) in enumerate(self._walk(ctx)):
            passed = [old | placed(new, index) for old, new in zip(roles, stage.roles(inner), strict=True)]
            roles = inner.merge(passed, roles)
        return roles

    def descendants(self) -> Iterator[Step]:
        """Every working stage, at any depth."""
        for part in self.parts:
            yield part.stage
            for inner in part.stage.nested(None):
                yield from inner.stage.pipeline.descendants()

    def sees_only_entries(self) -> bool:
        """Whether any tree that holds the same entries, such as one flat vector, gives the same result.

        A user's rule may read the shape of its leaf, whatever its traits.
        """
        return all(
            stage.traits.ignores_layout
            and not opaque_parts(type(stage))
            and not masks
            and all(
                not inner.confine and inner.stage.pipeline.sees_only_entries() for inner in stage.nested(None)
            )
            for stage, masks, _ in self.parts
        )


def _either(
    go: Array, step: Callable[[], tuple[Leaves, State]], fallback: Leaves, state: State
) -> tuple[Leaves, State]:
    """`step()` if `go`, and otherwise `fallback` and the old `state`."""
    still: list[bool] = []

    def take() -> tuple[Leaves, State]:
        updates, new_state = step()
        still[:] = [update is None for update in updates]
        # Both branches must return the same leaves, of the same types.
        pairs = zip(updates, fallback, strict=True)
        return [b if a is None or b is None else a.astype(b.dtype) for a, b in pairs], new_state

    updates, state = cond(go, take, lambda: (fallback, state))
    if not still:  # Skipped eagerly.
        jax.eval_shape(take)
    return [None if frozen else update for update, frozen in zip(updates, still, strict=True)], state

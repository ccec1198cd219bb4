"""Named groups: of leaves, each with its own optimizer, or of stages, each with its own state."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from gradx.core.chain import chain
from gradx.core.context import Context
from gradx.core.foreign import as_stage
from gradx.core.module import call_repr, child
from gradx.core.pair import GradientTransformation
from gradx.core.roles import Marks, placed
from gradx.core.selectors import Labels
from gradx.core.stage import Nested, Stage
from gradx.core.state import State
from gradx.core.types import Leaves, MaskOrFn
from gradx.wrappers.base import Wrapper


class MaskedState(NamedTuple):
    inner_state: Any


class PartitionState(NamedTuple):
    inner_states: dict[str, MaskedState]


class partition(Stage):
    """Give each group of leaves its own transformation.

    Args:
        transforms: A transformation for each label.
        param_labels: A tree of labels or a prefix of one, a function of the params, or `by_path(...)`.
        mask_compatible_extra_args: Whether to mask extra keywords that are shaped like the params.
    """

    transforms: tuple[Stage, ...] = child()
    names: tuple[Hashable, ...]
    param_labels: Labels
    mask_compatible_extra_args: bool

    may_keep_nothing = True  # Each group checks its own state.
    ignores_layout = True
    selects_leaves = True

    def __init__(
        self,
        transforms: Mapping[Any, GradientTransformation],
        param_labels: MaskOrFn,
        *,
        mask_compatible_extra_args: bool = False,
    ) -> None:
        if len(set(map(str, transforms))) < len(transforms):
            raise ValueError(f"partition: the labels {list(transforms)} must differ as text. Rename one.")
        self.assign(
            transforms=tuple(map(as_stage, transforms.values())),
            names=tuple(transforms),
            param_labels=Labels.of(param_labels),
            mask_compatible_extra_args=mask_compatible_extra_args,
        )

    def nested(self, slots: PartitionState | None) -> list[Nested]:
        # Groups that keep nothing are left out of the state.
        kept = {} if slots is None else slots.inner_states
        return [
            Nested(stage, kept[name].inner_state if name in kept else None, name)
            for name, stage in zip(map(str, self.names), self.transforms, strict=True)
        ]

    def _groups(
        self, slots: PartitionState | None, ctx: Context
    ) -> Iterator[tuple[Any, Any, State, Context]]:
        labels = ctx.choose(self.param_labels)
        for index, label in enumerate(labels):
            if ctx.like[index] is not None and label not in self.names:
                raise ValueError(
                    f"partition: the leaf at {ctx.layout.name(index)} has the label {label!r}, but there are "
                    f"transformations only for {list(self.names)}. Add one, or use gradx.by_path for globs."
                )
        for name, (stage, state, key) in zip(self.names, self.nested(slots), strict=True):
            inner = ctx.only([label == name for label in labels], self.mask_compatible_extra_args)
            yield key, stage.pipeline, State(None, {}) if state is None else state, inner

    @staticmethod
    def _state(states: dict[str, State]) -> PartitionState | None:
        kept = {key: MaskedState(state) for key, state in states.items() if state.stages}
        return PartitionState(kept) if kept else None

    def start(self, ctx: Context) -> PartitionState | None:
        return self._state({key: group.start(inner) for key, group, _, inner in self._groups(None, ctx)})

    def step(self, updates: Leaves, slots: Any, ctx: Context) -> tuple[Leaves, PartitionState | None]:
        states = {}
        for key, group, state, inner in self._groups(slots, ctx):
            results, states[key] = group.step(inner.select(updates), state, inner)
            updates = inner.merge(results, updates)
        return updates, self._state(states)

    def report(self, params: Leaves, slots: Any, ctx: Context) -> Leaves:
        for _, group, state, inner in self._groups(slots, ctx):
            params = inner.merge(group.report(inner.select(params), state, inner), params)
        return params

    def marks(self, ctx: Context) -> list[Marks]:
        marks: list[Marks] = [frozenset()] * len(ctx.like)
        for key, group, _, inner in self._groups(None, ctx):
            marks = inner.merge([placed(leaf, key) for leaf in group.marks(inner)], marks)
        return marks

    @property
    def stateful(self) -> bool:
        return any(stage.pipeline.stateful for stage in self.transforms)

    @property
    def replayable(self) -> bool:
        return all(stage.pipeline.replayable for stage in self.transforms)

    def __repr__(self) -> str:
        groups = call_repr(
            "", [f"{name!r}: {stage!r}" for name, stage in zip(self.names, self.transforms, strict=True)]
        )
        return call_repr("partition", [f"{{{groups[1:-1]}}}", repr(self.param_labels)])


multi_transform = partition


class _named_stage(Wrapper):
    label: str = dataclasses.field()
    inner: Stage = child()

    ignores_layout = True

    @property
    def name(self) -> str:
        return self.label

    @property
    def stateful(self) -> bool:
        return self.wrapped.stateful

    @property
    def replayable(self) -> bool:
        return self.wrapped.replayable

    def nested(self, slots: State | None) -> list[Nested]:
        return [Nested(self.inner, slots, self.label)]

    def start(self, ctx: Context) -> State:
        return self.wrapped.start(ctx)

    def step(self, updates: Leaves, slots: State | None, ctx: Context) -> tuple[Leaves, State | None]:
        updates, state = self.wrapped.step(updates, State(None, {}) if slots is None else slots, ctx)
        return updates, None if slots is None else state

    def report(self, params: Leaves, slots: State | None, ctx: Context) -> Leaves:
        return params if slots is None else self.wrapped.report(params, slots, ctx)

    def __repr__(self) -> str:
        return call_repr("", [repr(self.label), repr(self.inner)])


class named_chain(chain):
    """A `chain` of `(name, transformation)` pairs, in which `state[name]` is a stateful member's state.

    Args:
        *args: The pairs, in the order in which they act. Names must differ, and are keys in checkpoints.
    """

    def __init__(self, *args: tuple[str, GradientTransformation]) -> None:
        names = [name for name, _ in args]
        if len(set(names)) < len(names):
            raise ValueError(f"named_chain: the names {names} must all differ.")
        super().__init__(*(_named_stage(name, as_stage(tx)) for name, tx in args))

"""Named groups: of leaves, each with its own optimizer, or of stages, each with its own state."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from gradx.core.chain import chain
from gradx.core.context import Context
from gradx.core.foreign import as_stage
from gradx.core.module import call_repr, child
from gradx.core.pair import GradientTransformation
from gradx.core.pipeline import Nested
from gradx.core.selectors import Labels
from gradx.core.stage import Stage
from gradx.core.state import State
from gradx.core.traits import LINEAR, Traits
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

    traits = LINEAR.but(may_keep_nothing=True)  # Each group checks its own state.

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
        kept = {} if slots is None else {key: group.inner_state for key, group in slots.inner_states.items()}
        return [
            Nested(stage, kept.get(str(name)), str(name), functools.partial(self._confine, name))
            for name, stage in zip(self.names, self.transforms, strict=True)
        ]

    def _confine(self, name: Hashable, ctx: Context) -> Context:
        labels = ctx.choose(self.param_labels)
        for index, label in enumerate(labels):
            if ctx.like[index] is not None and label not in self.names:
                raise ValueError(
                    f"partition: the leaf at {ctx.layout.name(index)} has the label {label!r}, but there are "
                    f"transformations only for {list(self.names)}. Add one, or use gradx.by_path for globs."
                )
        return ctx.only([label == name for label in labels], self.mask_compatible_extra_args)

    @staticmethod
    def _state(states: dict[Any, State]) -> PartitionState | None:
        kept = {key: MaskedState(state) for key, state in states.items() if state.stages}
        return PartitionState(kept) if kept else None

    def start(self, ctx: Context) -> PartitionState | None:
        return self._state(
            {group.label: group.stage.pipeline.start(own) for group, own in self._governing(None, ctx)}
        )

    def step(self, updates: Leaves, slots: Any, ctx: Context) -> tuple[Leaves, PartitionState | None]:
        states = {}
        for (stage, state, key, _), own in self._governing(slots, ctx):
            results, states[key] = stage.pipeline.step(own.select(updates), state or State(None, {}), own)
            updates = own.merge(results, updates)
        return updates, self._state(states)

    @property
    def stateful(self) -> bool:
        return any(stage.pipeline.stateful for stage in self.transforms)

    def __repr__(self) -> str:
        groups = call_repr(
            "", [f"{name!r}: {stage!r}" for name, stage in zip(self.names, self.transforms, strict=True)]
        )
        return call_repr("partition", [f"{{{groups[1:-1]}}}", repr(self.param_labels)])


multi_transform = partition


class _named_stage(Wrapper):
    label: str = dataclasses.field()
    inner: Stage = child()

    @property
    def traits(self) -> Traits:
        return LINEAR.but(key=self.label)

    @property
    def stateful(self) -> bool:
        return self.wrapped.stateful

    def nested(self, slots: State | None) -> list[Nested]:
        return [Nested(self.inner, slots, self.label)]

    def step(self, updates: Leaves, slots: State | None, ctx: Context) -> tuple[Leaves, State | None]:
        updates, state = self.wrapped.step(updates, State(None, {}) if slots is None else slots, ctx)
        return updates, None if slots is None else state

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

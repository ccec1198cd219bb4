"""The base of gradx's own transformations.

Users call `init` and `update`, which do the common work once: they walk the tree, check it, widen 16-bit
values, count steps and compensate rounding. A subclass says only what is its own, on flat lists of leaves,
in `start` and `step`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from gradx.core import entry, gaps
from gradx.core.context import Context
from gradx.core.module import BaseSchedule, Module, value_at
from gradx.core.numerics import Decay
from gradx.core.opacity import modules, opaque_parts
from gradx.core.pair import GradientTransformationExtraArgs
from gradx.core.pipeline import Part, Pipeline
from gradx.core.roles import Marks, Role
from gradx.core.selectors import Labels
from gradx.core.state import State
from gradx.core.types import Leaves, OptState, Params, Updates


class Nested(NamedTuple):
    """A transformation inside a wrapper."""

    stage: "Stage"
    state: State | None
    label: str | None = None


class Stage(Module, GradientTransformationExtraArgs):
    """A transformation whose numeric hyperparameters are pytree leaves."""

    keywords: ClassVar[tuple[str, ...]] = ()
    """The extra keywords of `update` that this stage reads."""
    may_keep_nothing: ClassVar[bool] = False
    """Whether `start` may return `None` although the stage is `stateful`."""
    ignores_layout: ClassVar[bool] = False
    """Whether this stage's own work is the same however the entries are divided into leaves."""
    selects_leaves: ClassVar[bool] = False
    """Whether it treats leaves differently by their place in the tree, other than through the masks of its parts."""
    found_by_position: ClassVar[bool] = False
    """Whether `state[i]` finds this stage's slots when it is member i of a chain."""

    if TYPE_CHECKING:  # A stage without fields takes no arguments, unlike the pair that it derives from.

        def __init__(self) -> None: ...

    def init(self, params: Params, *, whole_optimizer: bool = True) -> OptState:
        """The state before the first step. Unless `whole_optimizer`, some leaves may get no step size."""
        return entry.init(self, params, whole_optimizer)

    def update(
        self, updates: Updates, state: OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, OptState]:
        """Turn gradients into updates for `apply_updates`, and advance the state."""
        if extra and (clashes := sorted(extra.keys() & self._hyperparameter_names - self.needs)):
            raise TypeError(
                f"update got {clashes[0]}=, which is a hyperparameter and not an input. "
                f"Use gradx.replace(tx, {clashes[0]}=...) and carry on with the same state."
            )
        if not isinstance(state, State) and not jax.tree.leaves(state) and self._runs_without_state:
            return self.update(updates, State(np.int32(0), {}), params, **extra)[0], state
        self.pipeline.check_inputs(state, extra, required=True)
        if "axis_name" not in extra and (params is not None or not self._reads_params):
            read = {name: extra[name] for name in self.needs if name in extra}
            # A function may be a pytree of arrays, as an Equinox module is.
            if entry.is_concrete((updates, state, params, read)) and not any(map(callable, read.values())):
                tree = gaps.outline(updates, state) if params is None and self._askers else params
                if packed := self._packed(tuple(labels.answered(tree) for labels in self._askers)):
                    return _compiled_update(*packed, updates, state, params, read)
        return entry.update(self, updates, state, params, extra)

    # What a subclass may define.

    def start(self, ctx: Context) -> Any:
        """The stage's first slots, as a NamedTuple, or `None` if it keeps none."""
        return None

    def step(self, updates: Leaves, slots: Any, ctx: Context) -> tuple[Leaves, Any]:
        """Transform `updates`, where `None` marks a leaf that must not move, and return the next slots."""
        raise NotImplementedError

    def report(self, params: Leaves, slots: Any, ctx: Context) -> Leaves:
        """The point to evaluate, where that is not the point at which gradients are taken."""
        return params

    @property
    def name(self) -> str:
        """The key of this stage's slots in the state, and so in a checkpoint."""
        return self.title

    @property
    def stateful(self) -> bool:
        """Whether `start` returns slots."""
        return type(self).start is not Stage.start

    @property
    def handles_shards(self) -> bool:
        """Whether `step` is right when each leaf is only a shard, split along `ctx.axes`."""
        return self.ignores_layout

    @property
    def reads_params(self) -> bool:
        """Whether `step` asks for the params."""
        return False

    @property
    def replayable(self) -> bool:
        """Whether `step` honours `ctx.replay`, and emitting is cheap enough to do on a skipped step."""
        return False

    def check_inputs(self, slots: Any, extra: dict[str, Any]) -> None:
        """Check values that come with each call, while they are still concrete."""

    def role(self) -> Role | None:
        """What this stage does to the size of the step."""
        return None

    def marks(self, ctx: Context) -> list[Marks]:
        """For each leaf, the roles of the stages that it passes through."""
        return [frozenset({(self.role(), ())})] * len(ctx.like)

    def parts(self) -> Iterator[Part]:
        """The stages that do this one's work. A mere grouping, such as a chain, yields its members."""
        yield Part(self)

    def nested(self, slots: Any) -> list[Nested]:
        """The transformations that this one wraps, each with its state unless `slots` is `None`."""
        return []

    def settings(self, slots: Any, count: Any) -> dict[str, Any]:
        """Each hyperparameter by field: its value at step `count`, or as it was given if `count` is `None`."""
        given = {field: value for field in self.specs if (value := getattr(self, field)) is not None}
        return given if count is None else {field: value_at(value, count) for field, value in given.items()}

    def with_setting(self, field: str, value: Any) -> Self:
        """A copy with one of `settings` changed."""
        return self.checked(**{field: value})

    # Derived from the above.

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        """This stage's parts, ready to run."""
        return Pipeline(list(self.parts()))

    def descendants(self) -> Iterator["Stage"]:
        """Every working stage, at any depth."""
        for part in self.pipeline.parts:
            yield part.stage
            for inner in part.stage.nested(None):
                yield from inner.stage.descendants()

    @property
    def sees_only_entries(self) -> bool:
        """Whether any tree that holds the same entries, such as one flat vector, gives the same result."""
        return all(
            stage.ignores_layout
            and not (masks or stage.selects_leaves)
            and all(inner.stage.sees_only_entries for inner in stage.nested(None))
            for stage, masks, _ in self.pipeline.parts
        )

    @functools.cached_property
    def needs(self) -> frozenset[str]:
        """The extra keywords of `update` that this transformation may read."""
        return frozenset(name for stage in self.descendants() for name in stage.keywords)

    @functools.cached_property
    def _hyperparameter_names(self) -> set[str]:
        fields = [(stage, field) for stage in self.descendants() for field in stage.settings(None, None)]
        return {name for stage, field in fields for name in (field, stage.public_name(field))}

    @functools.cached_property
    def _reads_params(self) -> bool:
        return any(stage.reads_params for stage in self.descendants())

    @functools.cached_property
    def _runs_without_state(self) -> bool:
        """Whether it surely needs neither slots nor the step count, which a user's own rule may read."""
        counts = any(isinstance(part, BaseSchedule) or opaque_parts(type(part)) for part in modules(self))
        return not (counts or self.pipeline.certain)

    def as_argument(self) -> Self:
        """A copy to pass into `jit`, whose decays keep the digits of 1 - decay that float32 would drop."""
        copy = jax.tree.map(lambda leaf: leaf, self)
        for module in modules(copy):
            for field, spec in module.specs.items():
                if spec.is_decay and isinstance(value := getattr(module, field), float):
                    module.assign(**{field: Decay(value, 1 - value)})
        return copy

    @functools.cached_property
    def _askers(self) -> list[Labels]:
        return [getattr(module, field) for module, field in _label_functions(self)]

    @functools.cached_property
    def _packed(self) -> Callable[[tuple[Labels, ...]], Any]:
        return functools.lru_cache(maxsize=1)(functools.partial(_pack, self.as_argument()))


def _label_functions(stage: Stage) -> list[tuple[Module, str]]:
    """Each field, at any depth, in which a user's function makes a mask or labels."""
    fields = (
        (module, field, value) for module in modules(stage) for field, value in sorted(vars(module).items())
    )
    return [
        (module, field)
        for module, field, value in fields
        if isinstance(value, Labels) and callable(value.source) and opaque_parts(value.source)
    ]


def _pack(stage: Stage, answers: tuple[Labels, ...]) -> tuple[Any, np.ndarray, list[Any]] | None:
    """`stage` as arguments of the compiled eager update, with all floats in one transfer, if that is safe.

    Mask and label functions are asked at every call, and the program is cached on their `answers`.
    """
    stage = jax.tree.map(lambda leaf: leaf, stage)
    for (module, field), answer in zip(_label_functions(stage), answers, strict=True):
        module.assign(**{field: answer})
    if opaque_parts(stage):
        return None
    leaves, structure = jax.tree.flatten(stage)
    floats = np.array([leaf for leaf in leaves if isinstance(leaf, float)])
    return structure, floats, [None if isinstance(leaf, float) else leaf for leaf in leaves]


@functools.partial(jax.jit, static_argnums=0)
def _compiled_update(structure: Any, floats: jax.Array, others: list[Any], *inputs: Any) -> Any:
    unpacked = iter(floats)
    stage = structure.unflatten([next(unpacked) if leaf is None else leaf for leaf in others])
    return entry.update(stage, *inputs)

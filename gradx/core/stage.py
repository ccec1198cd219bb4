"""The base of gradx's own transformations.

Users call `init` and `update`, which do the common work once: they walk the tree, check it, widen 16-bit
values, count steps and compensate rounding. A subclass says only what is its own, in `start` and `step`.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from gradx.core import boundary, gaps
from gradx.core.module import BaseSchedule, Module, modules, rebuilt
from gradx.core.numerics import Decay
from gradx.core.opacity import opaque_parts
from gradx.core.pair import GradientTransformationExtraArgs
from gradx.core.pipeline import Step
from gradx.core.selectors import Labels
from gradx.core.state import State
from gradx.core.types import OptState, Params, Updates


class Stage(Step, GradientTransformationExtraArgs):
    """A transformation whose numeric hyperparameters are pytree leaves."""

    if TYPE_CHECKING:  # A stage without fields takes no arguments, unlike the pair that it derives from.

        def __init__(self) -> None: ...

    def init(self, params: Params, *, whole_optimizer: bool = True) -> State:
        """The state before the first step. Unless `whole_optimizer`, some leaves may get no step size."""
        return boundary.init(self, params, whole_optimizer)

    def update(
        self, updates: Updates, state: OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, State]:
        """Turn gradients into updates for `apply_updates`, and advance the state."""
        return self._update(updates, state, params, extra)

    def _update(
        self, updates: Updates, state: OptState, params: Params, extra: dict[str, Any], split: Any = None
    ) -> Any:
        if "per_example_grads" in self.needs:
            taker: Any = next(s for s in self.pipeline.descendants() if "per_example_grads" in s.keywords)
            updates, extra = taker.admit(self, updates, params, extra)
        if extra and (clashes := sorted(extra.keys() & self._hyperparameter_names - self.needs)):
            raise TypeError(
                f"update got {clashes[0]}=, which is a hyperparameter and not an input. "
                f"Use gradx.replace(tx, {clashes[0]}=...) and carry on with the same state."
            )
        if not isinstance(state, State) and not jax.tree.leaves(state) and self._runs_without_state():
            return self._update(updates, State(np.int32(0), {}), params, extra, split)[0], state
        self.pipeline.check_inputs(state, extra, required=True)
        if "axis_name" not in extra and (params is not None or not self._reads_params):
            read = {name: extra[name] for name in self.needs if name in extra}
            # A function may be a pytree of arrays, as an Equinox module is.
            if boundary.is_concrete((updates, state, params, read)) and not any(map(callable, read.values())):
                tree = gaps.outline(updates, state) if params is None and self._askers else params
                if packed := self._packed(tuple(labels.answered(tree) for labels in self._askers)):
                    return _compiled_update(*packed, updates, state, params, read)
        return boundary.update(self, updates, state, params, extra, split)

    @functools.cached_property
    def needs(self) -> frozenset[str]:
        """The extra keywords of `update` that this transformation may read."""
        return frozenset(name for stage in self.pipeline.descendants() for name in stage.keywords)

    def as_argument(self) -> Self:
        """A copy to pass into `jit`, whose decays keep the digits of 1 - decay that float32 would drop."""

        def with_decays(module: Module) -> Module:
            given = {field: getattr(module, field) for field, spec in module.specs.items() if spec.is_decay}
            return module.unchecked(
                **{field: Decay(x, 1 - x) for field, x in given.items() if isinstance(x, float)}
            )

        return rebuilt(self, with_decays)

    @functools.cached_property
    def _hyperparameter_names(self) -> set[str]:
        fields = [
            (stage, field) for stage in self.pipeline.descendants() for field in stage.settings(None, None)
        ]
        return {name for stage, field in fields for name in (field, stage.public_name(field))}

    @functools.cached_property
    def _reads_params(self) -> bool:
        return any(stage.reads_params for stage in self.pipeline.descendants())

    def _runs_without_state(self) -> bool:
        """Whether it surely needs neither slots nor the step count, which a user's own rule may read."""
        counts = any(isinstance(part, BaseSchedule) or opaque_parts(type(part)) for part in modules(self))
        return not (counts or self.pipeline.certain)

    @functools.cached_property
    def _askers(self) -> list[Labels]:
        return [labels for module in modules(self) for labels in _label_functions(module).values()]

    @functools.cached_property
    def _packed(self) -> Callable[[tuple[Labels, ...]], Any]:
        return functools.lru_cache(maxsize=1)(functools.partial(_pack, self.as_argument()))


def _label_functions(module: Module) -> dict[str, Labels]:
    """The fields in which a user's function makes a mask or labels."""
    fields = ((field, value) for field, value in sorted(vars(module).items()) if isinstance(value, Labels))
    return {field: value for field, value in fields if callable(value.source) and opaque_parts(value.source)}


def _pack(stage: Stage, answers: tuple[Labels, ...]) -> tuple[Any, np.ndarray, list[Any]] | None:
    """`stage` as arguments of the compiled eager update, with all floats in one transfer, if that is safe.

    Mask and label functions are asked at every call, and the program is cached on their `answers`.
    """
    answer = iter(answers)
    stage = rebuilt(
        stage, lambda module: module.unchecked(**{f: next(answer) for f in _label_functions(module)})
    )
    if opaque_parts(stage):
        return None
    leaves, structure = jax.tree.flatten(stage)
    floats = np.array([leaf for leaf in leaves if isinstance(leaf, float)])
    return structure, floats, [None if isinstance(leaf, float) else leaf for leaf in leaves]


@functools.partial(jax.jit, static_argnums=0)
def _compiled_update(structure: Any, floats: jax.Array, others: list[Any], *inputs: Any) -> Any:
    unpacked = iter(floats)
    stage = structure.unflatten([next(unpacked) if leaf is None else leaf for leaf in others])
    return boundary.update(stage, *inputs)

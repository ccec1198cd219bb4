"""The base of wrappers, and changing the stages inside a transformation."""

from collections.abc import Callable
from typing import Any

import jax

from gradx.core.compatibility import check_stages
from gradx.core.context import Context
from gradx.core.foreign import as_stage
from gradx.core.pipeline import Pipeline
from gradx.core.stage import Stage


class Wrapper(Stage):
    """A stage around another transformation, which is its first `child()` field.

    Keep that one's state among your slots. `hyperparams`, `eval_params` and the rest then see through the wrapper.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.traits.constrains or self.traits.alters_steps:
            check_stages(self)

    def validate(self) -> None:
        inner = next(field for field in self._dynamic if field not in self.specs)
        self.assign(**{inner: as_stage(getattr(self, inner))})

    @property
    def wrapped(self) -> Pipeline:
        """The inner transformation, with its `start(ctx)` and `step(updates, state, ctx)`."""
        return self.nested(None)[0].stage.pipeline

    def start(self, ctx: Context) -> Any:
        return self.wrapped.start(ctx)


def swapped(tx: Stage, chosen: Callable[[Any], bool], swap: Callable[[Any], Stage], missing: str) -> Stage:
    """`tx` with `swap` applied to each chosen stage, at any depth. With none, `missing` is the error."""
    if not any(map(chosen, jax.tree.leaves(tx, is_leaf=chosen))):
        raise ValueError(
            f"{missing} It cannot see into Optax's transformations, nor into inject_hyperparams, which "
            "must go outside it."
        )
    return jax.tree.map(lambda node: swap(node) if chosen(node) else node, tx, is_leaf=chosen)

"""The type of all transformations, which is also how users make one from two functions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax

from gradx.core.types import TransformInitFn, TransformUpdateFn


@jax.tree_util.register_static
class GradientTransformation:
    """A pair of pure functions, which unpacks as `init, update = tx`.

    Args:
        init: `init(params)` returns the first state.
        update: `update(grads, state, params=None)` returns the updates and the next state.
    """

    init: Any
    update: Any

    def __init__(self, init: TransformInitFn, update: TransformUpdateFn) -> None:
        if not (callable(init) and callable(update)):
            raise TypeError(f"init and update must be functions, but are {init!r} and {update!r}.")
        self.init, self.update = init, update

    def __iter__(self) -> Iterator[Any]:
        return iter((self.init, self.update))

    def __getitem__(self, index: int) -> Any:
        return (self.init, self.update)[index]

    def _replace(self, **functions: Any) -> GradientTransformation:
        """A pair with `init` or `update` changed, as scripts make from Optax's NamedTuple."""
        takes_extra = isinstance(self, GradientTransformationExtraArgs)
        kind = GradientTransformationExtraArgs if takes_extra else GradientTransformation
        return kind(**{"init": self.init, "update": self.update} | functions)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(init={self.init!r}, update={self.update!r})"


@jax.tree_util.register_static
class GradientTransformationExtraArgs(GradientTransformation):
    """A pair whose `update` also takes `**extra`. A chain passes it all of its extra keywords.

    Args:
        init: `init(params)` returns the first state.
        update: `update(grads, state, params=None, **extra)` returns the updates and the next state.
    """

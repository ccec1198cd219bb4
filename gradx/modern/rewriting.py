"""Changing the stages inside a transformation."""

from collections.abc import Callable
from typing import Any

import jax

from gradx.core.stage import Stage


def swapped(tx: Stage, chosen: Callable[[Any], bool], swap: Callable[[Any], Stage], missing: str) -> Stage:
    """`tx` with `swap` applied to each chosen stage, at any depth. With none, `missing` is the error."""
    if not any(map(chosen, jax.tree.leaves(tx, is_leaf=chosen))):
        raise ValueError(
            f"{missing} It cannot see into Optax's transformations, nor into inject_hyperparams, which "
            "must go outside it."
        )
    return jax.tree.map(lambda node: swap(node) if chosen(node) else node, tx, is_leaf=chosen)

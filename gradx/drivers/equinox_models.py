"""Equinox's conventions: statistics live in a `State` beside the model, and `inference` flags set its mode."""

from typing import Any

import equinox as eqx
import jax


def first_statistics(model: Any) -> list[tuple]:
    """The paths under which a model holds the first values of its `State`, which are not params."""
    nodes = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, eqx.nn.StateIndex))
    return [path for path, node in nodes if isinstance(node, eqx.nn.StateIndex)]


def for_inference(model: Any) -> Any:
    """`model`, with each `inference` flag set. A submodule or a method of that name is no flag."""

    def is_module(node: Any) -> bool:
        return isinstance(node, eqx.Module)

    def switched(path: tuple, leaf: Any) -> Any:
        is_flag = isinstance(leaf, bool) or (eqx.is_array(leaf) and leaf.dtype == bool and not leaf.ndim)
        return True if is_flag and path[-1] == jax.tree_util.GetAttrKey("inference") else leaf

    return jax.tree.map(
        lambda node: jax.tree.map_with_path(switched, node) if is_module(node) else node,
        model,
        is_leaf=is_module,
    )

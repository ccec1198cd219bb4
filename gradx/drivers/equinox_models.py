"""Equinox's conventions: statistics live in a `State` beside the model, and `inference` flags set its mode."""

from typing import Any

import equinox as eqx
import jax


def first_statistics(model: Any) -> list[tuple]:
    """The paths under which a model holds the first values of its `State`, which are not params."""
    nodes = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, eqx.nn.StateIndex))
    return [path for path, node in nodes if isinstance(node, eqx.nn.StateIndex)]


def for_inference(model: Any) -> Any:
    """`model`, with each of its Equinox modules in inference mode."""

    def is_module(node: Any) -> bool:
        return isinstance(node, eqx.Module)

    return jax.tree.map(
        lambda node: eqx.nn.inference_mode(node) if is_module(node) else node, model, is_leaf=is_module
    )

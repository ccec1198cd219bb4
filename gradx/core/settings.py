"""Which Python floats of a model are settings, such as a dropout rate, and not params."""

import sys
from typing import Any

import jax

from gradx.core.types import Leaves


def is_python_float(leaf: Any) -> bool:
    return type(leaf) in (float, complex)


def without_settings(tree: Any) -> Any:
    """`tree`, with `None` for each Python float inside an Equinox module, where only arrays are params."""
    module = getattr(sys.modules.get("equinox"), "Module", None)
    if module is None:
        return tree

    def strip(node: Any) -> Any:
        if not isinstance(node, module):
            return node
        return jax.tree.map(lambda leaf: None if is_python_float(leaf) else leaf, node)

    return jax.tree.map(strip, tree, is_leaf=lambda node: isinstance(node, module))


def has_settings(tree: Any, leaves: Leaves) -> bool:
    """Whether `tree`, whose `leaves` these are, has any."""
    floats = sum(map(is_python_float, leaves))
    return bool(floats) and floats > sum(map(is_python_float, jax.tree.leaves(without_settings(tree))))

"""`gradx.tree` under Optax's older names: `tree_utils.tree_get` is `tree.get`, and so on."""

from typing import Any

from gradx import tree
from gradx.vocabulary import explain_missing

_NAMES = {f"tree_{name}": getattr(tree, name) for name in tree.__all__}


def __getattr__(name: str) -> Any:
    return _NAMES[name] if name in _NAMES else explain_missing(__name__)(name)


def __dir__() -> list[str]:
    return sorted(_NAMES)

"""`gradx.tree` under Optax's older names: `tree_utils.tree_get` is `tree.get`, and so on."""

from typing import Any

from gradx import tree
from gradx.vocabulary import missing

_NAMES = {f"tree_{name}": getattr(tree, name) for name in tree.__all__}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise missing(__name__, name)
    return _NAMES[name]


def __dir__() -> list[str]:
    return sorted(_NAMES)

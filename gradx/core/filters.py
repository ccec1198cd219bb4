"""NNX's filters as masks: `nnx.LoRAParam`, `nnx.PathContains("head")`, `nnx.Not(...)` and the rest."""

import sys
from typing import Any

import jax

from gradx.core.layout import Layout, Path, is_position, show_paths

_PREDICATES = "All", "Any", "Everything", "Not", "Nothing", "OfType", "PathContains", "PathIn", "WithTag"


def is_filter(value: Any) -> bool:
    """Whether `value` is a type of variable, one of NNX's predicates, or a list of those. Strings stay globs."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return False
    if type(value) in (list, tuple):
        return bool(value) and all(map(is_filter, value))
    if isinstance(value, type):
        return issubclass(value, nnx.Variable)
    return isinstance(value, tuple(getattr(nnx.filterlib, name) for name in _PREDICATES))


class Filter:
    """A mask function that reads each leaf's variable.

    `nnx.Optimizer` shows the variables to `init` but only their arrays to `update`, so the answer is remembered.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self._answers: dict[tuple[Path, ...], list[bool] | None] = {}

    def __call__(self, params: Any) -> Any:
        layout, nnx = Layout(params), sys.modules["flax.nnx"]
        named, paths = jax.tree.leaves_with_path(params, is_leaf=is_position), tuple(layout.paths)
        if any(isinstance(node, nnx.Variable) for _, node in named):
            chooses = nnx.filterlib.to_predicate(self._source)
            answer = [
                node is not None and bool(chooses(tuple(map(_key, path)), node)) for path, node in named
            ]
            if not any(answer):
                raise ValueError(
                    f"The filter {self!r} matches no leaf. The paths are {show_paths(paths, most=20)}."
                )
            self._answers[paths] = answer if self._answers.get(paths, answer) == answer else None
            return layout.bare(answer)
        if (remembered := self._answers.get(paths)) is None:
            raise TypeError(
                f"The filter {self!r} reads NNX's variables, but these params have none. Give init the state of the "
                "model, with an optimizer for each model, or choose leaves by path globs."
            )
        return layout.bare(remembered)

    def __repr__(self) -> str:
        return getattr(self._source, "__name__", None) or repr(self._source)


def _key(entry: Any) -> Any:
    return next(getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field))

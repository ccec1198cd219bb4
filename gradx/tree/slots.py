"""Finding and changing the slots of a state by name."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from gradx.core.state import State
from gradx.core.types import ArrayTree, OptState

Filter = Callable[[tuple[Any, ...], Any], bool]


class _Match(NamedTuple):
    path: tuple[Any, ...]
    value: Any
    is_field: bool


def _children(node: Any) -> list[tuple[Any, Any, Any]]:
    """The name, the path entry and the value of each child."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return [(name, GetAttrKey(name), child) for name, child in zip(node._fields, node, strict=True)]
    if isinstance(node, dict):
        return [(name, DictKey(name), child) for name, child in node.items()]
    if isinstance(node, list | tuple):
        return [(None, SequenceKey(index), child) for index, child in enumerate(node)]
    return []


def _search(node: Any, key: Any, path: tuple[Any, ...], deep: bool) -> Iterator[_Match]:
    children = _children(node)
    hits = [
        _Match((*path, entry), child, isinstance(entry, GetAttrKey))
        for name, entry, child in children
        # The stage `trace` holds the slot `trace`, and it is the slot that is meant.
        if name == key and child is not None and key not in getattr(child, "_fields", ())
    ]
    yield from hits
    # Beside a slot lie other slots, in which the same name would be that of a param.
    if deep or not any(hit.is_field for hit in hits):
        for _, entry, child in children:
            yield from _search(child, key, (*path, entry), deep)


def _matches(tree: ArrayTree, key: Any, filtering: Filter | None, deep: bool) -> list[_Match]:
    found = [m for m in _search(tree, key, (), deep) if filtering is None or filtering(m.path, m.value)]
    return [match for match in found if match.is_field] or found


def get_all_with_path(tree: ArrayTree, key: Any, filtering: Filter | None = None) -> list[tuple[Any, Any]]:
    """A list of `(path, value)` for every slot called `key`.

    Args:
        tree: An optimizer's state, or any nest of NamedTuples, dicts, lists and tuples.
        key: The name of a field or a dict key, such as "mu". If both exist, fields win.
        filtering: Called as `filtering(path, value)` on each match, with a JAX key path. False rules it out.
    """
    return [(match.path, match.value) for match in _matches(tree, key, filtering, deep=key == "count")]


def get(tree: ArrayTree, key: Any, default: Any = None, filtering: Filter | None = None) -> Any:
    """The slot called `key`, such as "mu". "count" is the outermost step count.

    If several stages have one, it raises a `KeyError` that lists them: choose with `filtering`.

    Args:
        tree: An optimizer's state, or any nest of NamedTuples, dicts, lists and tuples.
        key: The name of a field or a dict key, such as "mu". If both exist, fields win.
        default: What to return if there is no such slot.
        filtering: Called as `filtering(path, value)` on each match, with a JAX key path. False rules it out.
    """
    found = _matches(tree, key, filtering, deep=key == "count" and filtering is not None)
    if len(found) > 1:
        places = [jax.tree_util.keystr(match.path) for match in found]
        raise KeyError(
            f"{key!r} is in several places: {places}. Choose one with filtering=lambda path, value: ..."
        )
    return found[0].value if found else default


def set(tree: ArrayTree, filtering: Filter | None = None, /, **kwargs: Any) -> ArrayTree:
    """A copy in which every slot that a keyword names is replaced.

    Args:
        tree: An optimizer's state, or any nest of NamedTuples, dicts, lists and tuples.
        filtering: Called as `filtering(path, value)` on each match, with a JAX key path. False rules it out.
        **kwargs: The new value for each name, in the old one's shapes and types. An unknown name is a
            `KeyError`.
    """
    for key, value in kwargs.items():
        if not (found := get_all_with_path(tree, key, filtering)):
            raise KeyError(
                f"No slot is called {key!r}. To change a hyperparameter, use gradx.replace(tx, ...)."
            )
        for path, _ in found:
            tree = _with(tree, path, value)
    return tree


def _with(node: Any, path: tuple[Any, ...], value: Any) -> Any:
    if not path:
        return value
    children = _children(node)
    values = [_with(child, path[1:], value) if entry == path[0] else child for _, entry, child in children]
    if isinstance(node, dict):
        return type(node)(zip(node, values, strict=True))
    return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)


class _NoParams(NamedTuple):
    """Params without leaves. Wherever `init` puts this, a real state has a tree like the params."""


def map_params(
    initable: Any,
    f: Callable[..., Any],
    state: OptState,
    /,
    *rest: ArrayTree,
    transform_non_params: Callable[[Any], Any] | None = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> OptState:
    """Map `f` over each slot that is a tree like the params, together with the trees in `rest`.

    Args:
        initable: The optimizer, or its `init`.
        f: Called on a slot's leaf and on the same leaf of each of `rest`. Leaves without state are skipped.
        state: The optimizer's state.
        *rest: Trees like the params, such as their shardings.
        transform_non_params: Called on every other leaf, such as a count.
        is_leaf: As for `jax.tree.map`.
    """

    def over_params(slot: ArrayTree) -> ArrayTree:
        def stop(node: Any) -> bool:
            return node is None or (is_leaf is not None and is_leaf(node))

        return jax.tree.map(
            lambda leaf, *others: None if leaf is None else f(leaf, *others), slot, *rest, is_leaf=stop
        )

    def visit(marker: Any, node: Any) -> Any:
        if isinstance(marker, _NoParams):
            return over_params(node)
        return node if transform_non_params is None else jax.tree.map(transform_non_params, node)

    outline = getattr(initable, "init", initable)(_NoParams())
    if isinstance(outline, State):
        outline = outline._replace(carry=_NoParams())
    return jax.tree.map(visit, outline, state, is_leaf=lambda node: isinstance(node, _NoParams))

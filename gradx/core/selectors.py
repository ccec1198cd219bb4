"""Choosing leaves: by a tree or a prefix of one, by a function of the params, by path globs or by NNX's filters."""

import dataclasses
import fnmatch
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self, cast

import jax
import numpy as np

from gradx.core.context import Context
from gradx.core.filters import Filter, is_filter
from gradx.core.layout import Layout, Path, show_paths, with_paths
from gradx.core.module import show
from gradx.core.ranges import is_traced


def matches(glob: str, layout: Layout, under: Path = ()) -> list[bool]:
    """Which leaves below `under` have a path, whole or from there on, that `glob` matches."""
    hits = [
        path[: len(under)] == under
        and any(fnmatch.fnmatchcase("/".join(path[start:]), glob) for start in {0, len(under)})
        for path in layout.paths
    ]
    if hits and not any(hits):
        raise ValueError(
            f"The glob {glob!r} matches no leaf. A glob must match a whole path, and '*' crosses '/'. "
            f"The paths are {show_paths(layout.paths, most=20)}."
        )
    return hits


@dataclasses.dataclass(frozen=True)
class PathLabels:
    """Labels chosen by path glob: see `by_path`."""

    rules: tuple[tuple[str, Hashable], ...]
    default: Hashable

    def labels(self, layout: Layout, wanted: Sequence[bool]) -> list[Any]:
        """The label of each leaf. Only `wanted` leaves must have one."""
        labels = [self.default] * len(wanted)
        for glob, label in reversed(self.rules):
            labels = [label if hit else old for hit, old in zip(matches(glob, layout), labels, strict=True)]
        if bare := [
            p for p, label, need in zip(layout.paths, labels, wanted, strict=True) if need and label is None
        ]:
            raise ValueError(f"by_path: no glob matches {show_paths(bare)}. Add one, or pass default=.")
        return labels

    def __call__(self, params: Any) -> Any:
        layout = Layout(params)
        present = [leaf is not None for leaf in layout.leaves]
        labels = self.labels(layout, present)
        return layout.tree([label if there else None for label, there in zip(labels, present, strict=True)])

    def __repr__(self) -> str:
        return f"by_path({dict(self.rules)!r}, default={self.default!r})"


def by_path(labels: Mapping[str, Hashable], default: Hashable = None) -> PathLabels:
    """Label each leaf by the first glob that matches its path, such as `{"encoder/*": "slow"}`.

    Args:
        labels: A label for each glob. `*` crosses `/`, and a glob that matches no leaf is an error.
        default: The label of leaves that no glob matches. Without it, every leaf must match.
    """
    return PathLabels(tuple(labels.items()), default)


def _entries(tree: Any) -> tuple[tuple[Path, Any], ...]:
    """A mask or label tree in hashable form."""
    entries = []
    for path, value in with_paths(tree):
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            if is_traced(value) or value.size != 1:
                raise TypeError(
                    f"A mask or label chooses whole leaves and must be known before compiling, but at "
                    f"{show_paths([path])} it is {value!r}. Give one Python bool or label for each leaf."
                )
            value = value.item()
        if value is not None:
            entries.append((path, value))
    return tuple(entries)


def _is_globs(mask: Any) -> bool:
    return type(mask) in (list, tuple, set, frozenset) and all(isinstance(item, str) for item in mask)


@dataclasses.dataclass(frozen=True)
class Labels:
    """A user's labels, in hashable form."""

    source: Callable[[Any], Any] | tuple[tuple[Path, Any], ...]

    @classmethod
    def of(cls, source: Any) -> Any:
        """Accept a tree, a prefix of one or a function of the params."""
        if isinstance(source, cls):
            return source
        if is_filter(source):
            return cls(Filter(source))
        # An Equinox module is callable, but one that is filled with bools or labels is a tree.
        is_tree = any(not callable(leaf) for leaf in jax.tree.leaves(source))
        is_function = isinstance(source, jax.tree_util.Partial) or (callable(source) and not is_tree)
        return cls(source if is_function else cls._freeze(source))

    @staticmethod
    def _freeze(tree: Any) -> tuple[tuple[Path, Any], ...]:
        return _entries(tree)

    def answered(self, params: Any) -> Self:
        """These labels as a tree: what their function says of `params` now."""
        layout, ask = Layout(params), cast(Callable[[Any], Any], self.source)
        answer = ask(params if isinstance(ask, Filter) else layout.bare(layout.leaves))
        return dataclasses.replace(self, source=self._freeze(answer))

    def _spread(self, ctx: Context) -> list[tuple[Path, Any]]:
        wanted = [leaf is not None for leaf in ctx.like]
        if not any(wanted):
            return [((), None)] * len(wanted)
        if isinstance(self.source, PathLabels):
            return [((), label) for label in self.source.labels(ctx.layout, wanted)]
        entries: Any = (self.answered(ctx.layout.source) if callable(self.source) else self).source
        return ctx.layout.spread(entries, "A mask or a tree of labels", wanted)

    def resolve(self, ctx: Context) -> list[Any]:
        """The label of each leaf in play, and `None` for the others."""
        return ctx.select(label for _, label in self._spread(ctx))

    def __repr__(self) -> str:
        if callable(self.source):
            return show(self.source)
        table = {"/".join(path): value for path, value in self.source}
        return repr(table.get("", table)) if len(table) <= 6 else f"<a tree of {len(table)} entries>"


@dataclasses.dataclass(frozen=True, repr=False)
class Mask(Labels):
    """A user's mask, in hashable form. Its strings are path globs."""

    inverted: bool = False
    covers_extra: bool = False

    @staticmethod
    def _freeze(tree: Any) -> tuple[tuple[Path, Any], ...]:
        return (((), tuple(sorted(tree))),) if _is_globs(tree) else _entries(tree)

    def __invert__(self) -> "Mask":
        return dataclasses.replace(self, inverted=not self.inverted)

    def resolve(self, ctx: Context) -> list[Any]:
        """Whether each leaf is chosen."""
        entries, layout = self._spread(ctx), ctx.layout
        hits = {
            (under, value): [
                matches(glob, layout, under) for glob in ([value] if isinstance(value, str) else value)
            ]
            for under, value in dict.fromkeys(entries)
            if isinstance(value, str | tuple)
        }
        chosen = [
            any(row[index] for row in hits[entry]) if entry in hits else bool(entry[1])
            for index, entry in enumerate(entries)
        ]
        return [choice != self.inverted for choice in chosen]

    def __repr__(self) -> str:
        return f"all_but({super().__repr__()})" if self.inverted else super().__repr__()


def all_but(selector: Any) -> Mask:
    """The leaves that `selector` does not choose, for use wherever a mask goes.

    Args:
        selector: Path globs, an NNX filter, a tree of bools, or a function from the params to one.
    """
    return ~Mask.of(selector)

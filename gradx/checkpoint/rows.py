"""A state that is stored as one row of bytes, and the layout that says which leaf each byte belongs to.

A packed array is its leaves one after another. So a layout lists those leaves, and does not depend on packing.
"""

import collections
import math
import re
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradx.checkpoint import trees
from gradx.drivers.leaves import Flat, from_rows, size_in_bytes, to_row

# The path, the dtype and the shape of each leaf, as lists that JSON can hold.
Layout: TypeAlias = list[list[Any]]

_PACKED = re.compile(r"(?!(?:best/)?(?:model_state|buffers)/)(.*?)/(flat|apart)/(\d+)(/.*)?")
_WEIGHTS = "params", "model_state", "buffers"


def layout_of(tree: Any) -> Layout:
    """The weights of a `TrainState` are listed by their own paths."""
    flat = Flat(tree)
    pairs = zip(flat.names, flat.shapes, strict=True)
    return [[name.removeprefix("weights/"), leaf.dtype.name, list(leaf.shape)] for name, leaf in pairs]


def unpacked(layout: Layout, params: Any) -> Layout:
    """The same bytes, with the leaves of `params` in place of each packed array."""
    leaves = layout_of({"params": params})
    packed = [name for name, _, _ in layout if name.partition("/")[0] == "params"]
    if packed == [name for name, _, _ in leaves] or not all(map(_PACKED.fullmatch, packed)):
        return layout
    paths = [name.removeprefix("params") for name, _, _ in leaves]
    by_dtype = collections.defaultdict(list)
    for index, (_, dtype, _) in enumerate(leaves):
        if f"params/apart/{index}" not in packed:
            by_dtype[dtype].append(index)
    groups = dict(enumerate(by_dtype.values()))

    found: Layout = []
    for name, dtype, shape in layout:
        if not (match := _PACKED.fullmatch(name)):
            found.append([name, dtype, shape])
            continue
        slot, kind, number, rest = match[1], match[2], int(match[3]), match[4] or ""
        group = groups.get(number, [])
        if kind == "apart" and number < len(paths):
            found.append([slot + paths[number] + rest, dtype, shape])
        elif kind == "flat" and shape == [sum(math.prod(leaves[index][2]) for index in group)]:
            found += [[slot + paths[index] + rest, dtype, leaves[index][2]] for index in group]
        else:  # It was made for other params, so it will match nothing.
            found.append([name, dtype, shape])
    return found


def of_weights(layout: Layout) -> Layout:
    return [leaf for leaf in layout if leaf[0].partition("/")[0] in _WEIGHTS]


def size_of(layout: Layout) -> int:
    return size_in_bytes(_shapes(layout))


def by_path(row: np.ndarray, layout: Layout) -> dict[str, np.ndarray]:
    return dict(zip((name for name, _, _ in layout), from_rows(row, _shapes(layout)), strict=True))


def converted(row: np.ndarray, old: Layout, new: Layout, untrained: tuple[str, ...]) -> np.ndarray:
    """The same leaves in another layout. It raises `Mismatch` if they are not those that it needs."""
    if old == new:
        return row
    names, saved = [name for name, _, _ in new], by_path(row, old)
    if "saw_finite_loss" in names:
        saved.setdefault("saw_finite_loss", np.array(True))
    leaves = trees.filled(dict(zip(names, _shapes(new), strict=True)), saved, untrained)
    return to_row([leaves[name] for name in names])


def _shapes(layout: Layout) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype)) for _, dtype, shape in layout]

"""Gathering leaves, into a stack for one step or into flat buffers. Each caller says which leaves, and how many.

A kernel on a small leaf costs more to compile and to call than to run. Gathered leaves share their kernels.
"""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import xla
from gradx.core.types import Array, Leaves

# Leaves of this many entries cost more in memory traffic than in calls.
LARGE = 2**14
_FEWEST_LEAVES = 8
_MOST_ENTRIES = 2**17


def groups(
    leaves: Sequence[Any], kind: Callable[[int], Hashable], most: Callable[[list[int]], int] = len
) -> list[list[int]]:
    """The positions of the leaves that are not `None`. Those of one type and `kind` go together, `most` at a time.

    A leaf whose kind is `None` stays alone.
    """
    alike = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        if leaf is not None:
            alike[index if (own := kind(index)) is None else (leaf.dtype, own)].append(index)
    runs = ((members, max(1, most(members))) for members in alike.values())
    return [members[first : first + n] for members, n in runs for first in range(0, len(members), n)]


def is_small(leaf: Array) -> bool:
    """Whether to reshape and join `leaf` freely. On a mesh, that would move it between devices."""
    return 0 < leaf.size < LARGE and jax.typeof(leaf).sharding.mesh.size <= 1


def small_groups(leaves: Sequence[Any], kind: Callable[[int], Hashable]) -> list[list[int]]:
    """`groups`, within the limits at which copying leaves together for one step pays."""

    def most(members: list[int]) -> int:
        parts = math.ceil(sum(leaves[index].size for index in members) / _MOST_ENTRIES)
        return math.ceil(len(members) / max(parts, 1)) if len(members) >= _FEWEST_LEAVES else 1

    return groups(leaves, lambda index: kind(index) if is_small(leaves[index]) else None, most)


def joined(leaves: Sequence[Any]) -> list[Array]:
    """The same entries in fewer arrays."""
    return pack(leaves, small_groups(leaves, lambda _: ()))


def pack(leaves: Sequence[Any], members: Iterable[Sequence[int]]) -> Leaves:
    """One flat buffer for each group. A leaf alone keeps its shape, and a group of `None`s gives `None`."""
    rows = ([leaves[index] for index in group] for group in members)
    return [row[0] if len(row) == 1 or row[0] is None else _flat(row) for row in rows]


def _flat(leaves: Sequence[Any]) -> Any:
    """NumPy's arrays are joined in NumPy, which compiles nothing."""
    is_numpy = all(isinstance(leaf, np.ndarray) for leaf in leaves)
    return (np if is_numpy else jnp).concatenate(leaves, axis=None)


def unpack(
    buffers: Leaves, members: Iterable[Sequence[int]], shapes: Sequence[Any], count: Any = None
) -> Leaves:
    """Undoes `pack`, given each leaf's shape. With a traced step `count`, leaves of one shape share a kernel."""
    leaves: dict[int, Any] = {}
    for group, buffer in zip(members, buffers, strict=True):
        if buffer is not None:
            parts = [buffer] if len(group) == 1 else _split(buffer, [shapes[index] for index in group], count)
            leaves |= zip(group, parts, strict=True)
    return list(map(leaves.get, range(len(shapes))))


def map_stacked(function: Callable[..., Any], rows: Sequence[Any], count: Any) -> list[Any]:
    """`function(*row)` for each of some rows of the same shapes, as one call on their stack."""
    if len(rows) == 1:
        return [function(*rows[0])]
    stacks, structure = jax.tree.flatten(jax.vmap(function)(*jax.tree.map(lambda *x: jnp.stack(x), *rows)))
    columns = [_split(stack.ravel(), [stack.shape[1:]] * len(rows), count) for stack in stacks]
    return [jax.tree.unflatten(structure, row) for row in zip(*columns, strict=True)]


def _split(buffer: Any, shapes: Sequence[tuple[int, ...]], count: Any) -> Leaves:
    starts = list(itertools.accumulate(map(math.prod, shapes), initial=0))
    if count is None:
        pieces = (np if isinstance(buffer, np.ndarray) else jnp).split(buffer, starts[1:-1])
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    zero = jnp.minimum(count, 0)  # The count is never negative, but XLA cannot know that.
    pairs = zip(starts, shapes, strict=False)
    return [xla.piece(buffer, np.array([start, -1], np.int32), zero, shape) for start, shape in pairs]

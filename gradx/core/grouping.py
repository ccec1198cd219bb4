"""Gathering small leaves for the length of one step.

A reduction is several kernels, and for a small leaf each costs more to compile and to call than to run. So small
leaves are copied into one array and reduced together. The state stays shaped like the params.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.types import Array, Leaves

# Leaves of this many entries cost more in memory traffic than in calls.
LARGE = 2**14
_FEWEST_LEAVES = 8
_MOST_ENTRIES = 2**17


def is_small(leaf: Array) -> bool:
    """Whether to reshape and join `leaf` freely. On a mesh, that would move it between devices."""
    return 0 < leaf.size < LARGE and jax.typeof(leaf).sharding.mesh.size <= 1


def groups(leaves: Sequence[Any], kind: Callable[[int], Hashable]) -> list[list[int]]:
    """The positions of all leaves that are not `None`, with small ones of the same `kind` together."""
    alike, result = collections.defaultdict(list), []
    for index, leaf in enumerate(leaves):
        if leaf is not None:
            alike[(leaf.dtype, kind(index)) if is_small(leaf) else index].append(index)
    for members in alike.values():
        parts = math.ceil(sum(leaves[index].size for index in members) / _MOST_ENTRIES)
        length = math.ceil(len(members) / max(parts, 1)) if len(members) >= _FEWEST_LEAVES else 1
        result += [members[first : first + length] for first in range(0, len(members), length)]
    return result


def joined(leaves: Sequence[Any]) -> list[Array]:
    """The same entries in fewer arrays."""
    members = ([leaves[index] for index in group] for group in groups(leaves, lambda _: None))
    return [row[0] if len(row) == 1 else jnp.concatenate(row, axis=None) for row in members]


def map_stacked(function: Callable[..., Any], rows: Sequence[Any], count: Any) -> list[Any]:
    """`function(*row)` for each of some rows of the same shapes, as one call on their stack."""
    if len(rows) == 1:
        return [function(*rows[0])]
    stacks, structure = jax.tree.flatten(jax.vmap(function)(*jax.tree.map(lambda *x: jnp.stack(x), *rows)))
    columns = [split(stack.ravel(), [stack.shape[1:]] * len(rows), count) for stack in stacks]
    return [jax.tree.unflatten(structure, row) for row in zip(*columns, strict=True)]


def split(buffer: Any, shapes: Sequence[tuple[int, ...]], count: Any = None) -> Leaves:
    """Cut a flat buffer into arrays. Given a traced step `count`, those of one shape share a kernel."""
    starts = list(itertools.accumulate(map(math.prod, shapes), initial=0))
    if count is None:
        pieces = (np if isinstance(buffer, np.ndarray) else jnp).split(buffer, starts[1:-1])
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    # The count is never negative, but XLA cannot know that.
    zero = jnp.minimum(count, 0)
    pairs = zip(starts, shapes, strict=False)
    return [_piece(buffer, np.array([start, -1], np.int32), zero, shape) for start, shape in pairs]


@functools.partial(jax.jit, static_argnums=3)
def _piece(buffer: Any, starts: Any, zero: Any, shape: tuple[int, ...]) -> Any:
    # XLA compiles a kernel for each constant offset, but one for all that it must read from a table.
    start = jax.lax.dynamic_index_in_dim(starts, zero, keepdims=False, allow_negative_indices=False)
    return jax.lax.dynamic_slice_in_dim(
        buffer, start, math.prod(shape), allow_negative_indices=False
    ).reshape(shape)

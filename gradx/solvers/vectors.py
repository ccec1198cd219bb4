"""A tree's leaves as one real vector, on which a solver's algebra is a few large products."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.types import Array, Leaves


def pick(condition: Array, ours: Any, theirs: Any) -> Any:
    """The tree `ours` if `condition`, and otherwise `theirs`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), ours, theirs)


def _reduce(whole: Any, pair: Any, *vectors: Array) -> Any:
    if vectors[0].size > 32:  # Short vectors share one kernel, since each takes 10 ms to compile.
        return list(map(whole, vectors))
    zeros = tuple(np.zeros((), vector.dtype) for vector in vectors)
    return jax.lax.reduce(vectors, zeros, lambda a, b: tuple(map(pair, a, b)), (0,))


sums = functools.partial(_reduce, jnp.sum, jnp.add)
maxima = functools.partial(_reduce, jnp.max, jnp.maximum)  # Of vectors with no negative entry.


def real_size(leaf: Any) -> int:
    """The entries that `leaf` takes in a vector: two for each complex one."""
    return 0 if leaf is None else leaf.size * (2 if jnp.iscomplexobj(leaf) else 1)


def offsets(like: Leaves) -> list[int]:
    """Where each leaf starts in the vector."""
    return list(itertools.accumulate(map(real_size, like), initial=0))[:-1]


def _placed(value: Array, like: Any, whole: bool = False) -> Array:
    """On a mesh with explicit axes, `value` split as `like` is, or else `whole` on each device."""
    sharding = jax.typeof(like).sharding
    if not sharding.mesh.explicit_axes:
        return value
    return jax.sharding.reshard(value, sharding.update(spec=jax.P()) if whole else sharding)


def to_vector(leaves: Leaves, dtype: Any) -> Array:
    """The entries of all leaves that are not `None`."""
    parts = [
        _placed(part, part, whole=True).ravel().astype(dtype)
        for leaf in leaves
        if leaf is not None
        for part in ((leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,))
    ]
    return jnp.concatenate(parts) if parts else jnp.zeros(0, dtype)


def to_leaves(vector: Array, like: Leaves, starts: Leaves | None = None) -> Leaves:
    """Undo `to_vector`. Given `starts` that are known only at run time, leaves of one shape share a kernel."""

    def cut(leaf: Any, start: Any) -> Array:
        part = jax.lax.dynamic_slice_in_dim(vector, start, real_size(leaf), allow_negative_indices=False)
        if jnp.iscomplexobj(leaf):
            part = jax.lax.complex(part[: leaf.size], part[leaf.size :])
        return _placed(part.reshape(leaf.shape).astype(leaf.dtype), leaf)

    pairs = zip(like, starts or offsets(like), strict=True)
    return [None if leaf is None else cut(leaf, start) for leaf, start in pairs]

"""A few numbers that stand for an array: equal up to rounding for equal arrays, and different if one entry is."""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradx.drivers.leaves import digest, is_trainable

Sketch: TypeAlias = dict[str, Any]
_SUMS, _GROUPS, _BLOCK = 3, 48, 2**16


def rounding(dtype: Any) -> float:
    """By what share of their norm two machines' versions of an array may differ."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    # Whatever its type now, it may have been computed in float32. In 16 bits, few entries round the other way.
    return max(32 * float(np.finfo(np.float32).eps), float(jnp.finfo(dtype).eps) / 8)


def sketch(array: np.ndarray, slack: float, shaken: np.ndarray | None = None, floor: float = 0.0) -> Sketch:
    """Integers are hashed. Floats give randomly weighted sums by column, so that a small feature counts too.

    Each sum may be off by `slack` times its column's norm, by a few times the change to `shaken`, and by `floor`.
    """
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    kind = {"type": f"{dtype}{list(array.shape)}", "size": array.size}
    if not is_trainable(array) or not array.size:
        return kind | {"exact": digest(array.astype(dtype)), "sums": [], "slack": []}
    sums, norms = _sums(array)
    margin = slack * norms + floor
    if shaken is not None:
        with np.errstate(all="ignore"):
            margin += 4 * _sums(array.astype(complex) - shaken.astype(complex))[1]
    holes = digest(np.flatnonzero(~np.isfinite(array)).astype(np.int64))
    return kind | {"exact": holes, "sums": np.vstack([sums, norms]).tolist(), "slack": margin.tolist()}


def sketches_agree(first: Sketch, second: Sketch) -> bool:
    if (first["type"], first["exact"]) != (second["type"], second["exact"]):
        return False
    with np.errstate(invalid="ignore"):
        gaps = np.abs(np.subtract(first["sums"], second["sums"]))
    return not np.any(gaps > np.maximum(first["slack"], second["slack"]))


@functools.cache
def _weights() -> np.ndarray:
    generator = np.random.RandomState(0)  # Its stream never changes.
    return generator.uniform(0.5, 1.0, (_SUMS, _BLOCK)) * generator.choice([-1, 1], (_SUMS, _BLOCK))


def _sums(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted sums and the norm of each of at most `_GROUPS` groups of columns."""
    table = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    columns, weights = table.shape[1], _weights()
    height = max(1, min(_BLOCK, 2**20 // columns))
    sums, squares = np.zeros((_SUMS, columns)), np.zeros(columns)
    with np.errstate(over="ignore", invalid="ignore"):
        for number, first in enumerate(range(0, len(table), height)):
            block = table[first : first + height]
            block = block.real + 0.7 * block.imag if np.iscomplexobj(block) else block
            block = np.nan_to_num(block.astype(np.float64), posinf=0, neginf=0)
            sums += weights[:, [-1 - number % _BLOCK]] * (weights[:, : len(block)] @ block)
            squares += np.square(block).sum(axis=0)
        sums *= weights[:, np.arange(columns) % _BLOCK]
        edges = np.unique(np.arange(_GROUPS) * columns // _GROUPS)
        return np.add.reduceat(sums, edges, axis=1), np.sqrt(np.add.reduceat(squares, edges))

"""One trial's arrays, out of those that a chunk stacks along (seeds, points), and back into a chunk."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.drivers import cache
from gradx.drivers.leaves import from_rows, size_in_bytes, to_row

# Past this size, fetching a whole stack from an accelerator takes longer than compiling a program to avoid it.
LARGE_BYTES = 2**27


class Stack:
    """A chunk's arrays. Most trials' are never wanted, so they come to the host only on demand."""

    def __init__(self, leaves: list[Array], on_cpu: bool) -> None:
        self.leaves, self._stays = leaves, not on_cpu and size_in_bytes(leaves) > LARGE_BYTES

    @functools.cached_property
    def _on_host(self) -> list[np.ndarray]:
        return [np.asarray(leaf) for leaf in self.leaves]

    def row(self, seed: int, point: int) -> np.ndarray:
        """One trial, as a row of bytes."""
        if self._stays:
            return to_row(cache.jitted(_one, like=self.leaves)(self.leaves, np.int32(seed), np.int32(point)))
        return to_row(self._on_host, (seed, point))


@dataclass(frozen=True)
class Held:
    """A trial's row that is still on the device, where it keeps its whole stack alive. NumPy can read it."""

    stack: Stack
    seed: int
    point: int

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.stack.row(self.seed, self.point)


def stacked(rows: list[list[Any]], shapes: list[Any]) -> list[Any]:
    """The leaves of a chunk, from each of its trials' rows. Those that are all `Held` never visit the host."""
    flat = [row for line in rows for row in line]
    if not all(isinstance(row, Held) for row in flat):
        return from_rows(np.array([list(map(np.asarray, line)) for line in rows]), shapes)
    seeds, points = np.array([(row.seed, row.point) for row in flat], np.int32).T.reshape(2, len(rows), -1)
    leaves = flat[0].stack.leaves
    for stack in dict.fromkeys(row.stack for row in flat):
        here = np.reshape([row.stack is stack for row in flat], seeds.shape)
        leaves = cache.jitted(_placed, like=leaves)(leaves, stack.leaves, here, seeds, points)
    return leaves


def _one(leaves: list[Array], seed: Array, point: Array) -> list[Array]:
    return [leaf[seed, point] for leaf in leaves]


def _placed(old: list[Array], source: list[Array], here: Array, seeds: Array, points: Array) -> list[Array]:
    return [
        jnp.where(jnp.expand_dims(here, range(2, kept.ndim)), leaf[seeds, points], kept)
        for kept, leaf in zip(old, source, strict=True)
    ]

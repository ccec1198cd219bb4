"""A function of one or two variables, in any pytree, as a function of rows of coordinates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from gradx.core.types import Params
from gradx.drivers import cache
from gradx.drivers.canvas import literal
from gradx.drivers.tracing import Traced, with_derivatives
from gradx.plot.tracks import Trajectory, traced_at

# Points are taken this many at a time, so that one program serves every request and a loss over data fits in memory.
_BATCH = 160


class Route(NamedTuple):
    """A trajectory whose points are rows of coordinates."""

    points: np.ndarray
    values: np.ndarray
    diverged: bool = False


def rows(points: Any) -> np.ndarray:
    """A tree of stacked points, as one row for each."""
    return np.column_stack([np.reshape(x, (len(x), -1)) for x in jax.tree.leaves(points)]).astype(float)


def route_of(track: Trajectory) -> Route:
    return Route(rows(track.points), np.asarray(track.values, float), track.diverged)


def lattice(sides: Any) -> np.ndarray:
    """Every combination of the sides' values, with the coordinates along a last axis."""
    return np.stack(np.meshgrid(*sides, indexing="ij"), axis=-1)


def _values(function: Traced, points: Params) -> Any:
    return jax.vmap(function)(points)


def _gradients(function: Traced, points: Params) -> Any:
    return jax.vmap(jax.grad(function))(points)


class Terrain:
    """`fn`, for arguments like `start`."""

    def __init__(self, fn: Callable[[Params], Any], start: Params) -> None:
        self.fn, self._start = fn, jax.tree.map(np.asarray, start)
        leaves = jax.tree.leaves(self._start)
        self.size = sum(leaf.size for leaf in leaves)
        if self.size not in (1, 2) or any(map(np.iscomplexobj, leaves)):
            raise ValueError(
                f"A picture needs one or two real variables, but the start has {self.size}"
                f"{' complex' * any(map(np.iscomplexobj, leaves))}. Use plot.convergence."
            )
        self.start = rows(jax.tree.map(lambda x: x[None], self._start))[0]
        self._function = traced_at(fn, self._start)

    def values(self, points: np.ndarray) -> np.ndarray:
        return self._at(points, _values, self._function)[..., 0]

    def gradients(self, points: np.ndarray) -> np.ndarray:
        return self._at(points, _gradients, with_derivatives(self._function, self._start))

    def names(self) -> list[str]:
        """Each variable's name in the tree. The entries of a bare vector have only numbers."""
        names = []
        for path, leaf in jax.tree.leaves_with_path(self._start):
            named = any(not isinstance(key, jax.tree_util.SequenceKey) for key in path)
            name = literal(jax.tree_util.keystr(path, simple=True, separator="."))
            for index in range(leaf.size):
                names.append((f"{name}[{index}]" if leaf.size > 1 else name) if named else None)
        numbered = ["θ"] if self.size == 1 else ["θ₁", "θ₂"]
        return [name or number for name, number in zip(names, numbered, strict=True)]

    def _at(self, points: np.ndarray, apply: Callable[..., Any], function: Traced) -> np.ndarray:
        flat = points.reshape(-1, self.size)
        batches = [
            self._tree(np.resize(flat[i:][:_BATCH], (_BATCH, self.size))) for i in range(0, len(flat), _BATCH)
        ]
        run = cache.jitted(apply, like=(function, batches[0]))
        found = np.concatenate([rows(jax.device_get(run(function, batch))) for batch in batches])
        return found[: len(flat)].reshape(*points.shape[:-1], -1)

    def _tree(self, batch: np.ndarray) -> Params:
        structure: Any
        leaves, structure = jax.tree.flatten(self._start)
        columns = np.split(batch, np.cumsum([leaf.size for leaf in leaves[:-1]], dtype=int), axis=1)
        with np.errstate(over="ignore"):
            return structure.unflatten(
                [
                    x.reshape(len(x), *leaf.shape).astype(leaf.dtype)
                    for x, leaf in zip(columns, leaves, strict=True)
                ]
            )

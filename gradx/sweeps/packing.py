"""Keeping a trial's small leaves in one flat array.

Each leaf costs the optimizer a few kernels, whatever its size, and kernels are what take time to compile.
Nobody sees a sweep's optimizer state, so it can be laid out for speed.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.factors import TreeScale
from gradx.core.rule import Elementwise
from gradx.training.leaves import Skeleton

# Above this, copying a leaf in and out at each step costs more than its own kernels do.
_SMALL_ENTRIES = 4096
_FEWEST_LEAVES = 3


@dataclass(frozen=True)
class Packing:
    """Packed params are a dict of the leaves that stay apart, and of one flat array for each dtype."""

    skeleton: Skeleton
    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, params: Any, skeleton: Skeleton, tx: Any) -> "Packing":
        leaves, structure = jax.tree.flatten(params)
        by_dtype = defaultdict(list)
        # Only an optimizer that cannot tell where one leaf ends gives the same result.
        if all(
            isinstance(part.stage, Elementwise | TreeScale) and not part.masks for part in tx.pipeline.parts
        ):
            for index, leaf in enumerate(leaves):
                if leaf.size <= _SMALL_ENTRIES and jnp.issubdtype(leaf.dtype, jnp.floating):
                    by_dtype[leaf.dtype].append(index)
        groups = tuple(tuple(group) for group in by_dtype.values() if len(group) >= _FEWEST_LEAVES)
        return cls(skeleton, structure, tuple(leaf.shape for leaf in leaves), groups)

    def pack(self, params: Any) -> Any:
        if not self.groups:
            return params
        apart = dict(enumerate(jax.tree.leaves(params)))
        flat = [jnp.concatenate([apart.pop(index).ravel() for index in group]) for group in self.groups]
        return {"apart": apart, "flat": flat}

    def unpack(self, packed: Any) -> Any:
        if not self.groups:
            return packed
        leaves = dict(packed["apart"])
        for group, flat in zip(self.groups, packed["flat"], strict=True):
            edges = np.cumsum([math.prod(self.shapes[index]) for index in group])[:-1].tolist()
            pieces = (np if isinstance(flat, np.ndarray) else jnp).split(flat, edges)
            leaves |= {
                index: piece.reshape(self.shapes[index]) for index, piece in zip(group, pieces, strict=True)
            }
        return self.structure.unflatten(leaves[index] for index in range(len(self.shapes)))

    def fill(self, packed: Any) -> Any:
        """The model as the user's functions expect it."""
        return self.skeleton.fill(self.unpack(packed))

"""Which axes of a model's weights are the inputs, and which the outputs.

A shape cannot say: (3, 16, 32) is a convolution, a stack of three dense layers or an attention projection. So the
answer comes from the layer that owns the leaf, or from the leaves beside it.
"""

import dataclasses
import math
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from gradx.core.layout import Layout, Path

Shape: TypeAlias = tuple[int, ...]

# What libraries call the fields of their layers. A `weight` has its outputs first, as in PyTorch.
_WEIGHTS = "kernel", "w", "weight", "weights"
_SHIFTS = "bias", "offset", "beta"
_NORMS = r"^(scale|gamma)$|(?<![a-z])norm|norm(?![a-z])"


class Reading(NamedTuple):
    """One way to see a weight. Its other axes stack separate matrices."""

    inputs: Sequence[int]
    outputs: Sequence[int]


def _inputs_first(rank: int, stacked: int, outputs: int = 1) -> Reading:
    return Reading(range(stacked, rank - outputs), range(rank - outputs, rank))


def _outputs_first(rank: int, stacked: int) -> Reading:
    return Reading(range(stacked + 1, rank), [stacked])


def _equinox_layers(tree: Any, under: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Equinox's modules in `tree`, at any depth. Unlike Flax's, they stay in the params."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    if isinstance(tree, module):
        yield under, tree
    for keys, node in jax.tree.leaves_with_path(tree, lambda x: x is not tree and isinstance(x, module)):
        if isinstance(node, module):
            path = (jax.tree_util.keystr((key,), simple=True) for key in keys)
            yield from _equinox_layers(node, (*under, *path))


def _of_equinox(layer: Any, field: str, rank: int) -> list[Reading]:
    nn = sys.modules["equinox"].nn
    if field == "weight" and isinstance(layer, nn.Conv | nn.ConvTranspose):
        return [_outputs_first(rank, rank - 2 - layer.num_spatial_dims)]
    if field == "weight" and isinstance(layer, nn.Embedding):
        return [_inputs_first(rank, rank - 2)]
    if field.startswith("weight") and isinstance(layer, nn.Linear | nn.GRUCell | nn.LSTMCell):
        return [_outputs_first(rank, rank - 2)]
    return []


def _is_gain(keys: Path) -> bool:
    """Whether a leaf is a norm's. Stacked, and with no layer or bias to go by, it has only its name to say so."""
    named = any(re.search(_NORMS, key) for key in keys[-2:])
    return named and keys[-1] not in ("kernel", "embedding", *_SHIFTS)


def _fitting(shape: Shape, bias: Shape, outputs_first: bool) -> list[Reading]:
    """The readings under which `bias` has the stacked axes and then the outputs, as a layer's bias does."""
    rank, size, found = len(shape), len(bias), []
    if outputs_first and size > 1 and bias[-1] == 1:  # It may be shaped to broadcast over an image.
        found += _fitting(shape, bias[:-1], True)
    if not 0 < size < rank:
        return found
    if outputs_first and shape[:size] == bias:
        found.append(_outputs_first(rank, size - 1))
    found = found or [
        _inputs_first(rank, n, size - n) for n in range(size) if shape[:n] + shape[n - size :] == bias
    ]
    # A transposed convolution may exchange the last two axes, and so may a plain matrix.
    if not found and (rank > size + 1 or size == 1) and shape[: size - 1] + shape[-2:-1] == bias:
        found.append(Reading([*range(size - 1, rank - 2), rank - 1], [rank - 2]))
    return found


class Kernels:
    """What a tree of params shows of its weights."""

    def __init__(self, layout: Layout) -> None:
        pairs = zip(layout.paths, layout.leaves, strict=True)
        self._shapes = {names(path): leaf.shape for path, leaf in pairs if hasattr(leaf, "shape")}
        self._layers = dict(_equinox_layers(layout.bare(layout.leaves)))

    def _layer(self, path: Path) -> Any:
        """The layer of Equinox's that has this leaf as a field, if any. A subclass may add others."""
        layer = self._layers.get(path[:-1])
        bases = [base for base in type(layer).__mro__ if base.__module__.startswith("equinox.nn.")]
        return layer if bases and path[-1] in {field.name for field in dataclasses.fields(bases[0])} else None

    def is_embedding(self, path: Path) -> bool:
        """Whether the leaf is the table of an Equinox `Embedding`. Flax's is called "embedding"."""
        layer = self._layer(path)
        return layer is not None and isinstance(layer, sys.modules["equinox"].nn.Embedding)

    def readings(self, path: Path, shape: Shape) -> list[Reading]:
        """The ways to see a leaf that the tree leaves open, the least stacked first. Vectors have none."""
        rank, keys = len(shape), names(path)
        if rank < 2:
            return []
        if (layer := self._layer(path)) is not None:
            return _of_equinox(layer, path[-1], rank)
        scope, field = keys[:-1], keys[-1]
        if field in _SHIFTS or (field == "b" and _fitting(self._shapes.get((*scope, "w"), ()), shape, False)):
            return []
        bias, outputs_first = self._bias(scope) if field in _WEIGHTS else None, field == "weight"
        if outputs_first and bias == shape:  # A norm's gain.
            return []
        fitting = _fitting(shape, bias, outputs_first) if bias else []
        if not fitting and _is_gain(keys):
            return []
        usual = _outputs_first if outputs_first else _inputs_first
        found = fitting or [usual(rank, stacked) for stacked in range(rank - 1)]
        if len(found) == 1:
            return found
        if field == "kernel" and (heads := self._attention(scope)) and (bias is None or heads in fitting):
            return [heads]
        # Axes of length 1 can leave no difference between them.
        if not fitting and math.prod(shape[2:] if outputs_first else shape[:-2]) == 1:
            return found[:1]
        if field == "embedding" or (shape[-1] == 1 and not outputs_first):
            return found[-1:]
        stacks = [reading for reading in found if 0 not in (*reading.inputs, *reading.outputs)]
        return stacks if stacks and self._in_a_stack(scope, shape[0]) else found

    def _bias(self, scope: Path) -> Shape | None:
        return self._shapes.get((*scope, "bias"), self._shapes.get((*scope, "b")))

    def _attention(self, scope: Path) -> Reading | None:
        """The reading of a projection in Flax's attention, whose `query` and `out` share an axis of heads."""
        query, out = (self._shapes.get((*scope[:-1], part, "kernel"), ()) for part in ("query", "out"))
        rank, bias = len(out), self._bias((*scope[:-1], "out"))
        paired = len(query) == rank > 2 and query[:-3] + query[-2:-1] == out[:-2]
        if not paired or (bias and len(bias) != rank - 2):
            return None
        outputs = {"query": 2, "key": 2, "value": 2, "out": 1}.get(scope[-1]) if scope else None
        return _inputs_first(rank, rank - 3, outputs) if outputs else None

    def _in_a_stack(self, scope: Path, length: int) -> bool:
        """Whether all leaves of an enclosing module have a first axis of `length`, and so does a norm's gain."""
        for depth in range(len(scope), -1, -1):
            inside = {keys: shape for keys, shape in self._shapes.items() if keys[:depth] == scope[:depth]}
            if any(shape[:1] != (length,) for shape in inside.values()):
                break
            if any(len(shape) == 2 and _is_gain(keys) for keys, shape in inside.items()):
                return True
        return False


def names(path: Path) -> Path:
    """A leaf's keys in lower case, and split where Haiku or a flattened tree joins them."""
    return tuple("/".join(path).lower().split("/"))

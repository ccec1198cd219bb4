"""Which leaves a matrix method takes, and how each is seen as a batch of matrices."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from gradx.core import entry
from gradx.core.context import Context
from gradx.core.layout import Path
from gradx.core.ranges import check_size
from gradx.core.selectors import Labels, Mask
from gradx.core.types import Array, MaskOrFn, Params

_RULES = ("hidden", "all", "2d", "adam")
_VECTORS = r"^(bias|scale|offset|gamma|beta)$|(?<![a-z])norm|norm(?![a-z])"
_ENDS = r"embed|^(emb|wte|wpe|tokens|positions|classifier|logits|readout)(?![a-z])|(^|_)(emb|head)$"


@dataclasses.dataclass(frozen=True)
class MatrixAxes:
    """The roles of a leaf's axes. Those not named are batch axes, such as layers or experts.

    Attributes:
        reduction_axis: The axis or axes of the inputs.
        output_axis: The axis or axes of the outputs.
        parts: The number of matrices side by side along the outputs: 3 for a fused query, key and value.
    """

    reduction_axis: Sequence[int] | int = 0
    output_axis: Sequence[int] | int = 1
    parts: int = 1

    def __post_init__(self) -> None:
        check_size(self.parts, "MatrixAxes: parts")
        for field in ("reduction_axis", "output_axis"):
            axes = getattr(self, field)
            object.__setattr__(self, field, tuple(axes) if isinstance(axes, Sequence) else (axes,))


MuonDimensionNumbers = MatrixAxes


@dataclasses.dataclass(frozen=True)
class View:
    """One leaf as a batch of inputs-by-outputs matrices."""

    leaf: tuple[int, ...]
    order: tuple[int, ...]
    """The leaf's axes: those of the batch, then the inputs, then the outputs."""
    whole: tuple[int, int, int, int]
    """The sizes of the batch, the inputs, the fused parts and one part's outputs."""
    blocks: tuple[int, int] = (1, 1)
    """Into how many blocks the inputs and the outputs are cut. Zeros fill up the last."""

    @classmethod
    def of(cls, shape: tuple[int, ...], axes: Any, where: str) -> Self:
        """The view that `axes` describes. `where` names the leaf in errors."""
        rank = len(shape)
        inputs, outputs = ([a + rank * (a < 0) for a in x] for x in (axes.reduction_axis, axes.output_axis))
        batch = [axis for axis in range(rank) if axis not in inputs + outputs]
        if sorted(order := batch + inputs + outputs) != list(range(rank)):
            raise ValueError(
                f"The leaf at {where} has shape {shape}, which does not fit {axes}. Name each axis at most "
                'once, or label the leaf "adam".'
            )
        count, rows, columns = (math.prod(shape[axis] for axis in x) for x in (batch, inputs, outputs))
        if columns % axes.parts:
            raise ValueError(
                f"The leaf at {where} has {columns} outputs, so it is not {axes.parts} equal parts."
            )
        return cls(shape, tuple(order), (count, rows, axes.parts, columns // axes.parts))

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of matrices, and the inputs and outputs of each."""
        (count, rows, parts, columns), (down, across) = self.whole, self.blocks
        return count * parts * down * across, -(-rows // down), -(-columns // across)

    def cut(self, longest: int) -> Self:
        """This view in equal blocks, with no side above `longest`."""
        return dataclasses.replace(self, blocks=(-(-self.whole[1] // longest), -(-self.whole[3] // longest)))

    def matrices(self, leaf: Array) -> Array:
        """`leaf` as an array of `shape`."""
        (count, rows, parts, columns), (down, across), (_, n, m) = self.whole, self.blocks, self.shape
        whole = leaf.transpose(self.order).reshape(self.whole)
        padded = jnp.pad(whole, [(0, 0), (0, down * n - rows), (0, 0), (0, across * m - columns)])
        return padded.reshape(count, down, n, parts * across, m).swapaxes(2, 3).reshape(self.shape)

    def restore(self, matrices: Array) -> Array:
        """The inverse of `matrices`."""
        (count, rows, parts, columns), (down, across), (_, n, m) = self.whole, self.blocks, self.shape
        padded = matrices.reshape(count, down, parts * across, n, m).swapaxes(2, 3)
        whole = padded.reshape(count, down * n, parts, across * m)[:, :rows, :, :columns]
        back = [self.order.index(axis) for axis in range(len(self.order))]
        return whole.reshape([self.leaf[axis] for axis in self.order]).transpose(back)


def _usual_axes(path: Path, shape: tuple[int, ...], hidden_only: bool) -> MatrixAxes | None:
    """The axes of a leaf that is named and laid out as Flax, Equinox or Haiku would have it."""
    keys, rank = "/".join(path).lower().split("/"), len(shape)

    def called(pattern: str, last: int = 0) -> bool:
        return any(re.search(pattern, key) for key in keys[-last:])

    if rank < 2 or called(_VECTORS, 2) or (hidden_only and called(_ENDS)):
        return None
    if keys[-1] == "weight":  # Outputs first.
        convolution = (rank > 2 and called("conv")) or (rank == 4 and shape[2] == shape[3] < shape[0])
        inputs, outputs = (range(1, rank), [0]) if convolution else ([-1], [-2])
    elif rank > 2 and called("^(query|key|value)$", 2) and shape[-3] > shape[-2]:
        inputs, outputs = [-3], [-2, -1]
    elif rank > 2 and called("^out$", 2) and shape[-3] * shape[-2] == shape[-1]:
        inputs, outputs = [-3, -2], [-1]
    elif called("conv") or (rank == 4 and shape[0] == shape[1]):
        inputs, outputs = range(rank - 1), [-1]
    else:
        inputs, outputs = [-2], [-1]
    fan_in, fan_out = (math.prod(shape[axis] for axis in axes) for axes in (inputs, outputs))
    fused = called("qkv|c_attn", 2) and fan_out == 3 * fan_in
    return MatrixAxes(inputs, outputs, 3 if fused else 1) if min(fan_in, fan_out) > 1 else None


def _is_axes(label: Any) -> bool:
    return hasattr(label, "reduction_axis")  # Optax's own MuonDimensionNumbers too, which is a tuple.


def _as_label(label: Any) -> Any:
    if label is None:
        return "adam"
    return MatrixAxes(*label) if isinstance(label, tuple) and _is_axes(label) else label


def _view(label: Any, path: Path, shape: tuple[int, ...], where: str) -> View | None:
    axes = _as_label(label)
    if not _is_axes(axes):
        if label not in _RULES:
            raise ValueError(
                f"The leaf at {where} has the label {label!r}, but a matrix method takes a gradx.MatrixAxes "
                f"or one of {_RULES}. For path globs, use gradx.by_path."
            )
        if label in ("hidden", "all"):
            axes = _usual_axes(path, shape, label == "hidden")
        else:
            axes = MatrixAxes() if label == "2d" and len(shape) == 2 else None
    return None if axes is None or 0 in shape else View.of(shape, axes, where)


@dataclasses.dataclass(frozen=True, repr=False)
class Matrices(Mask):
    """A user's choice of matrices, in hashable form. As a mask, it chooses the leaves that have a view."""

    @staticmethod
    def _freeze(tree: Any) -> tuple[tuple[Path, Any], ...]:
        labels = jax.tree.map(_as_label, tree, is_leaf=lambda node: node is None or _is_axes(node))
        return Labels._freeze(labels)

    def views(self, ctx: Context) -> list[View | None]:
        """The view of each leaf in play, or `None` if it is left to Adam."""
        layout = ctx.layout
        return [
            None if leaf is None else _view(label, layout.paths[index], leaf.shape, layout.name(index))
            for index, (leaf, label) in enumerate(zip(ctx.like, Labels.resolve(self, ctx), strict=True))
        ]

    def resolve(self, ctx: Context) -> list[Any]:
        return [(view is not None) != self.inverted for view in self.views(ctx)]


def matrix_shapes(params: Params, matrices: MaskOrFn = "hidden") -> dict[str, tuple[int, int, int] | None]:
    """How a matrix method sees each leaf, by path: as `(matrices, inputs, outputs)`, or `None` for AdamW.

    Args:
        params: The model's parameters.
        matrices: What the optimizer is given: one label for all leaves, a tree of labels or a prefix of one,
            a function of the params, or `by_path(...)`. A label is a `MatrixAxes` or one of these:

            - "all": every weight matrix. Names and shapes tell convolutions, attention heads, fused
              projections and stacked layers apart, and find biases and norms' scales even when stacked.
            - "hidden": as "all", without leaves named like an embedding or an output head.
            - "2d": every leaf with exactly two axes, inputs first.
            - "adam", or `None` in a tree: none.
    """
    ctx = entry.open_params(params)
    rows = zip(ctx.layout.paths, ctx.like, Matrices.of(matrices).views(ctx), strict=True)
    return {"/".join(path): view and view.shape for path, leaf, view in rows if leaf is not None}

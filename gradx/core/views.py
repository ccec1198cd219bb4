"""Which leaves a matrix method takes, and how each is seen as a batch of matrices."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from gradx.core import boundary
from gradx.core.context import Context
from gradx.core.kernels import Kernels, names
from gradx.core.layout import Path
from gradx.core.ranges import check_size
from gradx.core.selectors import Labels, Mask
from gradx.core.types import Array, MaskOrFn, Params

_RULES = ("hidden", "all", "2d", "adam")
_ENDS = r"embed|^(emb|wte|wpe|tokens|positions|classifier|logits|readout)(?![a-z])|(^|_)(emb|head)$"


@dataclasses.dataclass(frozen=True)
class MatrixAxes:
    """The roles of a leaf's axes. Those not named are batch axes, such as layers or experts.

    Args:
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


GaLoreDimensionNumbers = MuonDimensionNumbers = MatrixAxes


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


def _usual_axes(kernels: Kernels, path: Path, shape: tuple[int, ...], hidden_only: bool) -> list[MatrixAxes]:
    """Each way in which "all" or "hidden" could see a leaf. Names choose the leaves, and find fused ones."""
    keys = names(path)
    if hidden_only and (kernels.is_embedding(path) or any(re.search(_ENDS, key) for key in keys)):
        return []
    fused, found = any(re.search("qkv|c_attn", key) for key in keys[-2:]), []
    for reading in kernels.readings(path, shape):
        fan_in, fan_out = (math.prod(shape[axis] for axis in axes) for axes in reading)
        found.append(MatrixAxes(*reading, 3 if fused and fan_out == 3 * fan_in else 1))
    return [axes for axes in found if axes.parts == 3 and len(shape) == 3] or found


def _is_axes(label: Any) -> bool:
    return hasattr(label, "reduction_axis")  # Optax's own MuonDimensionNumbers too, which is a tuple.


def _as_label(label: Any) -> Any:
    if label is None:
        return "adam"
    return MatrixAxes(*label) if isinstance(label, tuple) and _is_axes(label) else label


def _ambiguity(path: Path, shape: tuple[int, ...], where: str, found: list[MatrixAxes]) -> ValueError:
    options = [f"gradx.MatrixAxes({axes.reduction_axis}, {axes.output_axis})" for axes in found]
    return ValueError(
        f"The leaf at {where} has shape {shape}, and neither a layer nor a bias shows which axes are its inputs and "
        f"outputs. As one matrix, such as a convolution, it is {options[0]}, and as a stack of layers, {options[-1]}. "
        f'Say which, or "adam", with matrices=gradx.by_path({{{"/".join(path)!r}: ...}}, default="hidden") or '
        'default="all". A glob can label many leaves.'
    )


@dataclasses.dataclass(frozen=True, repr=False)
class Matrices(Mask):
    """A user's choice of matrices, in hashable form. As a mask, it chooses the leaves that have a view."""

    needs_axes: ClassVar[bool] = True

    @staticmethod
    def _freeze(tree: Any) -> tuple[tuple[Path, Any], ...]:
        labels = jax.tree.map(_as_label, tree, is_leaf=lambda node: node is None or _is_axes(node))
        return Labels._freeze(labels)

    def views(self, ctx: Context, either_way: bool = False) -> list[View | None]:
        """The view of each leaf in play, or `None` if it is left to Adam.

        With `either_way`, for a rule that treats both sides alike, a plain matrix lies as its field's name has it,
        whatever its layer says. That order is part of the format of the rule's state.
        """
        layout, kernels = ctx.layout, functools.cache(lambda: Kernels(ctx.layout))

        def view(index: int, shape: tuple[int, ...], label: Any) -> View | None:
            path, where = layout.paths[index], layout.name(index)
            if _is_axes(axes := _as_label(label)):
                return None if 0 in shape else View.of(shape, axes, where)
            if label not in _RULES:
                raise ValueError(
                    f"The leaf at {where} has the label {label!r}, but a matrix method takes a gradx.MatrixAxes "
                    f"or one of {_RULES}. For path globs, use gradx.by_path."
                )
            if label == "adam" or 0 in shape or len(shape) < 2:
                return None
            if label == "2d":
                return View.of(shape, MatrixAxes(), where) if len(shape) == 2 else None
            if not (found := _usual_axes(kernels(), path, shape, label == "hidden")):
                return None
            if len(found) > 1 and self.needs_axes:
                raise _ambiguity(path, shape, where, found)
            axes, down, across = found[0], len(shape) - 2, len(shape) - 1
            if either_way and axes in (MatrixAxes(down, across), MatrixAxes(across, down)):
                axes = MatrixAxes(across, down) if names(path)[-1] == "weight" else MatrixAxes(down, across)
            seen = View.of(shape, axes, where)
            return seen if min(seen.shape[1:]) > 1 else None

        rows = enumerate(zip(ctx.like, Labels.resolve(self, ctx), strict=True))
        return [None if leaf is None else view(index, leaf.shape, label) for index, (leaf, label) in rows]

    def resolve(self, ctx: Context) -> list[Any]:
        return [(view is not None) != self.inverted for view in self.views(ctx)]


class WholeLeaves(Matrices):
    """The choice of a method that takes each leaf whole, and so need not know its axes."""

    needs_axes = False


def matrix_shapes(params: Params, matrices: MaskOrFn = "hidden") -> dict[str, tuple[int, int, int] | None]:
    """How a matrix method sees each leaf, by path: as `(matrices, inputs, outputs)`, or `None` for AdamW.

    Args:
        params: The model's parameters.
        matrices: What the optimizer is given: one label for all leaves, a tree of labels or a prefix of one,
            a function of the params, or `by_path(...)`. A label is a `MatrixAxes` or one of these:

            - "all": every weight matrix. The layer that owns a leaf, or its bias, tells convolutions, attention
              heads and stacked layers apart. A leaf that could be more than one of them is an error.
            - "hidden": as "all", without embeddings and leaves named like an output head.
            - "2d": every leaf with exactly two axes, inputs first.
            - "adam", or `None` in a tree: none.
    """
    ctx = boundary.open_params(params)
    rows = zip(ctx.layout.paths, ctx.like, Matrices.of(matrices).views(ctx), strict=True)
    return {"/".join(path): view and view.shape for path, leaf, view in rows if leaf is not None}

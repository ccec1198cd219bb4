"""Functions on whole trees, and on the slots of a state."""

from typing import TYPE_CHECKING

from gradx.tree.arithmetic import (
    add,
    add_scale,
    allclose,
    clip,
    conj,
    div,
    max,
    min,
    mul,
    norm,
    real,
    scale,
    size,
    sub,
    sum,
    vdot,
    where,
)
from gradx.tree.creation import (
    batch_shape,
    cast,
    cast_like,
    dtype,
    full_like,
    ones_like,
    random_like,
    split_key_like,
    unwrap_random_key_data,
    zeros_like,
)
from gradx.tree.moments import (
    bias_correction,
    update_infinity_moment,
    update_moment,
    update_moment_per_elem_norm,
)
from gradx.tree.slots import get, get_all_with_path, map_params, set
from gradx.vocabulary import explain_missing

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)

__all__ = [
    "add",
    "add_scale",
    "allclose",
    "batch_shape",
    "bias_correction",
    "cast",
    "cast_like",
    "clip",
    "conj",
    "div",
    "dtype",
    "full_like",
    "get",
    "get_all_with_path",
    "map_params",
    "max",
    "min",
    "mul",
    "norm",
    "ones_like",
    "random_like",
    "real",
    "scale",
    "set",
    "size",
    "split_key_like",
    "sub",
    "sum",
    "unwrap_random_key_data",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
    "vdot",
    "where",
    "zeros_like",
]

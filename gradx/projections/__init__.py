"""Euclidean projections: the nearest point of a set, for a whole pytree taken as one vector.

Apply one to the params after `apply_updates` to keep them in the set. Arithmetic is float32 at least, and
float leaves keep their types.
"""

from typing import TYPE_CHECKING

from gradx.projections.boxes import (
    projection_box,
    projection_hypercube,
    projection_linf_ball,
    projection_non_negative,
)
from gradx.projections.lengths import projection_l2_ball, projection_l2_sphere
from gradx.projections.orthogonal import projection_orthogonal
from gradx.projections.planes import projection_halfspace, projection_hyperplane, projection_vector
from gradx.projections.sums import projection_l1_ball, projection_l1_sphere, projection_simplex
from gradx.vocabulary import explain_missing

__all__ = [
    "projection_box",
    "projection_halfspace",
    "projection_hypercube",
    "projection_hyperplane",
    "projection_l1_ball",
    "projection_l1_sphere",
    "projection_l2_ball",
    "projection_l2_sphere",
    "projection_linf_ball",
    "projection_non_negative",
    "projection_orthogonal",
    "projection_simplex",
    "projection_vector",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)

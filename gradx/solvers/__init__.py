"""Minimising a smooth function: line searches, quasi-Newton directions, and `minimize`."""

from gradx.solvers.backtracking import BacktrackingLinesearchInfo, scale_by_backtracking_linesearch
from gradx.solvers.directions import (
    scale_by_barzilai_borwein,
    scale_by_bfgs,
    scale_by_conjugate_gradient,
    scale_by_lbfgs,
)
from gradx.solvers.line_search import value_and_grad_from_state
from gradx.solvers.methods import barzilai_borwein, bfgs, conjugate_gradient, lbfgs
from gradx.solvers.minimization import minimize
from gradx.solvers.solution import Solution, Status
from gradx.solvers.zoom import ZoomLinesearchInfo, scale_by_zoom_linesearch

__all__ = [
    "BacktrackingLinesearchInfo",
    "Solution",
    "Status",
    "ZoomLinesearchInfo",
    "barzilai_borwein",
    "bfgs",
    "conjugate_gradient",
    "lbfgs",
    "minimize",
    "scale_by_backtracking_linesearch",
    "scale_by_barzilai_borwein",
    "scale_by_bfgs",
    "scale_by_conjugate_gradient",
    "scale_by_lbfgs",
    "scale_by_zoom_linesearch",
    "value_and_grad_from_state",
]

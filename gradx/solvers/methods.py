"""Optimizers for smooth functions with exact gradients: a direction, and then a line search.

Those with a search are called as `update(grads, state, params, value=value, grad=grads, value_fn=fn)`, which
`minimize` does for you.
"""

from gradx.core import GradientTransformation, Stage, chain
from gradx.core.types import ScalarOrSchedule
from gradx.rules.scaling import negate, scale_by_learning_rate
from gradx.solvers.directions import (
    scale_by_barzilai_borwein,
    scale_by_bfgs,
    scale_by_conjugate_gradient,
    scale_by_lbfgs,
)
from gradx.solvers.zoom import scale_by_zoom_linesearch

_FROM_ONE = scale_by_zoom_linesearch(20, initial_guess_strategy="one")
_NEAR_EXACT = scale_by_zoom_linesearch(50, curv_rtol=0.1, stepsize_precision=0.0)


def _descend(
    direction: Stage, learning_rate: ScalarOrSchedule | None, linesearch: GradientTransformation | None
) -> Stage:
    downhill = negate() if learning_rate is None else scale_by_learning_rate(learning_rate)
    return chain(direction, downhill, *([] if linesearch is None else [linesearch]))


def lbfgs(
    learning_rate: ScalarOrSchedule | None = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: GradientTransformation | None = _FROM_ONE,
) -> Stage:
    """Limited-memory BFGS, for smooth functions without noise: see `scale_by_lbfgs`.

    Args:
        learning_rate: Scales the direction before the search. By default it is 1.
        memory_size: How many steps to remember. Each takes 8 bytes a parameter.
        scale_init_precond: Whether to build on the identity scaled to the latest curvature, with a first
            direction no longer than 1.
        linesearch: The stage that chooses the step's length, or `None` to step by `learning_rate` alone.
    """
    return _descend(scale_by_lbfgs(memory_size, scale_init_precond), learning_rate, linesearch)


def bfgs(
    learning_rate: ScalarOrSchedule | None = None,
    scale_init_precond: bool = True,
    linesearch: GradientTransformation | None = _FROM_ONE,
) -> Stage:
    """Dense BFGS, for up to a few thousand variables: see `scale_by_bfgs`.

    Args:
        learning_rate: Scales the direction before the search. By default it is 1.
        scale_init_precond: Whether to scale the first matrix to the first curvature seen.
        linesearch: The stage that chooses the step's length, or `None` to step by `learning_rate` alone.
    """
    return _descend(scale_by_bfgs(scale_init_precond), learning_rate, linesearch)


def conjugate_gradient(
    learning_rate: ScalarOrSchedule | None = None,
    variant: str = "polak_ribiere",
    linesearch: GradientTransformation | None = _NEAR_EXACT,
) -> Stage:
    """Nonlinear conjugate gradients, with a fifth of L-BFGS's memory: see `scale_by_conjugate_gradient`.

    Args:
        learning_rate: Scales the direction before the search. By default it is 1.
        variant: The formula for β: "polak_ribiere", "fletcher_reeves", "hestenes_stiefel" or "dai_yuan".
        linesearch: The stage that chooses the step's length, or `None` to step by `learning_rate` alone.
    """
    return _descend(scale_by_conjugate_gradient(variant), learning_rate, linesearch)


def barzilai_borwein(
    initial_step: ScalarOrSchedule = 1e-3, max_step: ScalarOrSchedule = 1e10, variant: str = "long"
) -> Stage:
    """Gradient descent whose rate follows the curvature, without values: see `scale_by_barzilai_borwein`.

    Args:
        initial_step: The rate of the first step.
        max_step: The largest rate.
        variant: "long" or "short", for the larger or the smaller of the two estimates.
    """
    return chain(scale_by_barzilai_borwein(initial_step, max_step, variant), negate())

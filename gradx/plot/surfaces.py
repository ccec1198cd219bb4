"""Standard functions of two variables, each with a start and a window that show its difficulty."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from gradx.core.types import Array


@dataclasses.dataclass(frozen=True)
class Surface:
    """A function of a point (x, y). The plots take their default start and window from it.

    Attributes:
        formula: The value, from x and y.
        start: Where optimizers begin.
        xlim: The range of x to draw.
        ylim: The range of y to draw.
        minima: The global minima, which the plots mark with stars.
    """

    formula: Callable[[Array, Array], Array]
    start: tuple[float, float]
    xlim: tuple[float, float]
    ylim: tuple[float, float]
    minima: tuple[tuple[float, float], ...] = ()

    def __call__(self, point: Any) -> Array:
        return self.formula(*jnp.asarray(point))


ravine = Surface(lambda x, y: (x**2 + 25 * y**2) / 2, (2.0, 1.0), (-0.8, 2.4), (-1.2, 1.2), ((0, 0),))
"""A bowl that curves 25 times as much across as along."""

rosenbrock = Surface(
    lambda x, y: (1 - x) ** 2 + 100 * (y - x**2) ** 2, (-1.2, 1.0), (-2, 2), (-1, 3), ((1, 1),)
)
"""A narrow valley that bends."""

beale = Surface(
    lambda x, y: (1.5 - x + x * y) ** 2 + (2.25 - x + x * y**2) ** 2 + (2.625 - x + x * y**3) ** 2,
    (1.0, 1.5),
    (-1, 4.2),
    (-1.6, 2),
    ((3, 0.5),),
)
"""Steep walls around a long, flat floor."""

saddle = Surface(
    lambda x, y: x**2 - y**2 + y**4 / 2, (-1.5, 1e-4), (-1.8, 1.2), (-1.6, 1.6), ((0, -1), (0, 1))
)
"""A pass at the origin between two hollows. The start is almost on the ridge that leads to it."""

several_minima = Surface(
    lambda x, y: (x**2 + y**2) / 8 - (jnp.cos(3 * x) + jnp.cos(3 * y)) / 4,
    (-4.8, 2.7),
    (-5.4, 3),
    (-3, 3.4),
    ((0, 0),),
)
"""A bowl with ripples, each of which holds a local minimum."""

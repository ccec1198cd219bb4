"""One step of momentum beside one of Nesterov's method, as sums of arrows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradx.conventions import textbook
from gradx.core.extras import require
from gradx.core.ranges import check_size
from gradx.core.types import Params
from gradx.plot import style
from gradx.plot.stochastic import Stochastic
from gradx.plot.terrain import Terrain, rows
from gradx.plot.tracks import start_of, trajectories
from gradx.plot.views import Map
from gradx.plot.window import around

_SEARCHED = 40
_GRADIENT, _STEP, _VELOCITY = (style.pen(index)["color"] for index in (0, 1, 3))


def momentum_step(
    fn: Callable[[Params], Any],
    learning_rate: float,
    x0: Params | None = None,
    step: int | None = None,
    *,
    momentum: float = 0.9,
    axes: Any = None,
) -> Any:
    """Draw the vectors of one step of momentum, beside those of Nesterov's look-ahead, and return both axes.

    `textbook.momentum` runs from `x0` up to `step`. Both panels take that step from the same point θ with the same
    velocity v, so they differ only in where the gradient is taken: at θ, or at θ − γ v. The arrows are to scale.

    Args:
        fn: A function of two variables, as for `paths`.
        learning_rate: The step size t, as a number.
        x0: The start. A standard surface has its own.
        step: Which step to draw, from 2, since the first has no velocity. By default, the one among the first 40
            whose arrows stand furthest apart.
        momentum: The share γ of the velocity that survives a step, as a number.
        axes: Two axes to draw on. By default, those of a new figure.
    """
    if callable(learning_rate) or callable(momentum):
        raise TypeError("plot.momentum_step takes numbers for learning_rate and momentum, and not schedules.")
    if isinstance(fn, Stochastic):
        raise TypeError(
            "plot.momentum_step draws exact gradients. Pass the function without noise or minibatches."
        )
    if step is not None:
        check_size(step, "plot.momentum_step: step", least=2)
    if axes is not None and np.shape(axes) != (2,):
        raise ValueError("plot.momentum_step needs two axes, such as those of plt.subplots(1, 2).")
    terrain = Terrain(fn, start_of(fn, x0))
    if terrain.size != 2:
        raise ValueError("plot.momentum_step needs two real variables, but x0 has 1.")
    (track,) = trajectories(
        fn, textbook.momentum(learning_rate, momentum), x0, (step or _SEARCHED) - 1
    ).values()
    path = rows(track.points)
    if len(path) < (step or 2):
        raise ValueError(f"Momentum diverges at step {len(path)}. Lower the learning_rate.")
    # Row i is of step i + 2. The last move was −v.
    here, coast = path[1:], float(momentum) * np.diff(path, axis=0)
    pulls = -float(learning_rate) * terrain.gradients(np.stack([here, here + coast]))
    row = _clearest(coast, pulls, track.values[1:] <= track.values[0]) if step is None else step - 2
    here, coast, pulls = here[row], coast[row], pulls[:, row]
    if not np.isfinite(pulls).all():
        raise ValueError(
            f"A gradient of step {row + 2} is not finite. Choose another step, or a lower learning_rate."
        )

    if not (coast.any() or pulls.any()):
        raise ValueError(f"Nothing moves at step {row + 2}. Choose an earlier step, or an x0 on a slope.")

    if axes is None:
        axes = require("matplotlib.pyplot", "plot").subplots(1, 2, figsize=(10, 6), layout="constrained")[1]
    box = around(here + np.array([[0, 0], coast, pulls[0], *(coast + pulls)]))
    reach = 0.85 * np.ptp(box, axis=1).max()
    box = box.mean(axis=1, keepdims=True) + np.array([-reach, reach])
    for ax, pull, nesterov in zip(axes, pulls, (False, True), strict=True):
        Map(ax, terrain, box, colorbar=False)
        ax.plot(*path[: row + 2].T, ".-", color="0.45", lw=1.2, ms=8)
        ax.set_aspect("equal")  # Or a gradient would not cross the contours at a right angle.
        ax.locator_params(nbins=5)
        ax.set_title(f"{'Nesterov' if nesterov else 'momentum'}, step {row + 2}", fontsize="x-large")
        _diagram(ax, here, coast, pull, nesterov)
    return axes


def _clearest(coast: np.ndarray, pulls: np.ndarray, lower: np.ndarray) -> int:
    """The row whose thinner triangle of arrows is the most open. Late steps, which may be rounding, count less."""
    sides = np.linalg.norm(np.broadcast_arrays(coast, pulls, coast + pulls), axis=-1).max(axis=(0, 1))
    with np.errstate(all="ignore"):
        areas = np.abs(coast[:, 0] * pulls[..., 1] - coast[:, 1] * pulls[..., 0]).min(axis=0)
        return int(np.nan_to_num(lower * areas / sides**1.7, posinf=0).argmax())


def _diagram(ax: Any, here: np.ndarray, coast: np.ndarray, pull: np.ndarray, nesterov: bool) -> None:
    ahead, end = here + coast, here + coast + pull
    source = ahead if nesterov else here
    arrows = {
        "velocity, −γ v": (here, ahead, _VELOCITY),
        f"gradient, −t ∇f({'θ − γ v' if nesterov else 'θ'})": (source, source + pull, _GRADIENT),
        "the step, their sum": (here, end, _STEP),
    }
    for name, (tail, tip, colour) in arrows.items():
        look = {
            "arrowstyle": "-|>",
            "color": colour,
            "lw": 3,
            "mutation_scale": 22,
            "shrinkA": 0,
            "shrinkB": 0,
        }
        ax.annotate("", tip, tail, arrowprops=look, zorder=4, label=name)
    if not nesterov:
        ax.plot(*np.transpose([ahead, end]), "--", color=_GRADIENT, lw=1.3)
        ax.plot(*np.transpose([here + pull, end]), "--", color=_VELOCITY, lw=1.3)
    ax.plot(*here, "o", color=_STEP, mec="white", ms=10, zorder=5)
    ax.plot(*source, "o", mfc="none", mec=_GRADIENT, mew=2, ms=17, zorder=5)
    corners = np.array([here, end, ahead, source + pull])
    for name, point in {"θ": here, "new θ": end, **({"look-ahead": ahead} if nesterov else {})}.items():
        way = _unit(
            _unit(point - corners[: 3 if nesterov else 4]).sum(axis=0)
        )  # Away from the other corners.
        side = "center" if abs(way[0]) < 0.4 else "left" if way[0] > 0 else "right"
        look = {"ha": side, "va": "center", "fontsize": "large", "path_effects": style.halo(3)}
        ax.annotate(name, point, (15, 21) * way, textcoords="offset points", zorder=6, **look).set_in_layout(
            False
        )
    style.legend(
        ax, [(name, {"color": colour, "lw": 3}) for name, (_, _, colour) in arrows.items()], grow=False
    )


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-300)

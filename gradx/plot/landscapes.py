"""Optimizers moving over a function of one or two variables: on a curve or a map, in relief, or as a film."""

import math
import os
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from gradx.core.extras import require
from gradx.core.ranges import check_choice, check_size
from gradx.core.types import Params
from gradx.plot import style, window
from gradx.plot.terrain import Terrain, route_of
from gradx.plot.tracks import start_of, trajectories
from gradx.plot.trails import Trail, lay
from gradx.plot.views import Relief, flat_view
from gradx.plot.window import Limits


def _draw(
    fn: Any,
    optimizers: Any,
    x0: Params | None,
    steps: int,
    xlim: Limits,
    ylim: Limits,
    ax: Any,
    *,
    relief: bool,
    colorbar: bool = False,
) -> tuple[Any, list[Trail]]:
    if ax is not None and relief != (ax.name == "3d"):
        raise TypeError(
            'A picture in relief needs axes made with projection="3d".'
            if relief
            else "plot.paths needs flat axes. Use plot.surface for three dimensions."
        )
    tracks = trajectories(fn, optimizers, x0, steps)
    starts = [jax.tree.map(lambda x: x[0], track.points) for track in tracks.values()]
    terrain = Terrain(fn, starts[0] if starts else start_of(fn, x0))
    if relief and terrain.size != 2:
        raise ValueError("A picture in relief needs two real variables, but x0 has 1. Draw it flat.")
    named = {name: route_of(track) for name, track in tracks.items()}
    routes = list(named.values())
    box = window.choose(terrain, routes, xlim, ylim)
    if not relief:
        view = flat_view(style.slide(ax), terrain, box, routes, ylim, colorbar)
    else:
        view = Relief(style.slide(ax, projection="3d"), terrain, box, routes, aim=ax is None)
    return view.ax, lay(view, named, grow=ax is None)


def paths(
    fn: Callable[[Params], Any],
    optimizers: Any,
    x0: Params | None = None,
    steps: int = 100,
    *,
    xlim: Limits = None,
    ylim: Limits = None,
    ax: Any = None,
    colorbar: bool = True,
) -> Any:
    """Draw each optimizer's path, over a contour map or as a ball on a curve, and return the axes.

    A path ends in a ball, or in a cross if the run diverged, or in an arrow where it left the window.

    Args:
        fn: A function of one or two variables, in any pytree, or one of `surfaces`.
        optimizers: One, a list, or a dict by label. A `Trajectory`, or a `Solution` that kept its path, may
            stand in for one.
        x0: The start. A standard surface has its own.
        steps: How many steps each optimizer takes.
        xlim: The range of the first variable, which in a dict is the first by the alphabet. By default it is the
            surface's own, or fits the paths.
        ylim: The range of the second, or with one variable, of the value.
        ax: The axes to draw on. By default, those of a new figure.
        colorbar: Whether a map has a scale of its colours beside it.
    """
    return _draw(fn, optimizers, x0, steps, xlim, ylim, ax, relief=False, colorbar=colorbar)[0]


def surface(
    fn: Callable[[Params], Any],
    optimizers: Any,
    x0: Params | None = None,
    steps: int = 100,
    *,
    xlim: Limits = None,
    ylim: Limits = None,
    ax: Any = None,
) -> Any:
    """Draw the paths over the function in three dimensions, and return the axes.

    Paths are drawn in front of the surface, even where they pass behind it. If the walls dwarf the floor, heights
    are on a logarithmic scale, and the axis says so.

    Args:
        fn: A function of two variables, as for `paths`.
        optimizers: One, a list, or a dict by label. A `Trajectory`, or a `Solution` that kept its path, may
            stand in for one.
        x0: The start. A standard surface has its own.
        steps: How many steps each optimizer takes.
        xlim: The range of the first variable, as for `paths`.
        ylim: The range of the second.
        ax: Three-dimensional axes to draw on, whose point of view is kept. By default, those of a new figure.
    """
    return _draw(fn, optimizers, x0, steps, xlim, ylim, ax, relief=True)[0]


def race(
    fn: Callable[[Params], Any],
    optimizers: Any,
    x0: Params | None = None,
    steps: int = 200,
    *,
    xlim: Limits = None,
    ylim: Limits = None,
    ax: Any = None,
    colorbar: bool = True,
    projection: Literal["3d"] | None = None,
    frames: int = 80,
    even_time: bool = False,
    save: str | os.PathLike[str] | None = None,
) -> Any:
    """Animate the picture of `paths` or `surface`, and return a matplotlib `FuncAnimation`.

    It plays in a notebook as the value of a cell. It ends early if every run has left the window for good.

    Args:
        fn: A function of one or two variables, as for `paths`.
        optimizers: One, a list, or a dict by label. A `Trajectory`, or a `Solution` that kept its path, may
            stand in for one.
        x0: The start. A standard surface has its own.
        steps: How many steps each optimizer takes.
        xlim: The range of the first variable, as for `paths`.
        ylim: The range of the second, or with one variable, of the value.
        ax: The axes to draw on, flat or three-dimensional. By default, those of a new figure.
        colorbar: Whether a map has a scale of its colours beside it.
        projection: "3d" for a race over the surface in three dimensions.
        frames: The most pictures to take. They are closer together at the start, where most happens.
        even_time: Whether to take them at equal intervals instead, so that speeds on the screen are true.
        save: A file to write, such as "race.gif". A GIF needs no other program, and a video needs ffmpeg.
    """
    check_size(frames, "plot.race: frames", least=2)
    check_choice(projection, (None, "3d"), "plot.race: projection")
    require("matplotlib", "plot")
    from gradx.plot.film import Film

    relief = "3d" in (projection, getattr(ax, "name", None))
    ax, trails = _draw(fn, optimizers, x0, steps, xlim, ylim, ax, relief=relief, colorbar=colorbar)
    counter = ax.set_title("step", loc="left")

    def show(step: int) -> list[Any]:
        for trail in trails:
            trail.show(step)
        counter.set_text(f"step {step}")
        return [counter, *(line for line in ax.lines if line.get_zorder() >= style.ABOVE_GROUND)]

    last = max((trail.last_step for trail in trails), default=0)
    film = Film(ax.figure.figure, show, _frame_steps(last, frames, even_time))
    if save is not None:
        film.save(save)
    return film


def _frame_steps(last: int, frames: int, even_time: bool) -> list[int]:
    """The step that each frame shows, from 0 to `last`."""
    if even_time:
        stride = max(1, math.ceil(last / (frames - 1)))
        return [*range(0, last, stride), last]
    count = min(frames, last + 1)
    skipped = np.round(np.linspace(0, 1, count) ** 2 * (last + 1 - count)).astype(int)
    return (np.arange(count) + skipped).tolist()

"""Optimizers moving over a function of two variables: on a map, in relief, or as a film."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from gradx.core.extras import require
from gradx.core.ranges import check_size
from gradx.core.types import Params
from gradx.drivers.canvas import axes, literal
from gradx.drivers.objective import real_scalar
from gradx.plot.tracks import start_of, trajectories

Limits: TypeAlias = tuple[float, float] | None


class _Scene(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    heights: np.ndarray
    routes: dict[str, np.ndarray]  # Rows of x, y and the value.
    minima: np.ndarray
    labels: dict[str, str]


def _window(coordinates: list[np.ndarray]) -> tuple[float, float]:
    low, high = np.concatenate(coordinates).min(), np.concatenate(coordinates).max()
    margin = 0.25 * (high - low) or 0.5 * abs(high) or 1
    return low - margin, high + margin


def _labels(start: Params) -> dict[str, str]:
    """Each axis is named after its variable. The entries of a bare vector have only numbers."""
    names = []
    for path, leaf in jax.tree.leaves_with_path(start):
        named = any(not isinstance(key, jax.tree_util.SequenceKey) for key in path)
        name = literal(jax.tree_util.keystr(path, simple=True, separator="."))
        for index in range(np.size(leaf)):
            names.append((f"{name}[{index}]" if np.size(leaf) > 1 else name) if named else None)
    return {"xlabel": names[0] or "θ₁", "ylabel": names[1] or "θ₂"}


def _scene(fn: Any, optimizers: Any, x0: Params | None, steps: int, xlim: Limits, ylim: Limits) -> _Scene:
    tracks = trajectories(fn, optimizers, x0, steps)
    starts = [jax.tree.map(lambda x: x[0], track.points) for track in tracks.values()]
    start, unravel = ravel_pytree(tree := starts[0] if starts else start_of(fn, x0))
    if start.size != 2 or np.iscomplexobj(start):
        raise ValueError(f"A map needs two real variables, but x0 has {start.size}. Use plot.convergence.")
    routes = {
        literal(name): np.column_stack([x.reshape(len(x), -1) for x in jax.tree.leaves(track)]).astype(float)
        for name, track in tracks.items()
    }
    # A run that flies off must not set the window, so only points no higher than its start count.
    framed = [np.asarray(start)[None], *(route[route[:, 2] <= route[0, 2]] for route in routes.values())]
    sides = []
    for axis, (name, given) in enumerate({"xlim": xlim, "ylim": ylim}.items()):
        own = getattr(fn, name, None)
        own = own if own is not None and own[0] <= start[axis] <= own[1] else None
        limits = given if given is not None else own or _window([points[:, axis] for points in framed])
        sides.append(np.linspace(limits[0], limits[1], 160))
    x, y = np.meshgrid(*sides)
    grid = np.stack([x, y], -1).astype(start.dtype)
    row = jax.vmap(lambda point: real_scalar("The function to plot", fn(unravel(point))))
    heights = np.ma.masked_invalid(np.asarray(jax.lax.map(row, grid), float))
    if not heights.count():
        raise ValueError("The function is not finite anywhere in the window. Pass other xlim and ylim.")
    return _Scene(x, y, heights, routes, np.reshape(getattr(fn, "minima", ()), (-1, 2)), _labels(tree))


def _draw_map(ax: Any, scene: _Scene) -> None:
    # Levels that enclose set shares of the area show a valley's floor as well as its walls.
    levels = np.unique(np.quantile(np.ma.compressed(scene.heights), np.linspace(0, 1, 17) ** 2))
    if len(levels) > 1:
        shades = np.linspace(0.76, 1, len(levels) - 1)
        ax.contourf(*scene[:3], levels, colors=[f"{shade:.3f}" for shade in shades])
        ax.contour(*scene[:3], levels, colors="0.62", linewidths=0.4, linestyles="solid")
    ax.plot(*scene.minima.T, "*", color="black", ms=11, zorder=2.5)
    ax.set(xlim=scene.x[0, [0, -1]], ylim=scene.y[[0, -1], 0], **scene.labels)


def _legend(ax: Any, scene: _Scene) -> None:
    if scene.routes:
        ax.legend(fontsize="small", loc="best")


def paths(
    fn: Callable[[Params], Any],
    optimizers: Any,
    x0: Params | None = None,
    steps: int = 100,
    *,
    xlim: Limits = None,
    ylim: Limits = None,
    ax: Any = None,
) -> Any:
    """Draw each optimizer's path over a contour map, and return the axes.

    Args:
        fn: A function of two variables, in any pytree, or one of `surfaces`.
        optimizers: One, a list, or a dict by label. A `Solution` that kept its path may stand in for one.
        x0: The start. A standard surface has its own.
        steps: How many steps each optimizer takes.
        xlim: The range of the first variable, which in a dict is the first by the alphabet. By default it is the
            surface's own, or fits the paths.
        ylim: The range of the second.
        ax: The axes to draw on. By default, those of a new figure.
    """
    scene, ax = _scene(fn, optimizers, x0, steps, xlim, ylim), axes(ax)
    _draw_map(ax, scene)
    for name, route in scene.routes.items():
        (line,) = ax.plot(*route.T[:2], ".-", lw=1.2, ms=3, label=name)
        ax.plot(*route[-1, :2], "o", color=line.get_color(), mec="white", ms=7, zorder=3)
    _legend(ax, scene)
    return ax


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

    Args:
        fn: A function of two variables, as for `paths`.
        optimizers: One, a list, or a dict by label. A `Trajectory`, or a `Solution` that kept its path, may
            stand in for one.
        x0: The start. A standard surface has its own.
        steps: How many steps each optimizer takes.
        xlim: The range of the first variable, as for `paths`.
        ylim: The range of the second.
        ax: Three-dimensional axes to draw on. By default, those of a new figure.
    """
    if ax is not None and ax.name != "3d":
        raise TypeError('plot.surface needs axes made with projection="3d".')
    scene, ax = _scene(fn, optimizers, x0, steps, xlim, ylim), axes(ax, projection="3d")
    ax.computed_zorder = False  # Or the surface would hide the paths that lie on it.
    ax.plot_surface(*scene[:3], cmap="Greys_r", alpha=0.55, lw=0.2, edgecolor="0.5", rcount=32, ccount=32)
    for name, route in scene.routes.items():
        inside = (route[:, :2] >= [scene.x.min(), scene.y.min()]) & (
            route[:, :2] <= [scene.x.max(), scene.y.max()]
        )
        shown = np.where(inside.all(axis=1, keepdims=True), route, np.nan)
        ax.plot(*shown.T, "-o", lw=1.8, markevery=[-1], mec="white", label=name, zorder=3)
    ax.set(**scene.labels, zlabel="f")
    _legend(ax, scene)
    return ax


def race(
    fn: Callable[[Params], Any],
    optimizers: Any,
    x0: Params | None = None,
    steps: int = 200,
    *,
    xlim: Limits = None,
    ylim: Limits = None,
    ax: Any = None,
    frames: int = 80,
    save: str | os.PathLike[str] | None = None,
) -> Any:
    """Animate the optimizers side by side on a contour map, and return matplotlib's `FuncAnimation`.

    Args:
        fn: A function of two variables, as for `paths`.
        optimizers: One, a list, or a dict by label. A `Trajectory`, or a `Solution` that kept its path, may
            stand in for one.
        x0: The start. A standard surface has its own.
        steps: How many steps each optimizer takes.
        xlim: The range of the first variable, as for `paths`.
        ylim: The range of the second.
        ax: The axes to draw on. By default, those of a new figure.
        frames: The most pictures to take. They are closer together at the start, where most happens.
        save: A file to write, such as "race.gif".
    """
    check_size(frames, "plot.race: frames", least=2)
    scene, ax = _scene(fn, optimizers, x0, steps, xlim, ylim), axes(ax)
    _draw_map(ax, scene)
    lines = [
        ax.plot([], [], "-o", lw=1.5, markevery=[-1], mec="white", ms=8, label=n)[0] for n in scene.routes
    ]
    if lines:
        ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)

    def show(step: int) -> list[Any]:
        for line, route in zip(lines, scene.routes.values(), strict=True):
            line.set_data(*route[: step + 1, :2].T)
        ax.set_title(f"step {step}", loc="left")
        return lines

    last = max(map(len, scene.routes.values()), default=1) - 1
    count = min(frames, last + 1)
    moments = np.arange(count) + np.round(np.linspace(0, 1, count) ** 2 * (last + 1 - count)).astype(int)
    # Lay the figure out once. Doing so for each frame is slow, and makes the picture shake.
    show(last)
    ax.figure.draw_without_rendering()
    ax.figure.set_layout_engine("none")
    animation = require("matplotlib.animation", "plot").FuncAnimation(
        ax.figure, show, moments.tolist(), interval=80
    )
    if save is not None:
        animation.save(save, writer="pillow" if os.fspath(save).lower().endswith(".gif") else None)
    return animation

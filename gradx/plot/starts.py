"""One optimizer from many starts, coloured by where each run ends."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradx.core.ranges import check_size
from gradx.core.types import Params
from gradx.plot import style, window
from gradx.plot.terrain import Route, Terrain, lattice, route_of
from gradx.plot.tracks import from_each, start_of
from gradx.plot.trails import Trail
from gradx.plot.views import flat_view
from gradx.plot.window import Limits

_NEAR = 0.03  # As a share of the window.


def basins(
    fn: Callable[[Params], Any],
    optimizer: Any,
    starts: Any = 6,
    steps: int = 300,
    *,
    xlim: Limits = None,
    ylim: Limits = None,
    ax: Any = None,
    colorbar: bool = True,
) -> Any:
    """Run one optimizer from several starts, colour the paths by where they end, and return the axes.

    Runs share a colour if they come to rest within 3% of the window of each other, with no rise between them. The
    legend lists those places, lowest first, and counts the runs that diverged or are still moving.

    Args:
        fn: A function of one or two variables, as for `paths`.
        optimizer: The optimizer to run from every start.
        starts: A list of starts, or how many to space along each side of the window. Those are vectors of two, or
            single numbers if there is no `ylim`, and any at which the function is not finite are left out.
        steps: How many steps each run takes.
        xlim: The range of the first variable, as for `paths`.
        ylim: The range of the second, or with one variable, of the value.
        ax: The axes to draw on. By default, those of a new figure.
        colorbar: Whether a map has a scale of its colours beside it.
    """
    check_size(steps, "plot.basins: steps")
    if isinstance(optimizer, dict | list):
        raise TypeError("plot.basins takes one optimizer. Call it for each, with an ax of its own.")
    starts = _spaced(fn, starts, xlim, ylim) if isinstance(starts, numbers.Number) else _listed(fn, starts)
    terrain = Terrain(fn, starts[0])
    routes = [route_of(track) for track in from_each(fn, optimizer, starts, steps)]
    box = window.choose(terrain, routes, xlim, ylim)
    view = flat_view(style.slide(ax), terrain, box, routes, ylim, colorbar)
    entries = []
    for name, pen, members in _groups(terrain, routes, np.ptp(box, axis=1)):
        label = f"{name}: {len(members)} start{'s' * (len(members) > 1)}"
        for route in members:
            Trail(view, route, pen, label=label if route is members[0] else "", thin=True)
        origins = np.array([view.place(route)[0] for route in members])
        view.ax.plot(*origins.T, "s", color=pen["color"], mec="white", mew=0.8, ms=7, zorder=4)
        entries.append((label, {**pen, "marker": "s", "mec": "white", "ms": 9}))
    style.legend(view.ax, entries, grow=ax is None)
    return view.ax


def _listed(fn: Any, starts: Any) -> list[Params]:
    listed = [] if isinstance(starts, dict) else [start_of(fn, start) for start in starts]
    if len({str(jax.tree.map(np.shape, start)) for start in listed}) != 1:
        raise ValueError("plot.basins: starts must be a count, or a list of starts that all have one shape.")
    return listed


def _spaced(fn: Any, count: Any, xlim: Limits, ylim: Limits) -> list[Params]:
    check_size(count, "plot.basins: starts")
    xlim, ylim = (
        window.checked(side, name) or getattr(fn, name, None)
        for name, side in [("xlim", xlim), ("ylim", ylim)]
    )
    if xlim is None:
        raise TypeError(
            "plot.basins needs a list of starts, or a window to fill: xlim, and ylim for two variables."
        )
    sides = [np.linspace(side[0], side[1], 2 * count + 1)[1::2] for side in (xlim, ylim) if side is not None]
    points = lattice(sides).reshape(-1, len(sides))
    starts = points if len(sides) == 2 else points[:, 0]
    finite = np.isfinite(Terrain(fn, starts[0]).values(points))
    if not finite.any():
        raise ValueError("The function is not finite at any start in the window. Pass other xlim and ylim.")
    return list(starts[finite])


def _groups(terrain: Terrain, routes: list[Route], widths: np.ndarray) -> list[tuple[str, dict, list[Route]]]:
    """The name, the pen and the routes of each outcome."""
    places: list[list[Route]] = []
    moving, diverged = [], []
    for route in sorted(routes, key=lambda route: route.values[-1]):
        if route.diverged:
            diverged.append(route)
        elif not _at_rest(route, widths):
            moving.append(route)
        elif home := next((place for place in places if _together(terrain, place[0], route, widths)), None):
            home.append(route)
        else:
            places.append([route])
    scale = np.ptp([route.values[[0, -1]] for place in places for route in place] or np.zeros(1)) / 10
    # Rounding must not order places that are equally low, or two pictures would colour them differently.
    places.sort(key=lambda place: _outcome(place[0], widths, scale))
    # Colours that repeated would say that two places are one.
    listed, others = places[: style.PALETTE_SIZE], places[style.PALETTE_SIZE :]
    groups = [(_name(place[0], widths, scale), style.pen(index), place) for index, place in enumerate(listed)]
    higher = [route for place in others for route in place]
    groups += [
        (f"{len(others)} higher place{'s' * (len(others) > 1)}", {"color": "0.5", "ls": "-"}, higher),
        ("still moving", {"color": "0.38", "ls": "--"}, moving),
        ("diverged", {"color": "black", "ls": ":"}, diverged),
    ]
    return [group for group in groups if group[2]]


def _at_rest(route: Route, widths: np.ndarray) -> bool:
    """Whether the run has arrived. It may jitter there, as RMSProp does, but not crawl on."""
    points, span = route.points / widths, max(2, len(route.points) // 20)
    late = points[-2 * span - 1 :]
    spread = np.ptp(late, axis=0).max()
    if spread > _NEAR or spread <= 1e-3 * np.ptp(points, axis=0).max():
        return bool(spread <= _NEAR)
    moves = np.diff(late, axis=0)
    crawling = np.abs(moves.sum(axis=0)) > 0.5 * np.abs(moves).sum(axis=0)
    # If each span's move is the same share of the one before, then after² / (before − after) is still to go.
    before, after = np.abs(moves[:-span].sum(axis=0)), np.abs(moves[-span:].sum(axis=0))
    arriving = (after**2 <= _NEAR / 3 * (before - after)) | (after <= 1e-3 * spread)
    return bool((arriving | ~crawling).all())


def _together(terrain: Terrain, lower: Route, higher: Route, widths: np.ndarray) -> bool:
    ends = lower.points[-1], higher.points[-1]
    distance = (np.abs(ends[0] - ends[1]) / widths).max()
    if not 1e-4 < distance <= _NEAR:
        return bool(distance <= _NEAR)
    between = terrain.values(np.linspace(*ends, 9))
    return bool(between.max() <= between[[0, -1]].max() + 1e-5 * np.abs(between).max())


def _outcome(route: Route, widths: np.ndarray, scale: float) -> list[float]:
    """The last value and then its coordinates, each to three digits of its range."""
    ends, ranges = [route.values[-1], *route.points[-1]], [scale, *widths / 2]
    return [
        round(end, 2 - int(np.floor(np.log10(extent or abs(end) or 1))))
        for end, extent in zip(ends, ranges, strict=True)
    ]


def _name(route: Route, widths: np.ndarray, scale: float) -> str:
    value, *place = map(style.number, _outcome(route, widths, scale))
    return f"f({', '.join(place)}) = {value}"

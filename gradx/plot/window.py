"""Choosing the part of a function to show. A box has a row (low, high) for each coordinate."""

from typing import Any, TypeAlias

import numpy as np

from gradx.plot.terrain import Route, Terrain, lattice

Limits: TypeAlias = tuple[float, float] | None


def inside(points: np.ndarray, box: np.ndarray) -> np.ndarray:
    return ((box.min(axis=1) <= points) & (points <= box.max(axis=1))).all(axis=-1)


def around(points: np.ndarray, margin: float = 0) -> np.ndarray:
    """The box that holds `points`, with a `margin` on each side as a share of its width."""
    spare = margin * np.ptp(points, axis=0)
    return np.column_stack([points.min(axis=0) - spare, points.max(axis=0) + spare])


def checked(limits: Any, name: str) -> Limits:
    if limits is None:
        return None
    if np.shape(limits) != (2,) or not np.isfinite(limits).all() or limits[0] == limits[1]:
        raise ValueError(f"{name} must be two different finite numbers, but is {limits!r}.")
    return float(limits[0]), float(limits[1])


def choose(terrain: Terrain, routes: list[Route], xlim: Limits, ylim: Limits) -> np.ndarray:
    """Each side is as given, or else the surface's own if that holds the starts, or else fitted to the routes."""
    starts = np.array([route.points[0] for route in routes] or [terrain.start])
    sides = []
    for name, given, places in zip(("xlim", "ylim"), (xlim, ylim), starts.T, strict=False):
        own = getattr(terrain.fn, name, None)
        fits = own is not None and own[0] <= places.min() and places.max() <= own[1]
        sides.append(checked(given, name) or (own if fits else None))
    if any(side is None for side in sides):
        with np.errstate(all="ignore"):  # The function is probed far away, where it may overflow.
            fitted = _fitted(terrain, routes, starts)
        sides = [fit if side is None else side for side, fit in zip(sides, fitted, strict=True)]
    return np.array(sides, float)


def _fitted(terrain: Terrain, routes: list[Route], starts: np.ndarray) -> np.ndarray:
    """A run that flies off, upward or downward, must not set the window."""
    moving = [route for route in routes if len(route.values) > 1]
    falling = [_falls_for_ever(terrain, route) for route in moving]
    bounded = [route for route, falls in zip(moving, falling, strict=True) if not falls]
    core = [starts, *(route.points[route.values <= route.values[0]] for route in bounded)]
    core += [_before_the_fall(terrain, route) for route, falls in zip(moving, falling, strict=True) if falls]
    if moving and all(route.values[-1] > route.values[0] for route in moving):
        core.append(_missed_valley(terrain, moving))
    near = around(np.concatenate(core), 0.5)
    overshoots = [route.points[inside(route.points, near)] for route in bounded]
    box = around(np.concatenate(core + overshoots), 0.25)
    centre, reach = box.mean(axis=1), np.ptp(box, axis=1) / 2
    if reach.max() <= 1e-5 * np.abs(centre).max():
        reach = np.where(centre != 0, np.abs(centre) / 2, 1)
    reach = _widened(terrain, centre, reach)
    return np.column_stack([centre - reach, centre + reach])


def _falls_for_ever(terrain: Terrain, route: Route) -> bool:
    """Whether the function goes on down, far beyond the end of the run."""
    start, end = route.points[0], route.points[max(np.flatnonzero(np.abs(route.values) < 1e15), default=1)]
    ahead = terrain.values(start + (end - start) * 4.0 ** np.arange(9)[:, None])
    return bool(((np.diff(ahead) < 0) | np.isneginf(ahead[1:])).all())


def _before_the_fall(terrain: Terrain, route: Route) -> np.ndarray:
    """Points that frame the saddle or summit which the run leaves, or without one, the run until it bolts."""
    start, strides = route.points[0], np.abs(np.diff(route.points, axis=0)).max(axis=1)
    slopes = np.where(strides > 0, np.abs(np.diff(route.values)) / strides, np.inf)
    flattest = route.points[slopes.argmin()]
    top = _stationary_point(
        terrain, flattest, 0.02 * np.abs([flattest - start, start, route.points[1]]).max()
    )
    if top is not None and (distance := np.abs(top - start).max()) <= 10 * strides.sum():
        return top + max(0.8 * distance, 2 * strides[0]) * np.array([[-1], [1]])
    return route.points[: 1 + np.cumprod(strides <= 30 * strides[0]).sum()]


def _missed_valley(terrain: Terrain, routes: list[Route]) -> np.ndarray:
    """Points that frame the shortest first step, and the bottom that steps so large will never reach."""
    first = min((route.points[:2] for route in routes), key=lambda pair: np.ptp(pair, axis=0).max())
    bottom = _stationary_point(terrain, first[0], 0.02 * np.abs(first).max())
    if bottom is None or np.abs(bottom - first[0]).max() > 10 * np.ptp(first, axis=0).max():
        return first
    return np.vstack([first, bottom])


def _stationary_point(terrain: Terrain, point: np.ndarray, spacing: float) -> np.ndarray | None:
    """Newton's method, on differences of values, which need no further program."""
    stencil, middle = lattice([spacing * np.arange(-2, 3)] * terrain.size), (2,) * terrain.size

    def slopes(table: np.ndarray) -> np.ndarray:
        return np.stack([np.gradient(table, spacing, axis=axis) for axis in range(terrain.size)], axis=-1)

    for _ in range(30):
        gradients = slopes(terrain.values(point + stencil))
        hessian = slopes(gradients)[middle]
        if not 0 < abs(np.linalg.det(hessian)) < np.inf:
            return None
        move = np.linalg.solve(hessian, gradients[middle])
        point = point - move
        if np.abs(move).max() < spacing:
            return point
    return None


def _widened(terrain: Terrain, centre: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Runs that keep to a line give a sliver. It grows, up to a square, until the function varies across it too.

    The function decides, since two variables need not be in the same units.
    """
    if reach.min() == reach.max():
        return reach
    thin, wide = reach.argsort()
    trials = np.geomspace(max(reach[thin], 1e-6 * reach[wide]), reach[wide], 31)
    ways = np.concatenate([np.outer(trials, np.eye(2)[thin]), [reach[wide] * np.eye(2)[wide]]])
    heights = np.ma.masked_invalid(terrain.values(centre + ways[:, None] * np.linspace(-1, 1, 5)[:, None]))
    rises = heights.ptp(axis=1).filled(0)
    enough = trials[rises[:-1] >= 0.2 * rises[-1]]
    return np.where(np.arange(2) == thin, enough[0] if len(enough) and rises[-1] else trials[-1], reach)

"""Three ways to draw a function, for routes to be laid over: as a curve, as a map and in relief."""

from typing import Any

import numpy as np
from scipy import ndimage

from gradx.core.extras import require
from gradx.plot import style
from gradx.plot.terrain import Route, Terrain, lattice
from gradx.plot.window import Limits, around, checked, inside


class View:
    """A function drawn on `ax`. `box` bounds the coordinates that `place` gives."""

    box: np.ndarray
    ball = 14  # The size of the largest, in points.
    pieces = 1  # How many straight lines make up a step.

    def __init__(self, ax: Any, terrain: Terrain, window: np.ndarray, samples: int) -> None:
        self.ax, self.terrain = ax, terrain
        self.grid = lattice([np.linspace(low, high, samples) for low, high in window])
        self.heights = np.ma.masked_invalid(terrain.values(self.grid))
        if not self.heights.count():
            raise ValueError("The function is not finite anywhere in the window. Pass other xlim and ylim.")
        minima = np.reshape(getattr(terrain.fn, "minima", ()), (-1, terrain.size))
        minima = minima[inside(minima, window)]
        self.minima = Route(minima, terrain.values(minima) if len(minima) else np.zeros(0))

    def place(self, route: Route) -> np.ndarray:
        """The coordinates on the axes of each point."""
        return np.column_stack([route.points, route.values])

    def join(self, places: np.ndarray, rank: float) -> np.ndarray:
        """The line through `places`. Its `rank` among the lines runs from 0 to 1."""
        return places

    def on_page(self, places: np.ndarray) -> np.ndarray:
        return self.ax.transData.transform(places)

    def _frame(self, box: np.ndarray, names: list[str]) -> None:
        self.box = box
        for axis, side, name in zip("xyz", box, names, strict=False):
            self.ax.set(**{f"{axis}lim": side})
            getattr(self.ax, f"set_{axis}label")(name, fontsize="large")

    def _mark_minima(self) -> None:
        self.ax.plot(*self.place(self.minima).T, **style.STAR)

    def _visited(self, routes: list[Route]) -> np.ndarray:
        """The values of the routes' points in the window."""
        window = around(self.grid.reshape(-1, self.terrain.size))
        return np.concatenate([[], *(route.values[inside(route.points, window)] for route in routes)])


class Curve(View):
    """A function of one variable, as the ground on which a ball hops."""

    ball, pieces = 19, 12

    def __init__(
        self, ax: Any, terrain: Terrain, window: np.ndarray, routes: list[Route], ylim: Limits
    ) -> None:
        super().__init__(ax, terrain, window, 640)
        box = np.array([window[0], checked(ylim, "ylim") or self._range(self._visited(routes))])
        x, gaps = self.grid[:, 0], np.ma.getmaskarray(self.heights)
        ax.fill_between(x, box[1].min(), self.heights, color=style.GROUND, lw=0)
        ax.fill_between(x, *box[1], where=gaps, lw=0, **style.UNDEFINED)
        ax.plot(x, self.heights, color=style.shades(np.zeros(())), lw=2)
        self._frame(box, [*terrain.names(), "f"])
        self._mark_minima()

    def _range(self, visited: np.ndarray) -> tuple[float, float]:
        """Steep walls and poles are cut off, so that they do not flatten what the balls roll over."""
        usual = np.concatenate([np.quantile(self.heights.compressed(), [0.05, 0.7]), visited])
        spread = np.ptp(usual)
        low = min(usual.min(), max(self.heights.min(), usual.min() - spread))
        high = max(usual.max(), min(self.heights.max(), usual.max() + 0.4 * spread))
        spare = 0.1 * (high - low) or 0.1 * abs(high) or 1
        return low - spare, high + spare

    def join(self, places: np.ndarray, rank: float) -> np.ndarray:
        # All runs lie on the one curve, so each hops to a height of its own.
        share = np.arange(self.pieces)[:, None] / self.pieces
        moves, (width, height) = np.diff(places, axis=0)[:, None], np.ptp(self.box, axis=1)
        lift = (1.3 - 0.8 * rank) * height * np.minimum(np.abs(moves[..., :1]) / width, 0.25)
        arcs = places[:-1, None] + share * moves + share * (1 - share) * lift * [0, 1]
        return np.concatenate([arcs.reshape(-1, 2), places[-1:]])


class Map(View):
    """A function of two variables, by its contours."""

    def __init__(self, ax: Any, terrain: Terrain, window: np.ndarray, colorbar: bool) -> None:
        super().__init__(ax, terrain, window, 160)
        levels, sheet = _levels(self.heights), (self.grid[..., 0], self.grid[..., 1], self.heights)
        if np.ma.is_masked(self.heights):
            ax.fill_between(window[0], *window[1], lw=0, zorder=0, **style.UNDEFINED)
        bands = ax.contourf(*sheet, levels, colors=style.shades(np.linspace(0, 1, len(levels) - 1)))
        if len(levels) > 2:
            ax.contour(
                *sheet, levels[1:-1], colors=[style.SLATE], alpha=0.4, linewidths=0.5, linestyles="solid"
            )
        for earlier in ax.collections:
            if earlier.colorbar:  # It is of a map that this one covers.
                earlier.colorbar.remove()
        if colorbar:
            ticks = levels[:: 1 + len(levels) // 9]
            bar = ax.figure.colorbar(bands, ax=ax, ticks=ticks, pad=0.02, fraction=0.08, aspect=26)
            bar.set_ticklabels([style.number(tick) for tick in ticks])
            bar.ax.set_title("f", fontsize="large")
        self._frame(window, terrain.names())
        self._mark_minima()

    def place(self, route: Route) -> np.ndarray:
        return route.points


class Relief(View):
    """A function of two variables, in three dimensions."""

    def __init__(self, ax: Any, terrain: Terrain, window: np.ndarray, routes: list[Route], aim: bool) -> None:
        super().__init__(ax, terrain, window, 121)
        heights = np.concatenate([self.heights.compressed(), self._visited([*routes, self.minima])])
        low, lower, median, high = np.quantile(heights, [0, 0.25, 0.5, 1])
        # Walls that dwarf the floor would leave nothing else to see. Then heights above `_knee` are logarithmic.
        self._floor, self._knee = low, (lower - low if high - low > 10 * (median - low) else 0)
        ends = self._raised(np.array([low, high]))
        self._frame(
            np.array([*window, ends if high > low else ends + np.array([-1, 1])]), [*terrain.names(), "f"]
        )
        for axis in (ax.xaxis, ax.yaxis, ax.zaxis):
            axis.set_pane_color("white")
            axis.get_major_locator().set_params(nbins=5)
        if self._knee:
            ticks = _rounded(low + self._knee * np.sinh(np.linspace(ends[0], ends[1], 6)))
            ticks = ticks[(low - 0.1 * self._knee <= ticks) & (ticks <= high)]
            ax.set_zticks(self._raised(ticks), [style.number(tick) for tick in ticks])
            ax.set_zlabel("f, log scale", labelpad=10)
        z, levels = self.heights.filled(np.nan), _levels(self.heights)
        # A facet takes the colour of one corner, which at the edge of the domain may lie outside it.
        nearest = ndimage.distance_transform_edt(np.isnan(z), return_distances=False, return_indices=True)
        colours = style.shades(np.interp(z[*nearest], levels, np.linspace(0, 1, len(levels))))
        ax.computed_zorder = False  # Or the surface would hide the paths that lie on it.
        sheet = self.grid[..., 0], self.grid[..., 1], self._raised(z)
        mesh = ax.plot_surface(
            *sheet, facecolors=colours, shade=False, rstride=3, cstride=3, lw=0.3, zorder=1
        )
        mesh.set_edgecolor((*style.SLATE, 0.45))
        self._mark_minima()
        if aim:
            self._aim(routes)

    def _raised(self, values: np.ndarray) -> np.ndarray:
        return np.arcsinh((values - self._floor) / self._knee) if self._knee else values

    def place(self, route: Route) -> np.ndarray:
        return np.column_stack([route.points, self._raised(route.values)])

    def on_page(self, places: np.ndarray) -> np.ndarray:
        project = require("mpl_toolkits.mplot3d.proj3d", "plot").proj_transform
        return np.column_stack(project(*places.T, self.ax.get_proj())[:2])

    def _aim(self, routes: list[Route]) -> None:
        """Look in over a low part of the rim, with the routes coming toward the eye."""
        azimuths = np.array([-60, -30, 30, 60, 120, 150, -150, -120])
        ways = np.column_stack([np.cos(np.radians(azimuths)), np.sin(np.radians(azimuths))])
        rim = np.round(
            (ways / np.abs(ways).max(axis=1, keepdims=True) + 1) / 2 * (len(self.grid) - 1)
        ).astype(int)
        walls = self._raised(self.heights.filled(self.heights.min())[*rim.T]) / np.ptp(self.box[2])
        shown = [route.points[inside(route.points, self.box[:2])] for route in routes]
        travel = [(points[-1] - points[0]) / np.diff(self.box[:2])[:, 0] for points in shown if len(points)]
        approach = ways @ np.mean(travel or [[0, 0]], axis=0)
        self.ax.view_init(elev=32, azim=azimuths[np.argmin(walls - 0.5 * approach)])


def flat_view(
    ax: Any, terrain: Terrain, window: np.ndarray, routes: list[Route], ylim: Limits, colorbar: bool
) -> View:
    return (
        Curve(ax, terrain, window, routes, ylim) if terrain.size == 1 else Map(ax, terrain, window, colorbar)
    )


def _levels(heights: np.ma.MaskedArray) -> np.ndarray:
    """Levels that enclose set shares of the area show a valley's floor as well as its walls."""
    levels = np.unique(np.quantile(heights.compressed(), np.linspace(0, 1, 17) ** 1.6))
    return _rounded(levels) if len(levels) > 1 else levels + max(1, abs(levels[0])) * np.array([-1, 1])


def _rounded(levels: np.ndarray) -> np.ndarray:
    """Rising `levels`, each with no more digits than keep it apart from its neighbours. The ends move outward."""
    gaps = np.diff(levels)
    unit = 10 ** np.floor(np.log10(np.minimum(np.r_[gaps[0], gaps], np.r_[gaps, gaps[-1]]) / 3))
    counts = levels / unit
    return np.unique(np.r_[np.floor(counts[0]), np.round(counts[1:-1]), np.ceil(counts[-1])] * unit)

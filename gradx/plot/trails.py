"""A route drawn over a view, as far as any step."""

from typing import Any

import numpy as np

from gradx.plot import style
from gradx.plot.terrain import Route
from gradx.plot.views import View
from gradx.plot.window import inside


class Trail:
    """A line edged in white, a dot for each step, and a head.

    The head is a ball, or a cross where the run diverged, or an arrow where it left the window. Trails of a lower
    `rank`, from 0 to 1, are wider, so that they show from under later ones that take the same way.
    """

    def __init__(
        self,
        view: View,
        route: Route,
        pen: dict[str, Any],
        rank: float = 0.5,
        label: str = "",
        thin: bool = False,
    ) -> None:
        self._view, self._diverged, self._places = view, route.diverged, view.place(route)
        self._line, self._reached = _clipped(view.join(self._places, rank), view.box)
        self._visible = inside(self._places, view.box)
        last_row = np.flatnonzero(np.isfinite(self._line[:, 0])).max(initial=0)
        self.last_step = int(np.searchsorted(self._reached[:: view.pieces], last_row))
        width = 1.3 if thin else 2.6 - 1.1 * rank
        self._size = 12 if thin else view.ball - 5 * rank
        dots, head = {"ms": 0 if thin else width + 2.2, "mew": 0}, {"mec": "white", "mew": 1.2, "zorder": 5}
        looks: list[dict[str, Any]] = [
            {"lw": width + 1.4, "color": "white", "ls": "-", "zorder": style.ABOVE_GROUND},
            {"lw": width, "label": label},
            {"ls": "", "marker": "o", **dots},
            {"ls": "", "clip_on": False, "in_layout": False, **head},
        ]
        self._artists = [
            view.ax.plot(*self._places[:0].T, **{"zorder": style.ABOVE_GROUND + 0.1} | pen | look)[0]
            for look in looks
        ]
        self.show(len(self._places))

    def show(self, step: int) -> None:
        step = min(step, len(self._places) - 1)
        line = self._line[: self._reached[step * self._view.pieces] + 1]
        if self._visible[step]:
            head = self._places[step : step + 1]
            marker: Any = "X" if self._diverged and step == len(self._places) - 1 else "o"
        else:
            last = line[np.isfinite(line[:, 0])][-2:]
            head, marker = last[1:], "o"
            if len(head):
                across, up = np.diff(self._view.on_page(last), axis=0)[0]
                marker = (3, 0, np.degrees(np.arctan2(up, across)) - 90)  # A triangle that points that way.
        dots = self._places[: step + 1][self._visible[: step + 1]]
        for artist, data in zip(self._artists, (line, line, dots, head), strict=True):
            (artist.set_data_3d if data.shape[1] == 3 else artist.set_data)(*data.T)
        self._artists[-1].set(marker=marker, markersize=self._size if self._visible[step] else 17)


def _clipped(line: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`line`, ending at the walls of `box` with gaps where it is outside, and the row that each point has become."""
    low, high = np.sort(box).T
    tails, moves, within = line[:-1], np.diff(line, axis=0), inside(line, box)
    with np.errstate(all="ignore"):
        walls = (np.array([low, high])[:, None] - tails) / moves  # As shares of each move.
        enters = np.fmax.reduce(walls.min(axis=0), axis=1, initial=0)
        leaves = np.fmin.reduce(walls.max(axis=0), axis=1, initial=1)
    # Rounding would decide where a move of a million windows crosses this one.
    crosses = (enters < leaves) & (np.abs(moves) < 1e6 * (high - low)).all(axis=1)
    shown = crosses | within[:-1] | within[1:]
    entries, exits = np.flatnonzero(shown & ~within[:-1]), np.flatnonzero(shown & ~within[1:])
    at, shares = np.concatenate([entries, exits]), np.concatenate([enters[entries], leaves[exits]])
    ends = (tails[at] + shares[:, None] * moves[at]).clip(low, high)
    rows, numbers = np.where(within[:, None], line, np.nan), np.arange(len(line))
    return np.insert(rows, at + 1, ends, axis=0), numbers + np.searchsorted(np.sort(at), numbers)


def lay(view: View, routes: dict[Any, Route], grow: bool) -> list[Trail]:
    """Draw each route in a colour of its own, with its start and a legend."""
    trails, entries = [], style.entries_of(view.ax)
    pens = style.pens(routes, entries)
    for index, (name, route) in enumerate(routes.items()):
        label, pen = style.label(name, route.diverged), pens[index]
        trails.append(Trail(view, route, pen, index / (len(routes) - 1) if len(routes) > 1 else 0.5, label))
        entries.append(
            (label, {**pen, "lw": 2.4, "marker": "X" if route.diverged else "o", "ms": 10, "mec": "white"})
        )
    if routes:
        starts = np.unique([view.place(route)[0] for route in routes.values()], axis=0)
        starts = starts[inside(starts, view.box)]
        view.ax.plot(*starts.T, label="_start", **style.START)
        entries.append(("start", style.START))
    if len(view.minima.points):
        entries.append(("minimum", {**style.STAR, "ms": 15}))
    style.legend(view.ax, entries, grow)
    return trails

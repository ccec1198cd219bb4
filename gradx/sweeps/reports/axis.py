"""A hyperparameter as an axis of a picture: where its values go, and how they are labelled."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradx.core.extras import require
from gradx.drivers.canvas import literal
from gradx.sweeps.dimensions import Choice, codes, is_numeric
from gradx.sweeps.reports.tables import label
from gradx.sweeps.results import Results

_FEW, _MOST_TICKS, _LONGEST_LABEL = 8, 16, 28


class Cells(NamedTuple):
    """An axis cut into cells: one for each value, or else bins.

    Attributes:
        of_point: Each point's cell, or -1 if it lacks the name.
        labels: The value of each cell, or the ends of the bins, of which there is one more.
    """

    of_point: np.ndarray
    labels: list[str]
    is_binned: bool

    @property
    def size(self) -> int:
        return len(self.labels) - self.is_binned

    def ticks(self) -> tuple[np.ndarray, list[str]]:
        """Few enough to read, where cell `i` is centred on `i`."""
        stride = -(-len(self.labels) // _MOST_TICKS)
        return np.arange(len(self.labels))[::stride] - self.is_binned / 2, self.labels[::stride]


class Axis:
    """One hyperparameter's values as places along an axis.

    Attributes:
        places: Each point's value, or the number of its choice, or NaN if it lacks the name.
        levels: The places that occur, unless they were drawn from a range and are many.
        labels: One for each level.
        is_scattered: Whether there are many values, and most of them belong to one point only.
    """

    def __init__(self, result: Results, name: str) -> None:
        points, column = result._ended.given(name)
        if not len(points):  # A population has died out of every part that had the name.
            points, column = result.space.given(name)
        dimension = result.space.dimensions[name]
        self.name, self.is_ordered = name, is_numeric(column) and bool(np.isfinite(column).all())
        self.log = self.is_ordered and dimension.is_logarithmic
        self._given = column.astype(float) if self.is_ordered else codes(column)
        self.places = np.full(len(result.space), np.nan)
        self.places[points] = self._given
        self.has = ~np.isnan(self.places)

        levels, first = np.unique(self._given, return_index=True)
        self.is_scattered = self.is_ordered and len(levels) > max(_FEW, len(column) / 2)
        if isinstance(dimension, Choice):
            has_levels = not self.is_scattered or len(levels) <= 4 * _MOST_TICKS
        else:
            has_levels = not self.is_scattered and len(levels) <= 2 * _MOST_TICKS
        self.levels: Any = levels if has_levels else None
        self.labels = _labels(column[first]) if has_levels else []

    def _fractions(self, values: np.ndarray) -> np.ndarray:
        low, high, values = (
            np.log(one) if self.log else one for one in (self._given.min(), self._given.max(), values)
        )
        return (values - low) / (high - low) if high > low else 0 * values + 0.5

    def _spread(self, count: int) -> np.ndarray:
        return (np.geomspace if self.log else np.linspace)(self._given.min(), self._given.max(), count)

    def cells(self) -> Cells:
        if self.levels is None:
            return self.bins()
        return Cells(np.where(self.has, np.searchsorted(self.levels, self.places), -1), self.labels, False)

    def bins(self, count: float | None = None) -> Cells:
        """By default, as many as suit one side of a square."""
        count = int(np.clip(count or np.sqrt(len(self._given) / 2), 3, _MOST_TICKS - 1))
        bins = np.fmin(self._fractions(self.places) * count, count - 1).astype(int)
        return Cells(np.where(self.has, bins, -1), _labels(self._spread(count + 1)), True)

    def ruler(self) -> tuple[np.ndarray, list[tuple[float, str]]]:
        """Each point's height from 0 to 1, and the ticks."""
        if self.levels is None:
            ticks = zip(np.linspace(0, 1, 5), _labels(self._spread(5)), strict=True)
            return self._fractions(self.places), list(ticks)
        cells = self.cells()
        heights = np.linspace(0, 1, cells.size) if cells.size > 1 else np.array([0.5])
        places, labels = cells.ticks()
        ticks = zip(heights[places.astype(int)], labels, strict=True)
        return np.where(self.has, heights[cells.of_point], np.nan), list(ticks)

    def draw_across(self, ax: Any, share: float = 1.0) -> None:
        """Makes this the horizontal axis, with labels that stay apart on the `share` of it that a legend leaves."""
        ax.set(xlabel=literal(self.name), xscale="log" if self.log else "linear")
        ax.tick_params(axis="x", which="minor", labelbottom=False)
        room = share * _characters_across(ax)
        if not self.is_ordered:
            fits = (max(map(len, self.labels)) + 1) * len(self.labels) <= room
            slanted = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
            ax.set_xticks(self.levels, self.labels, **({} if fits else slanted))
            ax.set_xlim(-0.5, len(self.levels) - 0.5)
            return
        if self.levels is not None and len(self.levels) <= _FEW:
            ticks, labels, fractions = self.levels, self.labels, self._fractions(self.levels)
            if np.diff(fractions).min(initial=1) < 0.03:  # As in [0, 1e-4, 1e-2] or [0.5, 0.99, 0.999].
                _space_evenly(ax, ticks)
                fractions = np.linspace(0, 1, len(ticks))
        elif self.log and self._given.max() >= 100 * self._given.min():
            return  # Matplotlib's ticks at the powers of ten suit it.
        else:
            ticks = self._round_values()
            labels, fractions = _labels(ticks), self._fractions(ticks)
        shown = _apart(fractions * room, labels)
        ax.set_xticks(ticks, [text if place in shown else "" for place, text in enumerate(labels)])
        ax.set_xticks([], minor=True)

    def _round_values(self) -> np.ndarray:
        ticker, low, high = require("matplotlib.ticker", "plot"), self._given.min(), self._given.max()
        if self.log and high >= 8 * low:
            locator = ticker.LogLocator(subs=(1, 2, 5), numticks=_MOST_TICKS)
        else:
            locator = ticker.MaxNLocator(6, steps=[1, 2, 5, 10])
        ticks = np.asarray(locator.tick_values(low, high))
        ticks = ticks[ticks > 0] if self.log else ticks
        return ticks[np.abs(self._fractions(ticks) - 0.5) <= 0.55]


def _characters_across(ax: Any) -> float:
    """About how many digits of a tick's label fit between the first value and the last."""
    points = 0.9 * ax.get_position().width * ax.figure.bbox.width * 72 / ax.figure.dpi
    return points / (0.62 * ax.xaxis.get_major_ticks()[0].label1.get_fontsize())


def _apart(centres: np.ndarray, labels: list[str]) -> list[int]:
    """Those of the labels that leave a space between them, given their centres in characters."""
    kept, end = [], -np.inf
    for place, (centre, text) in enumerate(zip(centres, labels, strict=True)):
        if centre - len(text) / 2 >= end:
            kept.append(place)
            end = centre + len(text) / 2 + 1
    return kept


def _space_evenly(ax: Any, levels: np.ndarray) -> None:
    """Puts the levels at equal distances, while the axes keep the values as their coordinates."""
    values = np.r_[2 * levels[0] - levels[1], levels, 2 * levels[-1] - levels[-2]]
    places = np.arange(len(values))
    forward = functools.partial(np.interp, xp=values, fp=places)
    ax.set_xscale("function", functions=(forward, functools.partial(np.interp, xp=places, fp=values)))
    ax.set_xlim(np.interp([0.75, len(levels) + 0.25], places, values))


def _labels(values: np.ndarray) -> list[str]:
    """Numbers get as many digits as it takes to tell them apart."""
    labels = [short(value) for value in values]
    for digits in range(4, 17):
        if values.dtype.kind != "f" or values.ndim > 1 or len(set(labels)) == len(labels):
            break
        labels = [f"{value:.{digits}g}" for value in values]
    return labels


def short(value: Any) -> str:
    text = label(value)
    if isinstance(value, float) and not 0.99 < value < 1:
        text = f"{value:.0f}" if 100 <= abs(value) < 1e5 else f"{value:.3g}"
    return literal(text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "...")


def names_to_draw(result: Results, names: Sequence[str] | None) -> list[str]:
    """Checks the names. By default they are those that vary."""
    if names is None:
        varying = [name for name in result.space.names if codes(result.space.given(name)[1]).any()]
        return varying or list(result.space.names[:1])
    names = [names] if isinstance(names, str) else list(names)
    if not names or any(name not in result.space.names for name in names):
        raise ValueError(f"Choose from the space's names, {', '.join(result.space.names)}, not {names}.")
    return names

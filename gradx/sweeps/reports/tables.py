"""A sweep's result as text."""

import functools
from typing import Any

import numpy as np

from gradx.sweeps.dimensions import codes, is_numeric
from gradx.sweeps.edges import Edges
from gradx.sweeps.results import Results

_ROWS = 10
_WIDEST = 32
_MOST_GROUPS, _MOST_CHOICES = 4, 64


def label(value: Any) -> str:
    if isinstance(value, float | np.floating):
        # Four digits would show a decay of 0.99999 as 1.
        return f"{value:.{4 + (int(-np.log10(1 - value)) if 0.99 < value < 1 else 0)}g}"
    if isinstance(value, functools.partial):
        keywords = (f"{name}={label(given)}" for name, given in value.keywords.items())
        return f"{label(value.func)}({', '.join([*map(label, value.args), *keywords])})"
    return " ".join(str(getattr(value, "__name__", value)).split())


def score_name(result: Results) -> str:
    """What the points are ranked by."""
    names = dict.fromkeys(scalar_metrics(result), 0.0)
    return (names and result.goal.name_in(names)) or "score"


def scalar_metrics(result: Results) -> dict[str, np.ndarray]:
    return {name: values for name, values in result.metrics.items() if values.ndim == 2}


def summary(result: Results) -> str:
    points = len(result.scores)
    steps = int(result.evaluation_steps[-1])
    folds = result._seeds.folds
    repeats = _count(result._seeds.count, "seed") + (f" x {folds} folds" if folds else "")
    title = f"Sweep of {_count(points, 'point')} x {repeats}, {_count(steps, result.unit)}"
    if result._is_of_tune:
        title = f"Tuning of {_count(points, 'point')} x {repeats}"
    status = np.delete(np.where(result.diverged, "", result.status), list(result.invalid), axis=0)
    notes = {
        "diverged": result.diverged.sum(),
        "raised an error": len(result.errors),
        "read from the folder": result.from_folder if result._is_of_tune else 0,
        "stopped early": np.sum(status == "stopped early"),
        "unfinished when interrupted": np.sum(status == "interrupted"),
        "copied in the population": len(result.lineage),
    }
    lines = [title + "".join(f"; {count} {what}" for what, count in notes.items() if count), *_table(result)]
    if points > _ROWS:
        lines.append(f"... and {points - _ROWS} more: see to_dataframe().")
    for point in list(result.invalid)[:1]:
        lines.append(
            f"{_count(len(result.invalid), 'point')} invalid and not run: see invalid. "
            f"Point {point}: {result.invalid[point].splitlines()[0]}"
        )
    for (point, _), error in list(result.errors.items())[:1]:
        lines.append(f"Point {point} raised {error.splitlines()[0]} (see errors)")
    if lead := result.lead():
        low, high = result.intervals()[result.best.index]
        verdict = "is clear" if lead.is_clear else f"may be chance: try more {'folds' if folds else 'seeds'}"
        ahead = (
            f"Its lead over point {lead.runner_up}, {lead.gap:.2g} +- {lead.high - lead.gap:.2g}, {verdict}."
        )
        if lead.low == lead.high == 0:
            ahead = f"It ties with point {lead.runner_up} in every trial."
        lines.append(f"At 95%, the best score is {result.best.score:.5g} +- {(high - low) / 2:.2g}. {ahead}")
    if not result.has_winner:
        lines.append(result.why_no_winner())
    return "\n".join(lines + _edge_notes(result))


def _edge_notes(result: Results) -> list[str]:
    """Where the winner is at an edge, and where a method that lost is, which makes the comparison unfair to it."""
    if not result.has_winner:
        return []

    best, ranges = result.best.index, Edges(result._ended, result.mean_scores)
    lines = [f"The {_at_edge(result, best, name, side)}." for name, side in ranges.at(best).items()]
    # A point may be the best of several groups, and is reported once.
    rivals: dict[int, str] = {}
    for name in _categories(result):
        for point in result._best_of_groups([name]):
            values = result._ended[point]
            if point == best or point in rivals or name not in values:
                continue
            if edges := ranges.at(point, [name]):
                notes = ", and the ".join(_at_edge(result, point, *edge) for edge in edges.items())
                rivals[point] = f"With {name}={_cut(label(values[name]))}, the {notes}."
            if len(rivals) > _MOST_GROUPS:
                break
    lines += list(rivals.values())[:_MOST_GROUPS]
    if len(rivals) > _MOST_GROUPS:
        lines.append("More groups are at an edge: see best_by().")
    if lines:
        lines.append("If the aim is to tune these values, a wider range may score better.")
    return lines


def _at_edge(result: Results, point: int, name: str, side: str) -> str:
    return f"best {name}, {label(result._ended[point][name])}, is at the {side} edge of its range"


def _categories(result: Results) -> list[str]:
    """The names that choose between a few things, such as methods, and not between numbers."""
    columns = {name: result._ended.given(name)[1] for name in result.space.names}
    return [
        name
        for name, column in columns.items()
        if not is_numeric(column) and 0 < codes(column).max(initial=0) < _MOST_CHOICES
    ]


def _table(result: Results) -> list[str]:
    seeds, means = result.scores.shape[1], result.mean_scores
    shown = result.ranking[:_ROWS].tolist()

    def score(point: int) -> str:
        if point in result.invalid:
            return "invalid"
        if np.isfinite(means[point]):
            return f"{means[point]:.5g}"
        if "failed" in result.status[point]:
            return "error"
        return "diverged" if result.diverged[point].any() else "not run"

    columns = [["point", *map(str, shown)], [score_name(result), *map(score, shown)]]
    if seeds > 1:
        spreads = (
            f"{result.scores[i].std(ddof=1, dtype=float):.2g}" if np.isfinite(means[i]) else "" for i in shown
        )
        columns.append(["std", *spreads])
    for name, values in scalar_metrics(result).items():
        if name != score_name(result):
            others = (result._seeds.mean(values[point]) for point in shown)
            columns.append([label(name), *(f"{mean:.5g}" if np.isfinite(mean) else "" for mean in others)])
    if not result._is_of_tune and np.ptp(np.delete(result.steps, list(result.invalid), axis=0)):
        columns.append([f"{result.unit}s", *(str(result.steps[point].min()) for point in shown)])
    rows = [result._ended[point] for point in shown]
    for name in result.space.names:
        columns.append([name, *(_cut(label(row[name])) if name in row else "" for row in rows)])
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _cut(text: str) -> str:
    return text if len(text) <= _WIDEST else text[: _WIDEST - 3] + "..."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"

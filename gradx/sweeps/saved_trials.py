"""The trials that a folder holds, in the terms of a study that may have other points, seeds or structures."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradx.checkpoint import rows, tables, trees
from gradx.checkpoint.tables import Tables
from gradx.drivers.models import Skeleton, Weights
from gradx.drivers.scoring import Goal
from gradx.sweeps.describing import Witness
from gradx.sweeps.points import Points
from gradx.sweeps.trial_table import ERRORS, HISTORY, TrialTable, pack_rows, unpack_rows

# The entries of a trial table that are rows of bytes.
ROWS = "best", "candidates", "states"


def first_row(entries: Tables) -> tuple[str, tuple[int, ...], np.ndarray] | None:
    """The name, label and bytes of the weights to check a study on: the best, if there are any yet."""
    return next(((name, *pair) for name in ROWS for pair in unpack_rows(name, entries)), None)


def trial_of(name: str, label: tuple[int, ...]) -> tuple[int, int]:
    """A row's point and seed."""
    return (label[0], label[1]) if name == "states" else (label[1], label[2])


def weights_in(name: str, row: np.ndarray, layout: rows.Layout) -> dict[str, np.ndarray]:
    weights = rows.of_weights(layout)
    leaves = rows.by_path(row, layout if name == "states" else weights)
    return {path: leaves[path] for path, _, _ in weights}


class SavedTrials:
    """Args:
    saved: The folder's tables.
    packed: Its rows of bytes.
    moved: Where each saved point now is, unless it is gone.
    model_at: From a point to the shapes of its weights, and its skeleton.
    """

    def __init__(
        self,
        saved: Tables,
        packed: Tables,
        moved: dict[int, int],
        points: Points,
        model_at: Callable[[int], tuple[Weights, Skeleton]],
    ) -> None:
        self._saved, self._entries, self._moved = saved, tables.under("table", saved) | packed, moved
        self._points, self._model_at = points, model_at
        self._place = {point: place for place, point in enumerate(self._entries["points"].tolist())}
        self._written = trees.from_bytes(saved["layouts"])
        self._layouts: dict[int, rows.Layout] = {}
        # For each saved structure, the row that each of its points now has.
        self.structures: dict[int, dict[int, int]] = {}
        for point, row in moved.items():
            if (number := int(saved["structures"][self._place[point]])) >= 0:
                self.structures.setdefault(number, {})[point] = row

    @property
    def is_whole(self) -> bool:
        return len(self._moved) == len(self._place)

    def columns_for(self, table: TrialTable) -> Tables:
        """The saved points' entries of `table`, with what the folder has for its seeds and evaluations."""
        places, seeds = [self._place[point] for point in self._moved], len(table.seeds)
        points = np.array(list(self._moved.values()), int)
        columns = {name: column[points] for name, column in table.columns.items()}
        _, ours, theirs = np.intersect1d(
            table.evaluation_steps, self._saved["evaluation_steps"], return_indices=True
        )
        for name, column in self._entries.items():
            if name.startswith(HISTORY):
                like = columns["evaluations"]
                columns[name] = np.full(like.shape + column.shape[3:], np.nan, like.dtype)
            if name == ERRORS:
                columns[name] = np.zeros((len(points), seeds, *column.shape[2:]), column.dtype)
            if name in columns:
                column = column[places, :seeds]
                if name == "evaluations" or name.startswith(HISTORY):
                    columns[name][:, : column.shape[1], ours] = column[:, :, theirs]
                else:
                    columns[name][:, : column.shape[1]] = column
        return columns | {"points": points, "round": self._entries["round"]}

    def rows_for(
        self, layout_of: Callable[[int], rows.Layout], is_redone: np.ndarray, may_drop: bool
    ) -> Tables:
        """The states and weights that still have a trial. With `may_drop`, a state that does not fit is left out.

        A constant that has become a swept number may change a state's layout. Such trials start again.
        """
        order = {point: place for place, point in enumerate(self._moved)}
        kept: dict[str, dict[tuple[int, ...], np.ndarray]] = {name: {} for name in ROWS}
        for name in ROWS:
            for label, row in unpack_rows(name, self._entries):
                point, seed = trial_of(name, label)
                if point not in order or seed >= is_redone.shape[1] or is_redone[order[point], seed]:
                    continue
                if (found := self._structures_of(name, label, row)) is None:
                    continue
                was, now = found
                old, new = self._layout(was), layout_of(now)
                if name != "states":
                    old, new = rows.of_weights(old), rows.of_weights(new)
                try:
                    row = rows.converted(
                        row, old, new, self._points.structures[now].traced.skeleton.untrained
                    )
                except trees.Mismatch:
                    if name == "states" and may_drop:
                        continue
                    raise
                moved = self._moved[point]
                kept[name][(moved, seed) if name == "states" else (label[0], moved, seed, now)] = row
        if is_redone.shape[1] > self._entries["reached"].shape[1]:
            kept["candidates"] |= kept["best"]  # Its other seeds are still to come.
        packed = (pack_rows(name, list(found), list(found.values())) for name, found in kept.items())
        return {name: array for one in packed for name, array in one.items()}

    def witness(self, began_as: int, last_step: int) -> Witness | None:
        """The trial of the first row, which `began_as` that saved point and stayed so until `last_step`."""
        first = first_row(self._entries)
        if first is None or began_as not in self._moved or (found := self._structures_of(*first)) is None:
            return None
        name, label, row = first
        point, seed = trial_of(name, label)
        trial = self._place[point], seed
        steps = min(last_step, self._entries["reached"][trial], self._entries["ended_at"][trial])
        curve = self._entries["curves"][trial][: steps // self._points.study.curve_stride]
        weights, score = (
            weights_in(name, row, self._layout(found[0])),
            self._entries["evaluations"][trial][-1],
        )
        return Witness(self._moved[began_as], seed, weights, curve, float(score))

    def _structures_of(self, name: str, label: tuple[int, ...], row: np.ndarray) -> tuple[int, int] | None:
        """A row's structure then and now, or None if it has none now."""
        point = trial_of(name, label)[0]
        own = int(self._saved["structures"][self._place[point]])
        if (
            name == "states"
        ):  # A population's member may have taken on another's structure, which its size tells.
            fitting = (one for one in (own, *self.structures) if rows.size_of(self._written[one]) == len(row))
            was = next(fitting, own)
        else:
            was = label[3]
        if point not in self._moved or was not in self.structures:
            return None
        member = self.structures[was].get(point, next(iter(self.structures[was].values())))
        now = int(self._points.structure_of[member])
        return (was, now) if now >= 0 else None

    def _layout(self, number: int) -> rows.Layout:
        if number not in self._layouts:
            valid = next(
                row for row in self.structures[number].values() if self._points.structure_of[row] >= 0
            )
            self._layouts[number] = rows.unpacked(self._written[number], self._model_at(valid)[0].params)
        return self._layouts[number]


def rank_anew(columns: Tables, evaluation_steps: list[int], goal: Goal) -> None:
    """Makes the costs those of another goal, from the scores that were kept."""
    columns["evaluations"] = columns.get(HISTORY + (goal.monitor or "loss"), columns["evaluations"]).copy()
    places = np.searchsorted(evaluation_steps, columns["scored_at"]).clip(0, len(evaluation_steps) - 1)
    scores: Any = np.take_along_axis(columns["evaluations"], places, axis=2)
    costs = np.where(np.isfinite(scores), goal.cost(scores), np.inf)
    columns["costs"] = np.where(np.isfinite(columns["costs"]), costs, columns["costs"])

"""A sweep's checkpoint folder: saving its trial table, and finding the saved trials in a study that may have grown.

Whether the functions and the data are the same is for a `Description` to say.
"""

import collections
import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np

from gradx.checkpoint import identity, rows, tables, trees
from gradx.checkpoint.folder import Folder
from gradx.checkpoint.tables import Tables
from gradx.drivers.leaves import digest
from gradx.drivers.loop import STOPPED_EARLY
from gradx.sweeps import dimensions, snapshots
from gradx.sweeps.describing import Description, Witness
from gradx.sweeps.points import Points
from gradx.sweeps.processes import from_first
from gradx.sweeps.results import ancestry
from gradx.sweeps.saved_trials import ROWS, SavedTrials, first_row, rank_anew, trial_of, weights_in
from gradx.sweeps.strategies import Population, Round, Strategy
from gradx.sweeps.sweep_result import SweepResult, winning_weights
from gradx.sweeps.trial_table import TrialTable

# These decide the shape of the table, so no other value can continue from it.
_FIXED = "steps", "counting in epochs", "folds", "strategy"


class Checkpoints:
    """Every process calls `open` and `restore`, but only process 0 touches the folder.

    Attributes:
        lacks_result: Whether the folder must be saved to at the end, even if nothing is trained.
    """

    def __init__(
        self,
        points: Points,
        strategy: Strategy,
        description: Description,
        seconds: float | None,
        anyway: bool,
    ) -> None:
        self._points, self._strategy, self._description = points, strategy, description
        self._seconds, self._anyway, self.lacks_result = seconds, anyway, False
        self._is_population = isinstance(strategy, Population)
        self._folder: Folder
        self._tree: dict[str, Any] | None = None
        # What the folder's history leads to, or None if that is not known.
        self._tables: Tables | None = None
        self._identities = np.zeros(len(points.space), np.uint64)
        self._layouts: list[rows.Layout] = []
        self._measured: tuple[Any, dict[str, Any]] = None, {}

    def open(self, path: Any, stack: contextlib.ExitStack) -> tuple[list[Round], dict[int, np.ndarray]]:
        """The rounds that the saved study began with, and the points that its searches chose, where they apply."""

        def read() -> tuple[Any, list[Round], dict[int, np.ndarray]]:
            self._folder = folder = stack.enter_context(Folder(path, self._points.study.driver))
            if not folder.snapshots:
                return None, [], {}
            ours = self._description.settings() | self._outline()
            if differences := folder.compare(folder.study, {name: ours[name] for name in _FIXED}).differences:
                raise folder.misfit(differences)
            self._tree, records = folder.read()
            self._tables = saved = tables.replayed(records)
            unmatched, tried = list(enumerate(folder.study["searches"])), {}
            for number, search in self._points.searches.items():
                if match := next((one for one in unmatched if one[1] == search.describe()), None):
                    unmatched.remove(match)
                    tried[number] = saved[f"tried/{match[0]}"].copy()
            return folder.study, list(map(Round._make, saved["rounds"].tolist())), tried

        study, rounds, tried = from_first(read)
        if study is not None:
            self._description.expect(study)
        return rounds, tried

    def restore(self, table: TrialTable) -> Tables | None:
        """What `table` is to absorb, or None if the folder was new."""

        def restore() -> Tables | None:
            folder, entries = self._folder, None
            folder.private = self._description.is_private
            if self._tree is not None and self._tables is not None:
                entries = self._restored(table, self._tree, self._tables)
                self._tree = None
            folder.claim(self._description.whole() | self._outline())
            return entries

        return from_first(restore)

    def seconds_left(self) -> float:
        seconds = self._seconds
        if seconds is None and not self._points.threads:  # Plain Python may be costly, and cannot be halted.
            seconds = 0
        return self._folder.seconds_left(seconds) if jax.process_index() == 0 else np.inf

    def _outline(self) -> dict[str, Any]:
        """What decides which trials there are. A population cannot grow, so its space is described whole."""
        space, strategy = self._points.space, self._strategy
        outline: dict[str, Any] = {
            "strategy": {"name": type(strategy).__name__, **dataclasses.asdict(strategy)},
            "searches": [search.describe() for search in self._points.searches.values()],
        }
        if self._is_population:
            columns = space.dimensions.items()
            outline["space"] = [identity.of_column(name, space[name], one) for name, one in columns]
        return outline

    # Saving

    def save(self, table: TrialTable, is_finished: bool) -> None:
        if jax.process_index() != 0:
            return
        points, folder, chosen = self._points, self._folder, self._points.chosen()
        entries, result = table.export(chosen), SweepResult.of(points, table, is_finished)
        tree: dict[str, Any] = {
            "rows": {name: entries.pop(name) for name in list(entries) if name.partition("/")[0] in ROWS},
            "result": snapshots.as_tree(result, winning_weights(points, table, is_finished)),
        }
        tree["witness"] = self._measure(table, tree["rows"])
        own = {
            **{f"table/{name}": column for name, column in entries.items()},
            **{f"tried/{order}": fractions for order, fractions in enumerate(points.tried.values())},
            "identities": self._identified(chosen),
            "structures": points.structure_of[chosen],
            "layouts": trees.as_bytes([self._layout(number) for number in range(len(points.structures))]),
            "rounds": np.array(table.rounds),
            "evaluation_steps": np.array(table.evaluation_steps),
        }
        now = {name: np.array(column) for name, column in (own | snapshots.as_tables(result)).items()}
        folder.claim(self._description.whole() | self._outline())
        with folder.saving() as kept:
            before, self._tables = self._tables, None
            if before is None or not folder.has_history:
                folder.restart_history()
                before = {}
            folder.append(tables.changes(before, now))
            self._tables = now
            kept["last"] = folder.write(tree)

    def _identified(self, points: np.ndarray) -> np.ndarray:
        """For each point, 64 bits that stand for its names and values."""
        for point in points[self._identities[points] == 0].tolist():
            values = sorted(
                (name, dimensions.identity(value)) for name, value in self._points.space[point].items()
            )
            self._identities[point] = int(digest(repr(values)), 16)
        return self._identities[points]

    def _layout(self, number: int) -> rows.Layout:
        for structure in self._points.structures[len(self._layouts) : number + 1]:
            trial = structure.traced
            params = jax.eval_shape(trial.skeleton.unpack, trial.state.weights.params)
            self._layouts.append(rows.unpacked(rows.layout_of(trial.state), params))
        return self._layouts[number]

    def _measure(self, table: TrialTable, packed: Tables) -> dict[str, Any] | None:
        if (first := first_row(packed)) is None:
            return None
        name, label, row = first
        point, seed = trial_of(name, label)
        round, structure = (table.round, table.cohort.structures[point]) if name == "states" else label[::3]
        began_as = ancestry(self._points.space, table.cohort.lineage, point, table.rounds[round].stop)[0][1]
        if (key := (began_as, seed, digest(row))) != self._measured[0]:
            witness = Witness(began_as, seed, weights_in(name, row, self._layout(structure)), np.zeros(0))
            self._measured = key, self._description.measure(witness)
        return {"point": began_as, **self._measured[1]}

    # Restoring

    def _restored(self, table: TrialTable, tree: dict[str, Any], saved: Tables) -> Tables:
        folder, points, description = self._folder, self._points, self._description
        folder.complete(saved, tree["rows"], points, self._identified, self._layout, description.model_at)
        moved = self._moved(saved["table/points"], saved["identities"])
        old, raised = SavedTrials(saved, tree["rows"], moved, points, description.model_at), self._raised()
        found = description.compare(folder, raised, old.structures)
        if not old.is_whole or self._is_other_space():
            found = found.joined(identity.Comparison(["space"], []))
        differences = found.differences

        restored, blank = old.columns_for(table), table.export(np.array(list(moved.values()), int))
        is_other_goal = any(folder.study[name] != value for name, value in vars(points.study.goal).items())
        is_other_shape = "space" in differences or points.study.seeds.count != folder.study["seeds"]
        if self._is_population and (is_other_goal or is_other_shape):
            raise folder.misfit(differences)  # Who copied whom could not be worked out again.
        if is_other_goal:
            rank_anew(restored, table.evaluation_steps, points.study.goal)
        # Trials that ran out of patience have discarded their states. With more of it, they start again.
        is_redone = (restored["endings"] == STOPPED_EARLY) & ("patience" in raised)
        for name in table.columns:
            restored[name][is_redone] = blank[name][is_redone]
        try:
            restored |= old.rows_for(
                self._layout, is_redone, may_drop=not (differences or self._is_population)
            )
            differences = differences or self._check(old, tree["witness"], found, table)
        except trees.Mismatch as error:
            raise folder.misfit([*differences, str(error)]) from None
        folder.require_same(differences, self._anyway)

        is_same = np.array_equal(restored["points"], points.chosen()) and np.array_equal(
            saved["rounds"], table.rounds
        )
        has_changed = bool(raised or differences) or not is_same
        if has_changed and not self._is_population:
            # From the first round, with every score kept, the choices are those of a fresh study.
            restored["round"] = np.array(0)
        has_result = folder.has_history and tree["result"]["notes"]["finished"]
        self.lacks_result = folder.is_writable and (has_changed or not has_result)
        return restored

    def _raised(self) -> dict[str, Any]:
        """The saved values of the settings that may rise, and have."""
        ours, saved = self._description.settings(), self._folder.study
        names = () if self._is_population else ("seeds", "patience")
        return {
            name: saved[name] for name in names if ours[name] and saved[name] and ours[name] > saved[name]
        }

    def _is_other_space(self) -> bool:
        ours, saved = self._outline(), self._folder.study
        lost_searches = collections.Counter(saved["searches"]) - collections.Counter(ours["searches"])
        return bool(lost_searches) or (self._is_population and ours["space"] != saved["space"])

    def _check(
        self, old: SavedTrials, recorded: dict[str, Any] | None, found: identity.Comparison, table: TrialTable
    ) -> list[str]:
        last_step = table.rounds[0 if self._is_population else -1].stop
        if recorded is None or (witness := old.witness(recorded["point"], last_step)) is None:
            return []
        if self._folder.overruled:  # Then its first steps were another study's.
            found = found._replace(unproven=[])
        return self._description.check(witness, recorded, found, self._folder.study)

    def _moved(self, saved: np.ndarray, identities: np.ndarray) -> dict[int, int]:
        """Where each saved point now is, unless it is gone. Equal points keep their order."""
        chosen = self._points.chosen()
        places: dict[int, collections.deque[int]] = collections.defaultdict(collections.deque)
        for point, name in zip(chosen.tolist(), self._identified(chosen).tolist(), strict=True):
            places[name].append(point)
        pairs = zip(saved.tolist(), identities.tolist(), strict=True)
        return {point: places[name].popleft() for point, name in pairs if places[name]}

"""A sweep's checkpoint folder. It resumes its own study, or one that adds points, seeds or budget to it."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradx.drivers import outlines
from gradx.drivers.fingerprints import differences
from gradx.drivers.folder import Folder
from gradx.sweeps import format_1
from gradx.sweeps.description import LATER_OPTIONS, LAYOUTS, Description, identities, outline
from gradx.sweeps.dimensions import codes
from gradx.sweeps.ledger import METRIC, Ledger, pack_rows, unpack_rows
from gradx.sweeps.processes import from_first
from gradx.sweeps.roster import Roster
from gradx.sweeps.strategies import Population, Round, Strategy

Entries = dict[str, np.ndarray]


class Archive:
    """Every process calls `open` and `restore`, but only process 0 touches the folder."""

    def __init__(self, roster: Roster, strategy: Strategy, seconds: float | None) -> None:
        self._roster, self._strategy, self._seconds = roster, strategy, seconds
        self._description = Description(roster, strategy)
        self._folder: Folder
        self.lacks_result = False
        self._entries: Entries | None = None
        self._identities = np.zeros(len(roster.space), np.uint64)

    def open(self, path: Any, stack: contextlib.ExitStack) -> tuple[list[Round], dict[int, np.ndarray]]:
        """The rounds that the saved study began with, and the points that its searches chose, where they apply."""

        def read() -> tuple[list[Round], dict[int, np.ndarray]]:
            self._folder = folder = stack.enter_context(Folder(path, "sweep"))
            if (entries := folder.read()) is None:
                return [], {}
            folder.assume(LATER_OPTIONS)
            self._entries, saved = entries, folder.saved_study
            self.lacks_result = folder.is_writable and not (outlines.notes_in(entries) or {}).get("finished")
            if folder.version == 1:
                saved |= format_1.missing_parts(saved, len(entries["points"]), self._strategy)
            ours = outline(self._roster.study, self._roster.space, self._strategy)
            is_alike = all(saved[name] == ours[name] for name in ("steps", "strategy"))
            tried = {}
            for order, theirs in enumerate(saved["searches"]):
                same = (
                    n
                    for n, one in self._roster.searches.items()
                    if n not in tried and one.describe() == theirs
                )
                if (number := next(same, None)) is not None:
                    tried[number] = entries[f"tried/{order}"]
            return [Round(*one) for one in saved["rounds"] if is_alike], tried

        return from_first(read)

    def restore(self, rounds: list[Round]) -> Entries | None:
        """The saved books in the terms of this study, or None if the folder was new."""

        def restore() -> Entries | None:
            entries, self._entries = self._entries, None
            entries = entries and self._adapted(entries)
            self._folder.claim(self._description.whole(rounds))
            return entries

        return from_first(restore)

    def seconds_left(self) -> float:
        return self._folder.seconds_left(self._seconds) if jax.process_index() == 0 else np.inf

    def save(self, ledger: Ledger, result: Callable[[], Entries]) -> None:
        """`result` gives the arrays that `gradx.load` reads."""
        if jax.process_index() == 0:
            roster, points = self._roster, self._roster.chosen()
            tried = {f"tried/{order}": rows for order, rows in enumerate(roster.tried.values())}
            own = {"identities": self._identified(points), "structures": roster.structure_of[points], **tried}
            self._folder.claim(
                self._description.whole(ledger.rounds)
            )  # A search may have met new structures.
            with self._folder.saving() as snapshots:
                snapshots["last"] = self._folder.write(ledger.export(points) | own | result())

    def _identified(self, points: np.ndarray) -> np.ndarray:
        new = points[self._identities[points] == 0]
        self._identities[new] = identities(self._roster.space, new)
        return self._identities[points]

    def _adapted(self, entries: Entries) -> Entries:
        folder, roster, saved = self._folder, self._roster, self._folder.saved_study
        ours = outline(roster.study, roster.space, self._strategy)
        may_grow = Population.__name__ not in (ours["strategy"]["name"], saved["strategy"]["name"])
        if not may_grow:
            rows = roster.chosen() if ours["space"] == saved["space"] else None
        elif folder.version == 1:
            rows = format_1.find_points(saved["space"], len(entries["points"]), roster)
        else:
            rows = self._find_points(entries)
        if rows is not None and may_grow:
            ours["space"] = saved["space"]
        if may_grow and ours["seeds"] > saved["seeds"]:
            ours["seeds"] = saved["seeds"]
        searches = collections.Counter(saved["searches"]) - collections.Counter(ours.pop("searches"))
        if rows is None or searches:
            ours["space"], rows = [], None
        moved = {} if rows is None else dict(zip(entries["points"].tolist(), rows.tolist(), strict=True))
        if folder.version == 1:
            entries = format_1.load(folder, entries, ours, roster, rows, may_grow)
        else:
            folder.require_same(differences(saved, ours | self._description.as_saved(saved, moved, may_grow)))
        return self._regrown(entries, moved) if may_grow else entries

    def _find_points(self, entries: Entries) -> np.ndarray | None:
        """Where each saved point now is, or None if one is gone. Equal points keep their order."""
        points, places = self._roster.chosen(), collections.defaultdict(list)
        for point, name in zip(points[::-1].tolist(), self._identified(points)[::-1].tolist(), strict=True):
            places[name].append(point)
        rows = np.array([places[name].pop() for name in entries["identities"].tolist() if places[name]], int)
        if len(rows) < len(entries["points"]):
            return None
        # A function is known here only by its name. Its probe vouches for the points that still share it.
        for number, probe in enumerate(self._folder.saved_study["structures"]):
            shared = rows[entries["structures"] == number]
            static = (
                name
                for name, kind in probe["types"].items()
                if name not in probe["traced"] and kind not in ("int", "float")
            )
            if any(codes(self._roster.space[name][shared]).any() for name in static):
                return None
        return rows

    def _regrown(self, entries: Entries, moved: dict[int, int]) -> Entries:
        """The books go back to the first round with every score kept, so the choices are those of a fresh study."""
        roster, more = self._roster, len(self._roster.study.seeds) - entries["reached"].shape[1]
        new = {
            "round": np.array(0),
            "points": np.array(list(moved.values())),
            **{
                name: np.pad(table, [(0, 0), (0, 0), (0, more)], constant_values=np.nan)
                for name, table in entries.items()
                if name == "evaluations" or name.startswith(METRIC)
            },
            "reached": np.pad(entries["reached"], [(0, 0), (0, more)]),
            "curves": np.pad(entries["curves"], [(0, 0), (0, more), (0, 0)]),
        }
        layouts = [structure.traced.layout.describe() for structure in roster.structures]
        was = dict(zip(moved, entries["structures"].tolist(), strict=True)) if "structures" in entries else {}

        def fits(point: int) -> bool:
            """A number that was constant and is now traced may change the state's layout. Such trials start again."""
            now = roster.structure_of[moved[point]]
            return now >= 0 and (not was or self._folder.saved_study[LAYOUTS][was[point]] == layouts[now])

        def weights(name: str) -> list[tuple[tuple[int, ...], np.ndarray]]:
            return [
                ((round, moved[point], seed, int(roster.structure_of[moved[point]])), row)
                for (round, point, seed, _), row in unpack_rows(name, entries)
                if fits(point)
            ]

        states = [
            ((moved[point], seed), row)
            for (point, seed), row in unpack_rows("states", entries)
            if fits(point)
        ]
        kept: dict[str, list[Any]] = {
            "states": states,
            "candidates": weights("candidates"),
            "champion": weights("champion"),
        }
        if more:
            kept["candidates"] += kept["champion"]
        for name, pairs in kept.items():
            new |= pack_rows(name, [label for label, _ in pairs], [row for _, row in pairs])
        return new

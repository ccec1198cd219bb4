"""Running a study from its folder, if it has one, to its result. `sweep` and `tune` share this."""

import contextlib
from collections.abc import Callable
from typing import Any

from gradx.drivers.arguments import require_companion
from gradx.drivers.leaves import digest
from gradx.drivers.progress import keeping_work
from gradx.sweeps.describing import Description
from gradx.sweeps.dimensions import identity
from gradx.sweeps.machines import Machine
from gradx.sweeps.points import Points
from gradx.sweeps.processes import require_agreement
from gradx.sweeps.reporting import TrialReport
from gradx.sweeps.resuming import Checkpoints
from gradx.sweeps.scheduler import Scheduler
from gradx.sweeps.strategies import Population, Round, Strategy, continued, search_rounds
from gradx.sweeps.sweep_result import SweepResult
from gradx.sweeps.trial_table import TrialTable


def run_study(
    points: Points,
    strategy: Strategy,
    description: Description,
    machine: Machine,
    folder: tuple[Any, float | None, bool],
    progress: bool | None,
    callback: Callable[[TrialReport], Any] | None,
) -> SweepResult:
    """`folder` has the arguments `checkpoint_dir`, `checkpoint_seconds` and `resume_anyway`."""
    (path, seconds, anyway), driver = folder, points.study.driver
    if seconds is not None and (path is None or not seconds >= 0):
        raise ValueError("checkpoint_seconds must be at least 0, and needs checkpoint_dir.")
    require_companion("checkpoint_dir", path is not None, resume_anyway=anyway)
    checkpoints = None if path is None else Checkpoints(points, strategy, description, seconds, bool(anyway))
    with machine.entered(), contextlib.ExitStack() as stack:
        require_agreement(driver, lambda: _outline(points, strategy))
        began, tried = checkpoints.open(path, stack) if checkpoints else ([], {})
        points.begin(tried)
        scheduler = Scheduler(points, strategy, _first_table(points, strategy, began))
        if checkpoints:
            scheduler.resume(checkpoints)
        with keeping_work(driver, scheduler.save, scheduler.result):
            scheduler.run(progress, callback)
        return scheduler.result()


def _first_table(points: Points, strategy: Strategy, began: list[Round]) -> TrialTable:
    study, names = points.study, (name for one in points.structures for name in one.traced.layout.names)
    if isinstance(strategy, Population) and any("hyperparams" in name.split("/") for name in names):
        raise ValueError(
            "A population cannot vary values that inject_hyperparams keeps in the optimizer's state. "
            "Pass the plain optimizer."
        )
    if points.is_halved_search:
        rounds = search_rounds(strategy, len(points.space), study.steps)
    else:
        rounds = strategy.rounds(len(points.space) - len(points.invalid), study.steps)
    rounds = continued(began, rounds) if began else rounds
    points.plan(rounds)
    dtype = study.score_dtype
    return TrialTable(rounds, points.cohort(), study.seeds, points.schedule, study.curve_length, dtype)


def _outline(points: Points, strategy: Strategy) -> dict[str, Any]:
    """What the processes of one sweep must agree on."""
    space = points.space
    return points.study.settings() | {
        "strategy": repr(strategy),
        "space": [(name, digest(*map(identity, space[name]))) for name in space.names],
        "searches": [(part.search.describe(), part.search.parallel) for part in space.parts if part.search],
    }

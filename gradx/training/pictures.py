"""The picture of a run: a panel for the loss, and one for each metric."""

from typing import Any

import numpy as np

from gradx.core.extras import require
from gradx.drivers.canvas import RED, literal, scale_for
from gradx.drivers.loop import rise_in

_COLUMNS = 3


def draw(run: Any, training: dict[str, np.ndarray], evaluated: dict[str, np.ndarray], ax: Any) -> Any:
    """Draws curves by step, and by evaluation, that share a panel if they share a name. "loss" comes first."""
    names = list(training | evaluated)
    panels = _new_panels(len(names)) if ax is None else list(np.ravel(ax))
    if len(panels) not in (1, len(names)):
        raise ValueError(
            f"ax must be one axes, for the loss, or one for each of {names}, but has {len(panels)}."
        )
    steps = np.arange(run.first_step, run.step)
    rise = rise_in(training["loss"])
    # Past the ceiling, all that a curve shows is how large floats can be.
    calm = len(steps) if rise is None else rise.past + 1
    for panel, name in zip(panels, names, strict=False):
        shown = []
        if name in training:
            label = "training loss" if name == "loss" else "training"
            panel.plot(steps, training[name], lw=0.8 if len(steps) > 100 else 1.5, label=label)
            shown.append(training[name][:calm])
        if name in evaluated:
            panel.plot(
                run.evaluation_steps, evaluated[name], "o-", ms=3, color="tab:orange", label="evaluation"
            )
            shown.append(evaluated[name][run.evaluation_steps < run.first_step + calm + (rise is None)])
        values = np.concatenate(shown).astype(float)
        if rise and name == "loss":
            values = np.minimum(values, 50 * rise.ceiling)
        panel.set(xlabel="step", ylabel=literal(name), yscale=scale_for(values, 8 if name == "loss" else 300))
        if rise:
            _hold_to(panel, values[np.isfinite(values)])
        _mark(panel, run, None if rise is None else run.first_step + rise.onset, labelled=name == "loss")
        if name == "loss" or len(shown) > 1:
            panel.legend(fontsize="small")
    return panels[0]


def _new_panels(count: int) -> list[Any]:
    columns = 2 if count == 4 else min(count, _COLUMNS)
    rows = -(-count // columns)
    size = None if count == 1 else (4.2 * columns, 3.2 * rows)
    figure = require("matplotlib.pyplot", "plot").figure(figsize=size, layout="constrained")
    first = figure.add_subplot(rows, columns, 1)
    return [first, *(figure.add_subplot(rows, columns, place, sharex=first) for place in range(2, count + 1))]


def _hold_to(panel: Any, values: np.ndarray) -> None:
    if len(values) and (low := values.min()) < (high := values.max()):
        is_log = panel.get_yscale() == "log"
        panel.set_ylim(
            *((low / 1.5, high * 1.5) if is_log else (low - (high - low) / 20, high + (high - low) / 20))
        )


def _mark(panel: Any, run: Any, onset: int | None, labelled: bool) -> None:
    for step, text, style in [
        (run.best_step, "best, at step", {"color": "0.3", "ls": ":"}),
        (onset, "rising from step", {"color": RED, "ls": ":"}),
        (run.diverged_at, "diverged at step", {"color": RED, "ls": "--"}),
    ]:
        if step is not None:
            panel.axvline(step, lw=1, label=f"{text} {step}" if labelled else None, **style)

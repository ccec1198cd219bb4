"""Values and schedules against the step."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from gradx.core.ranges import check_size
from gradx.core.types import Params
from gradx.drivers.canvas import axes, literal
from gradx.plot import style
from gradx.plot.tracks import trajectories


def convergence(
    fn: Callable[[Params], Any],
    optimizers: Any,
    x0: Params | None = None,
    steps: int = 100,
    *,
    minimum: float | None = None,
    ax: Any = None,
) -> Any:
    """Draw the function's value against the step for each optimizer, and return the axes.

    The scale is logarithmic unless some value is negative.

    Args:
        fn: A function of any number of variables.
        optimizers: One, a list, or a dict by label. A `Trajectory`, or a `Solution` that kept its path, may
            stand in for one.
        x0: The start. A standard surface has its own.
        steps: How many steps each optimizer takes.
        minimum: The lowest value. If it is given, the curves show the height above it.
        ax: The axes to draw on. By default, those of a new figure.
    """
    tracks = trajectories(fn, optimizers, x0, steps)
    curves = {name: track.values.astype(float) for name, track in tracks.items()}
    if not curves:
        raise ValueError("plot.convergence needs at least one optimizer.")
    own, ax = ax is None, style.slide(ax)
    if minimum is not None:
        curves = {name: np.maximum(values - minimum, 0) for name, values in curves.items()}
    entries = style.entries_of(ax)
    for (name, values), pen in zip(curves.items(), style.pens(curves, entries), strict=True):
        label, look = style.label(name, tracks[name].diverged), {**pen, "lw": 2}
        ax.plot(values, label=label, **look)
        entries.append((label, look))
    everything, start = np.concatenate(list(curves.values())), max(values[0] for values in curves.values())
    if everything.min() >= 0 and start > 0:
        ax.set_yscale("log")
        # A run that diverges, or falls to underflow, must not flatten the rest.
        low, high = max(everything[everything > 0].min(), 1e-18 * start), min(everything.max(), 1e3 * start)
        ax.set_ylim(low / 2, high * 2)
    elif (fall := start - everything.min()) > 0 and everything.max() > start + fall:
        ax.set_ylim(everything.min() - 0.1 * fall, start + fall)
    ax.set(xlabel="step", ylabel="f" if minimum is None else "f − minimum")
    style.legend(ax, entries, grow=own)
    return ax


def schedules(schedules: Any, steps: int, *, ax: Any = None) -> Any:
    """Draw schedules against the step, and return the axes.

    Args:
        schedules: One, a list, or a dict by label. A number stands for a constant.
        steps: How many steps to draw.
        ax: The axes to draw on. By default, those of a new figure.
    """
    check_size(steps, "plot.schedules: steps")
    if not isinstance(schedules, Mapping):
        listed = schedules if isinstance(schedules, list | tuple) else [schedules]
        names = [getattr(one, "title", None) or getattr(one, "__name__", one) for one in listed]
        schedules = {
            f"{i + 1}: {name}" if len(listed) > 1 else name: listed[i] for i, name in enumerate(names)
        }
    counts, ax = np.unique(np.linspace(0, steps, 4001).astype(np.int32)), axes(ax)
    for name, one in schedules.items():
        try:
            values: Any = jax.vmap(one)(counts) if callable(one) else np.full(len(counts), one, float)
        except jax.errors.JAXTypeError:  # Plain Python, such as `if step < 100`.
            values = [one(count) for count in counts.tolist()]
        ax.plot(counts, values, label=literal(name))
    ax.set(xlabel="step", ylabel="value")
    ax.legend(fontsize="small")
    return ax

"""The history of a run on the host: its means, and where its loss began to blow up or to give back its gains."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from gradx.drivers.loop import History
from gradx.drivers.scoring import weighted_mean

_TIMES_HIGHER = 20
_SPAN, _FEWEST_SPANS = 20, 5


class Batch(NamedTuple):
    """The batch of one step, and a function that says where one of its rows came from."""

    step: int
    arrays: Any
    describe_row: Callable[[int], str]


def joined(stretches: list[History]) -> History:
    def concatenate(*columns: np.ndarray) -> np.ndarray:
        if len({column.shape[1:] for column in columns}) > 1:
            raise ValueError("The metrics of loss_fn change shape with the batch. Return means or sums.")
        return np.concatenate(columns)

    return jax.tree.map(concatenate, *stretches)


def recent_means(stretches: list[History], steps: int) -> History:
    """The weighted means over the last `steps` steps, or over all if there are fewer. Over none, they are NaN."""
    first, count = len(stretches) - 1, len(stretches[-1].losses)
    while count < steps and first > 0:
        first -= 1
        count += len(stretches[first].losses)
    recent = jax.tree.map(lambda column: column[max(0, count - steps) :], joined(stretches[first:]))
    if not len(recent.losses):
        return jax.tree.map(lambda column: np.full(column.shape[1:], np.nan)[()], recent)
    weights = (
        np.ones(len(recent.losses)) if recent.batch_weights is None else recent.batch_weights.astype(float)
    )
    return weighted_mean(recent, weights)


class Rise(NamedTuple):
    """The losses are above `ceiling` from entry `past` to their end, having climbed since entry `onset`."""

    onset: int
    past: int
    ceiling: float


def rise_in(losses: np.ndarray) -> Rise | None:
    """The rise that these losses end in, if they end far above where they began."""
    if len(losses) < 2 or not np.isfinite(losses[[0, -1]]).all():
        return None
    losses = losses.astype(float)
    ceiling = _TIMES_HIGHER * max(abs(losses[0]), abs(np.nanmin(losses)))
    if not 0 < ceiling < losses[-1]:
        return None
    past = int(np.flatnonzero(losses <= ceiling)[-1]) + 1
    onset = int(np.flatnonzero(losses[:past] <= np.nanmedian(losses[:past]))[-1])
    while onset and losses[onset - 1] < losses[onset]:
        onset -= 1
    return Rise(onset, past, ceiling)


def relapse_in(losses: np.ndarray) -> tuple[int, float, float] | None:
    """If the loss fell far and ends most of the way back up: the entry where its mean was lowest, that and the last.

    A network whose units have died ends so, at the loss of a guess, with nothing that is not finite.
    """
    spans = len(losses) // _SPAN
    if spans < _FEWEST_SPANS or not np.isfinite(losses).all():
        return None
    left_out = len(losses) - spans * _SPAN
    table = losses[left_out:].astype(float).reshape(spans, _SPAN)
    means, lowest = table.mean(axis=1), int(table.mean(axis=1).argmin())
    rise, noise = means[-1] - means[lowest], table[[lowest, -1]].std(axis=1).max()
    is_relapse = rise > (losses[0] - means[lowest]) / 2 > 0 and rise > 3 * noise
    return (left_out + lowest * _SPAN + _SPAN // 2, means[lowest], means[-1]) if is_relapse else None

"""Finding where a loss began to blow up, or to give back what it had gained."""

from typing import NamedTuple

import numpy as np

_TIMES_HIGHER = 20
_SPAN, _FEWEST_SPANS = 20, 5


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

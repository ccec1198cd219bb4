"""Finding where a loss began to blow up."""

from typing import NamedTuple

import numpy as np

_TIMES_HIGHER = 20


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

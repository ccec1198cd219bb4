"""A sweep's checkpoint folder. It resumes its own study, or one that adds points, seeds or budget to it."""

import contextlib
from typing import Any

import numpy as np

from gradx.sweeps.points import Points
from gradx.sweeps.strategies import Round, Strategy
from gradx.sweeps.trial_table import TrialTable


class Checkpoints:
    """Every process calls `open` and `restore`, but only process 0 touches the folder."""

    lacks_result = False

    def __init__(self, points: Points, strategy: Strategy, seconds: float | None, anyway: bool) -> None:
        raise NotImplementedError

    def open(self, path: Any, stack: contextlib.ExitStack) -> tuple[list[Round], dict[int, np.ndarray]]:
        raise NotImplementedError

    def restore(self, table: TrialTable) -> dict[str, np.ndarray] | None:
        raise NotImplementedError

    def seconds_left(self) -> float:
        raise NotImplementedError

    def save(self, table: TrialTable, is_finished: bool) -> None:
        raise NotImplementedError

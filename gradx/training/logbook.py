"""The record that a run leaves, stretch by stretch."""

from typing import Any, NamedTuple

import jax
import numpy as np

from gradx.drivers.scoring import Scores


class Log(NamedTuple):
    """What a step leaves, or each of these stacked over steps. `readings` are the optimizer's."""

    losses: Any
    metrics: Any
    readings: dict[str, Any]

    def head(self, steps: int) -> "Log":
        return jax.tree.map(lambda column: column[:steps], self)


def with_readings(metrics: Any, readings: dict[str, Any]) -> Any:
    """Metrics of any other type than a dict keep their structure, and so have no room for the readings."""
    return readings | (metrics or {}) if readings and (metrics is None or type(metrics) is dict) else metrics


class Logbook:
    """Losses, metrics and evaluations from step `first` on."""

    def __init__(self, first: int, log: Log) -> None:
        self.first = first
        self._pieces = [log]
        self._evaluations: dict[int, Scores] = {}

    def add(self, log: Log) -> None:
        self._pieces.append(log)

    def add_evaluation(self, step: int, scores: Scores) -> None:
        self._evaluations[step] = scores

    def evaluation_at(self, step: int) -> Scores | None:
        return self._evaluations.get(step)

    def require_alike(self, scores: Scores) -> None:
        was, now = (
            sorted(one) if isinstance(one, dict) else "one number"
            for one in (next(iter(self._evaluations.values()), scores), scores)
        )
        if was != now:
            raise ValueError(
                f"evaluate returned {now}, but had returned {was}. Return the same scores each time."
            )

    def until(self, step: int, more: dict[int, Scores] | None = None) -> dict[str, Any]:
        """The record up to `step`, with `more` evaluations. After Ctrl-C it may reach further than the params do."""
        self._pieces = [log := _join(self._pieces)]
        evaluations = {at: value for at, value in self._evaluations.items() if at <= step} | (more or {})
        stacked = np.zeros(0, log.losses.dtype)
        if evaluations:
            stacked = jax.tree.map(lambda *values: np.array(values, log.losses.dtype), *evaluations.values())
        return log.head(step - self.first)._asdict() | {
            "evaluations": stacked,
            "evaluation_steps": np.array(list(evaluations), dtype=np.int64),
        }

    def recent_means(self, steps: int) -> Log:
        """The means over the last `steps` steps, or over all if there are fewer."""
        pieces: list[Log] = []
        count = 0
        while count < steps and len(pieces) < len(self._pieces):
            pieces.append(self._pieces[-len(pieces) - 1])
            count += len(pieces[-1].losses)

        def mean(column: np.ndarray) -> Any:
            return column[-steps:].mean(axis=0, dtype=complex if np.iscomplexobj(column) else float)

        return jax.tree.map(mean, _join(pieces[::-1]))


def _join(pieces: list[Log]) -> Log:
    def concatenate(*columns: np.ndarray) -> np.ndarray:
        if len({column.shape[1:] for column in columns}) > 1:
            raise ValueError("The metrics of loss_fn change shape with the batch. Return means or sums.")
        return np.concatenate(columns)

    return jax.tree.map(concatenate, *pieces)

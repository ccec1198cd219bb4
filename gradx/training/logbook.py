"""The record that a run leaves, stretch by stretch."""

from typing import Any

import jax
import numpy as np


class Logbook:
    """Losses, metrics and evaluations from step `first` on."""

    def __init__(self, first: int, losses: np.ndarray, metrics: Any) -> None:
        self.first = first
        self._pieces = [(losses, metrics)]
        self._evaluations: dict[int, float] = {}

    def add(self, losses: np.ndarray, metrics: Any) -> None:
        self._pieces.append((losses, metrics))

    def add_evaluation(self, step: int, value: float) -> None:
        self._evaluations[step] = value

    def evaluation_at(self, step: int) -> float | None:
        return self._evaluations.get(step)

    def until(self, step: int, more: dict[int, float] | None = None) -> dict[str, Any]:
        """The record up to `step`, with `more` evaluations. After Ctrl-C it may reach further than the params do."""
        losses, metrics = _join(self._pieces)
        self._pieces = [(losses, metrics)]
        evaluations = {at: value for at, value in self._evaluations.items() if at <= step} | (more or {})
        return {
            "losses": losses[: step - self.first],
            "metrics": jax.tree.map(lambda column: column[: step - self.first], metrics),
            "evaluations": np.array(list(evaluations.values()), dtype=losses.dtype),
            "evaluation_steps": np.array(list(evaluations), dtype=np.int64),
        }

    def recent_means(self, steps: int) -> tuple[float, Any]:
        pieces: list[tuple[np.ndarray, Any]] = []
        count = 0
        while count < steps:
            pieces.append(self._pieces[-len(pieces) - 1])
            count += len(pieces[-1][0])

        def mean(column: np.ndarray) -> Any:
            return column[-steps:].mean(axis=0, dtype=complex if np.iscomplexobj(column) else float)

        loss, metrics = jax.tree.map(mean, _join(pieces[::-1]))
        return float(loss), metrics


def _join(pieces: list[Any]) -> Any:
    def concatenate(*columns: np.ndarray) -> np.ndarray:
        if len({column.shape[1:] for column in columns}) > 1:
            raise ValueError("The metrics of loss_fn change shape with the batch. Return means or sums.")
        return np.concatenate(columns)

    return jax.tree.map(concatenate, *pieces)

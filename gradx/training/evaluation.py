"""What `fit` does with an evaluation: early stopping, and telling `reduce_on_plateau`."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradx.drivers.models import Weights
from gradx.rules.plateau import ReduceLROnPlateauState, observe
from gradx.training.run import Best


@dataclass(frozen=True)
class EarlyStopping:
    patience: int
    min_delta: float

    @staticmethod
    def start(weights: Weights) -> Best:
        return Best(np.float64(np.inf), np.int32(-1), np.int32(0), *weights, np.float64(np.inf))

    def after(self, best: Best, evaluation: float, step: int, weights: Weights) -> Best:
        """Small gains add up: patience runs out only if they never reach `min_delta` together."""
        best = best._replace(waited=np.int32(best.waited + 1))
        if not math.isfinite(evaluation):
            return best
        if evaluation < best.to_beat - self.min_delta:
            best = best._replace(waited=np.int32(0), to_beat=np.float64(evaluation))
        if evaluation < best.evaluation:
            best = best._replace(evaluation=np.float64(evaluation), step=np.int32(step), **weights._asdict())
        return best

    def is_due(self, best: Best | None) -> bool:
        return best is not None and best.waited >= self.patience


def weights_of(best: Best) -> Weights:
    return Weights(best.params, best.model_state, best.buffers)


def with_evaluation(opt_state: Any, evaluation: float) -> Any:
    """`opt_state`, once each `reduce_on_plateau` in it has seen `evaluation`."""

    def is_plateau(node: Any) -> bool:
        return isinstance(node, ReduceLROnPlateauState)

    return jax.tree.map(
        lambda node: observe(node, evaluation) if is_plateau(node) else node, opt_state, is_leaf=is_plateau
    )

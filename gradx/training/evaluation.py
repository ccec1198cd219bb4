"""Periodic evaluation and early stopping."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradx.training.leaves import Skeleton, Static
from gradx.training.objective import score_of
from gradx.training.run import Best

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class _Scorer:
    def __init__(self, evaluate: Static, skeleton: Skeleton) -> None:
        def score(weights: Any, model_state: Any) -> jax.Array:
            return score_of(evaluate.value, skeleton.fill(weights), model_state)

        self.eager, self.compiled = score, jax.jit(score)


_scorer = functools.lru_cache(maxsize=32)(_Scorer)


class Evaluator:
    """A user's `evaluate`, compiled unless it needs concrete values, as NumPy and `float` do."""

    def __init__(
        self, evaluate: Callable[..., Any], skeleton: Skeleton, params: Any, model_state: Any
    ) -> None:
        scorer = _scorer(Static(evaluate), skeleton)
        self.traceable = True
        try:
            scorer.compiled.eval_shape(params, model_state)
        except _NEEDS_VALUES:
            self.traceable = False
        self.score = scorer.compiled if self.traceable else scorer.eager


@dataclass(frozen=True)
class EarlyStopping:
    patience: int
    min_delta: float

    @staticmethod
    def start(params: Any, model_state: Any) -> Best:
        return Best(np.float64(np.inf), np.int32(-1), np.int32(0), params, model_state)

    def after(self, best: Best, evaluation: float, step: int, weights: Any, model_state: Any) -> Best:
        if not math.isfinite(evaluation):
            return best._replace(waited=np.int32(best.waited + 1))
        waited = np.int32(0 if evaluation < best.evaluation - self.min_delta else best.waited + 1)
        if evaluation < best.evaluation:
            return Best(np.float64(evaluation), np.int32(step), waited, weights, model_state)
        return best._replace(waited=waited)

    def is_due(self, best: Best | None) -> bool:
        return best is not None and best.waited >= self.patience

"""Validation data that needs more than one compiled call: an iterable of batches, and arrays with holes."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from gradx.drivers import scoring
from gradx.drivers.data import rows_in
from gradx.drivers.models import Weights
from gradx.drivers.problem import Problem
from gradx.drivers.scoring import Scores
from gradx.training.diagnosis import describe_hole, filled, not_finite
from gradx.training.stream_loop import ByShape
from gradx.training.streams import own_copy


def on_batches(
    problem: Problem, batches: Iterable[Any], put: Callable[[Any], Any], put_batch: Callable[[Any], Any]
) -> Callable[[Weights, int], Scores]:
    """`Problem.validate` for an iterable."""
    compiled = ByShape(lambda key, *rest: problem.but(key=key).validate_batch(*rest), put)

    def of_batch(weights: Weights, step: int, number: int, batch: Any) -> tuple[Scores, Any]:
        arguments = problem.key, weights, np.int32(step), np.int32(number), put_batch(batch)
        return compiled.at(*arguments)[1](*arguments)

    def checked(weights: Weights, step: int, number: int, batch: Any) -> tuple[Scores, Any]:
        if problem.batch_weight is None and rows_in(batch) is None:
            raise ValueError(
                "A batch of validation must have one number of rows, but its arrays differ in length. "
                "Say what it weighs with batch_weight."
            )
        require_harmless_holes(
            lambda arrays: scoring.zero_if_weightless(*of_batch(weights, step, number, arrays)[::-1]),
            batch,
            lambda row: f"row {row} of batch {number} of validation",
        )
        return of_batch(weights, step, number, batch)

    def validate(weights: Weights, step: int) -> Scores:
        results = [checked(weights, step, number, own_copy(batch)) for number, batch in enumerate(batches)]
        if not results:
            raise ValueError("validation yielded no batch. Pass arrays, or a loader that can be read again.")
        return scoring.weighted_mean(*jax.tree.map(lambda *values: np.array(values, float), *results))

    return validate


def require_harmless_holes(
    score: Callable[[Any], Scores], arrays: Any, describe_row: Callable[[int], str]
) -> None:
    """A loss may mask its missing values, so they are refused only if filling them in cures a score."""
    if not not_finite(arrays):
        return
    spoiled = not_finite(score(arrays))
    if spoiled and set(spoiled) - set(not_finite(score(jax.tree.map(filled, arrays)))):
        raise ValueError(
            f"The validation score is not finite. {describe_hole(arrays, describe_row, 'validation')}"
        )

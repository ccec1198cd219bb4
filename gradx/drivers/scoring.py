"""Judging a model: by its loss on validation data, by the user's `evaluate`, or both; and which number counts."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.drivers.leaves import leaf_name
from gradx.drivers.models import Weights
from gradx.drivers.objective import Objective, at_least_float32, real_scalar

# One number, or several by name.
Scores: TypeAlias = Any
_VALIDATION_STREAM = 0x7A11DA7E


@dataclasses.dataclass(frozen=True)
class Goal:
    """Which of the scores says how good a model is, and which way is better."""

    monitor: str | None = None
    maximize: bool = False

    @classmethod
    def of(cls, monitor: Any, maximize: Any, has_evaluate: bool) -> "Goal":
        if not isinstance(monitor, str | None):
            raise TypeError(f"monitor must be the name of a score, such as 'accuracy', but is {monitor!r}.")
        if not isinstance(maximize, bool | np.bool_ | None):
            raise TypeError(f"maximize must be True or False, but is {maximize!r}.")
        if maximize and not has_evaluate and monitor in (None, "loss"):
            raise ValueError(
                "maximize would prefer the highest loss. Pass evaluate, or name a metric in monitor."
            )
        return cls(monitor, bool(maximize))

    @property
    def sign(self) -> int:
        """The factor that makes lower better."""
        return -1 if self.maximize else 1

    def watched(self, scores: Scores) -> Any:
        """The score that counts, or None if there are several and nothing says which."""
        if not isinstance(scores, dict):
            if self.monitor not in (None, "loss"):
                raise ValueError(
                    f"monitor is {self.monitor!r}, but there is one score, which has no name. Return a dict from "
                    "evaluate, or metrics from loss_fn with has_aux=True, or leave monitor out."
                )
            return scores
        if self.monitor is None:
            return (
                next(iter(scores.values()))
                if len(scores) == 1
                else None
                if self.maximize
                else scores.get("loss")
            )
        if self.monitor not in scores:
            raise ValueError(
                f"monitor is {self.monitor!r}, but the scores are {list(scores)}. Name one of those."
            )
        return scores[self.monitor]

    def required(self, scores: Scores) -> Any:
        """The score that counts."""
        if (score := self.watched(scores)) is None:
            raise ValueError(
                f"There are several scores, {list(scores)}. Name the one to go by in monitor, "
                "and pass maximize=True if higher is better."
            )
        return score


def checked(result: Any) -> Scores:
    """What `evaluate` returned, as a number or a flat dict of them."""
    if not isinstance(result, Mapping):
        return _number("evaluate", result, " For several scores, return a dict.")
    scores: dict[str, Any] = {}
    for name, value in result.items():
        inner = (
            checked(value) if isinstance(value, Mapping) else {"": _number(f"For {name!r}, evaluate", value)}
        )
        scores |= {f"{name}/{part}" if part else str(name): score for part, score in inner.items()}
    if not scores:
        raise ValueError("evaluate returned an empty dict. Return at least one score.")
    return scores


def _number(name: str, value: Any, hint: str = "") -> Any:
    return real_scalar(name, value, hint, kind=jnp.number)


def joined(validated: Scores | None, evaluated: Scores | None) -> Scores:
    """The scores of the validation data and of `evaluate`, of which one may be missing."""
    if validated is None or evaluated is None:
        return evaluated if validated is None else validated
    first = validated if isinstance(validated, dict) else {"loss": validated}
    second = evaluated if isinstance(evaluated, dict) else {"evaluation": evaluated}
    if shared := sorted(first.keys() & second.keys()):
        raise ValueError(
            f"Both validation and evaluate give a score named {shared[0]!r}. Rename that of evaluate."
        )
    return first | second


def on_batch(objective: Objective, weights: Weights, batch: Any, key: Array, index: Any) -> Scores:
    """The loss, or with `has_aux` a dict of it and of the metrics that are real numbers."""
    loss, (metrics, _) = objective(weights, batch, key, index)
    if not objective.has_aux:
        return at_least_float32(loss)
    scores = {"loss": loss}
    for path, value in jax.tree.leaves_with_path(metrics):
        if not np.ndim(value) and not jnp.iscomplexobj(value):
            name = leaf_name(path) or "metrics"
            scores[f"metrics/{name}" if name in scores else name] = value
    return jax.tree.map(at_least_float32, scores)


def on_held_out_batch(objective: Objective, weights: Weights, key: Array, number: Any, batch: Any) -> Scores:
    """`on_batch` in inference mode, with the same random numbers at every evaluation."""
    objective = dataclasses.replace(objective, inference=True)
    return on_batch(objective, weights, batch, jax.random.fold_in(key, _VALIDATION_STREAM), number)


def on_all_rows(
    objective: Objective, weights: Weights, key: Array, arrays: Any, batch_size: int | None
) -> Scores:
    """The mean over every row. The last batch is as short as it has to be, and weighs that much less."""
    rows = len(jax.tree.leaves(arrays)[0])
    size = min(batch_size or rows, rows)

    def share(number: Any, length: int = size) -> Scores:
        batch = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, number * size, length), arrays)
        scores = on_held_out_batch(objective, weights, key, number, batch)
        return jax.tree.map(lambda score: score * (length / rows), scores)

    whole, left = divmod(rows, size)
    # Under `grad`, each batch is computed again rather than all of them kept.
    each = jax.checkpoint(lambda number: share(number), prevent_cse=False)
    total = (
        share(0) if whole == 1 else jax.tree.map(jnp.sum, jax.lax.map(each, np.arange(whole, dtype=np.int32)))
    )
    return jax.tree.map(jnp.add, total, share(whole, left)) if left else total

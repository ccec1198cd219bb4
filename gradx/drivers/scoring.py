"""Scores: their forms, their means, when they are taken, and which of them counts."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.drivers.arguments import describe, real_scalar
from gradx.drivers.leaves import at_least_float32, is_trainable, leaf_name

# One number, or several scores by name, of which those that are not monitored may be arrays.
Scores: TypeAlias = Any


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

    def cost(self, score: Any) -> Any:
        """The score, negated if need be so that lower is better. Every comparison is of costs."""
        return -score if self.maximize else score

    def score(self, cost: Any) -> Any:
        """Undoes `cost`."""
        return self.cost(cost)

    def name_in(self, scores: dict[str, Any]) -> str | None:
        """The name of the score that counts, or None if there are several and nothing says which."""
        numbers = [name for name, score in scores.items() if not np.ndim(score)]
        if self.monitor in numbers:
            return self.monitor
        if self.monitor in scores:
            raise ValueError(
                f"monitor is {self.monitor!r}, which is an array of shape {np.shape(scores[self.monitor])}. "
                "Name a score that is one number."
            )
        if self.monitor is not None:
            raise ValueError(
                f"monitor is {self.monitor!r}, but the scores are {list(scores)}. Name one of those."
            )
        if len(numbers) == 1:
            return numbers[0]
        return "loss" if "loss" in numbers and not self.maximize else None

    def watched(self, scores: Scores) -> Any:
        """The score that counts, or None if there are several and nothing says which."""
        if isinstance(scores, dict):
            name = self.name_in(scores)
            return None if name is None else scores[name]
        if self.monitor not in (None, "loss"):
            raise ValueError(
                f"monitor is {self.monitor!r}, but there is one score, which has no name. Return a dict from "
                "evaluate, or metrics from loss_fn with has_aux=True, or leave monitor out."
            )
        return scores

    def required_name(self, scores: dict[str, Any]) -> str:
        if (name := self.name_in(scores)) is None:
            raise ValueError(
                f"There are several scores, {list(scores)}. Name the one to go by in monitor, "
                "and pass maximize=True if higher is better."
            )
        return name

    def required(self, scores: Scores) -> Any:
        """The score that counts."""
        return scores[self.required_name(scores)] if isinstance(scores, dict) else self.watched(scores)


def next_evaluation(step: int, every: int | None, listed: Sequence[int]) -> float:
    """The first step from `step` on that is on the schedule, or infinity. Step 0 is only if it is `listed`."""
    steps = [one for one in listed if one >= step]
    if every:
        steps.append(max(every, step + -step % every))
    return min(steps, default=math.inf)


def evaluation_steps(first: int, last: int, every: int | None, listed: Sequence[int]) -> list[int]:
    """The schedule of a run. If it continues another, that one has evaluated its `first` step."""
    steps = []
    step = first + 1 if first else 0
    while (due := next_evaluation(step, every, listed)) <= last:
        steps.append(int(due))
        step = int(due) + 1
    return steps


def parts_of(result: Any, has_aux: bool, has_state: bool) -> tuple[Array, Any, Any]:
    """What a loss returned, as the loss, its metrics and its model state."""
    names = ["loss"]
    if has_aux:
        names.append("metrics")
    if has_state:
        names.append("model_state")
    if len(names) == 1:
        result = [result]
    elif not isinstance(result, tuple | list) or len(result) != len(names):
        raise TypeError(
            f"With these has_aux and model_state options, loss_fn must return ({', '.join(names)}), "
            f"but it returned {describe(result)}."
        )
    parts = dict(zip(names, result, strict=True))
    hint = " To return metrics beside it, pass has_aux=True." if isinstance(parts["loss"], tuple) else ""
    return real_scalar("loss_fn", parts["loss"], hint), parts.get("metrics"), parts.get("model_state")


def of_loss(loss: Array, metrics: Any, with_metrics: bool) -> Scores:
    """The loss alone, or a dict of it and of the metrics that are real numbers."""
    if not with_metrics:
        return at_least_float32(loss)
    scores = {"loss": loss}
    for path, value in jax.tree.leaves_with_path(metrics):
        if not np.ndim(value) and not jnp.iscomplexobj(value):
            name = leaf_name(path) or "metrics"
            _add(scores, "metrics/loss" if name == "loss" else name, value, "The metrics of loss_fn have")
    return jax.tree.map(at_least_float32, scores)


def checked(result: Any, source: str = "evaluate") -> Scores:
    """What the function of that name returned, as a number or a flat dict of numbers and arrays."""
    if not isinstance(result, Mapping):
        return real_scalar(source, result, " For several scores, return a dict.", kind=jnp.number)
    scores: dict[str, Any] = {}
    for name, value in result.items():
        if isinstance(value, Mapping):
            named = {f"{name}/{part}": score for part, score in checked(value, source).items()}
        else:
            named = {str(name): _real_array(name, value, source)}
        for full_name, score in named.items():
            _add(scores, full_name, score, f"{source} returned")
    if not scores:
        raise ValueError(f"{source} returned an empty dict. Return at least one score.")
    return scores


def _add(scores: dict[str, Any], name: str, value: Any, source: str) -> None:
    if name in scores:
        raise ValueError(
            f"{source} two scores named {name!r}, since nested names are joined by a slash. Rename one."
        )
    scores[name] = value


def _real_array(name: str, value: Any, source: str) -> Any:
    is_list = isinstance(value, list) and all(isinstance(one, int | float | np.number) for one in value)
    if hasattr(value, "__array__") or isinstance(value, int | float) or is_list:
        array = value if isinstance(value, Array) else np.asarray(value)
        if jnp.isdtype(array.dtype, ("bool", "integral", "real floating")):
            return array
    raise TypeError(
        f"For {name!r}, {source} must return a real number or an array of them, but it returned {describe(value)}."
    )


def joined(validated: Scores | None, evaluated: Scores) -> Scores:
    """The scores of the validation data, if there are any, and those of `evaluate`."""
    if validated is None:
        return evaluated
    first = validated if isinstance(validated, dict) else {"loss": validated}
    second = evaluated if isinstance(evaluated, dict) else {"evaluation": evaluated}
    if shared := sorted(first.keys() & second.keys()):
        raise ValueError(
            f"Both validation and evaluate give a score named {shared[0]!r}. Rename that of evaluate."
        )
    return first | second


def require_alike(scores: Scores, earlier: Scores) -> None:
    def outline(one: Scores) -> Any:
        if not isinstance(one, dict):
            return "one number"
        return [f"{name}{list(np.shape(one[name])) or ''}" for name in sorted(one)]

    if outline(scores) != outline(earlier):
        raise ValueError(
            f"evaluate returned {outline(scores)}, but had returned {outline(earlier)}. "
            "Return the same scores each time."
        )


def zero_if_weightless(weight: Array, tree: Any) -> Any:
    """A batch of nothing but padding has a mean of 0 / 0, and must add nothing."""
    return jax.tree.map(lambda leaf: jnp.where(weight == 0, 0, leaf) if is_trainable(leaf) else leaf, tree)


def weighted_mean(columns: Any, weights: Any) -> Any:
    """The mean of each column along its first axis, in NumPy or in JAX as `weights` are."""
    xp = jnp if isinstance(weights, Array) else np

    def mean(column: Any) -> Any:
        shares = (weights / weights.sum()).reshape(-1, *[1] * (column.ndim - 1))
        return (xp.where(shares == 0, 0, column) * shares).sum(axis=0)

    with np.errstate(invalid="ignore"):
        return jax.tree.map(mean, columns)


def mean_over_rows(
    score: Callable[[Any, Any], tuple[Scores, Any]], arrays: Any, batch_size: int | None
) -> Scores:
    """The weighted mean of `score(number, batch)` over consecutive batches, inside a traced function."""
    rows = len(jax.tree.leaves(arrays)[0])
    size = min(batch_size or rows, rows)

    def of_batch(number: Any, length: int = size) -> tuple[Scores, Any]:
        return score(
            number,
            jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, number * size, length), arrays),
        )

    whole, left = divmod(rows, size)
    if size == rows:
        return score(0, arrays)[0]
    # Under `grad`, each batch is computed again rather than all of them kept.
    recomputed = jax.checkpoint(lambda number: of_batch(number), prevent_cse=False)
    columns = jax.lax.map(recomputed, np.arange(whole, dtype=np.int32))
    if left:
        columns = jax.tree.map(jnp.append, columns, of_batch(whole, left))
    return weighted_mean(*columns)

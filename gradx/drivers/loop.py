"""The state and the history of a training run, the compiled loop that advances them, and the tests for going wrong.

With traced bounds, one program serves every stretch of a run. With fixed ones and no log, it has a gradient.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core.ranges import is_traced
from gradx.drivers.leaves import all_finite, is_trainable, keep_dtype
from gradx.drivers.models import Weights
from gradx.drivers.scoring import weighted_mean

Ending = Literal[
    "finished", "stopped early", "diverged", "all skipped", "out of data", "interrupted", "failed"
]
ENDINGS: tuple[Ending, ...] = get_args(Ending)
# Compiled code has no text, so there a status is its place in `ENDINGS`.
FINISHED, STOPPED_EARLY, DIVERGED, ALL_SKIPPED, OUT_OF_DATA, INTERRUPTED, FAILED = range(len(ENDINGS))

_BLOCK = 16
_TIMES_HIGHER = 20
_SPAN, _FEWEST_SPANS = 20, 5


class Best(NamedTuple):
    """The best evaluation so far, which early stopping keeps. `to_beat` is the last that counted as a gain."""

    evaluation: Any
    step: Any
    waited: Any
    params: Any
    model_state: Any
    buffers: Any = None
    to_beat: Any = None

    @property
    def weights(self) -> Weights:
        return Weights(self.params, self.model_state, self.buffers)


class TrainState(NamedTuple):
    """Everything that training changes.

    Attributes:
        step: The number of steps taken.
        best: With `patience`, the best evaluation so far. Its `step` is -1 until there is one.
        saw_finite_loss: If the optimizer survives bad steps, whether any loss has been finite. Otherwise None,
            and a loss that is not finite ends the run.
    """

    step: Any
    weights: Weights
    opt_state: Any
    best: Best | None = None
    saw_finite_loss: Any = None

    def without_classes(self) -> "TrainState":
        """The same leaves in the same order, in plain lists, so that no class of the user's keys a cache."""
        weights = Weights._make(map(jax.tree.leaves, self.weights))
        return self._replace(weights=weights, opt_state=jax.tree.leaves(self.opt_state))


class History(NamedTuple):
    """What one step records, or each of these stacked over steps.

    Attributes:
        readings: What the optimizer shows, such as its learning rate.
        batch_weights: The weight of each batch in a mean, or None if all weigh the same.
    """

    losses: Any
    metrics: Any
    readings: dict[str, Any]
    batch_weights: Any = None

    def head(self, steps: int) -> "History":
        return jax.tree.map(lambda column: column[:steps], self)


def joined(stretches: list[History]) -> History:
    def concatenate(*columns: np.ndarray) -> np.ndarray:
        if len({column.shape[1:] for column in columns}) > 1:
            raise ValueError("The metrics of loss_fn change shape with the batch. Return means or sums.")
        return np.concatenate(columns)

    return jax.tree.map(concatenate, *stretches)


def recent_means(stretches: list[History], steps: int) -> History:
    """The weighted means over the last `steps` steps, or over all if there are fewer. Over none, they are NaN."""
    first, count = len(stretches) - 1, len(stretches[-1].losses)
    while count < steps and first > 0:
        first -= 1
        count += len(stretches[first].losses)
    recent = jax.tree.map(lambda column: column[max(0, count - steps) :], joined(stretches[first:]))
    if not len(recent.losses):
        return jax.tree.map(lambda column: np.full(column.shape[1:], np.nan)[()], recent)
    weights = (
        np.ones(len(recent.losses)) if recent.batch_weights is None else recent.batch_weights.astype(float)
    )
    return weighted_mean(recent, weights)


def take_steps(
    step: Callable[[TrainState], tuple[TrainState, Any]],
    state: TrainState,
    steps: Any,
    log: Any = None,
    origin: Any = 0,
    stride: Any = None,
    in_blocks: bool = False,
) -> tuple[TrainState, Any]:
    """Runs `state, record = step(state)` this many times, and returns the state and the log.

    Each row of `log` holds one record, or gathers the mean of `stride` of them. Its first row begins at step `origin`.
    Without a `log`, `steps` must be known, and the records come back stacked.

    An accelerator asks the host whether to go on after each turn of a loop, unless it knows the number of turns. So
    it should run `in_blocks` of a fixed length.
    """

    def turn(carry: TrainState, index: Array) -> tuple[TrainState, Any]:
        moved, record = step(carry._replace(step=index))
        return moved._replace(step=None), record

    def logged_turn(index: Array, loop: tuple[TrainState, Any]) -> tuple[TrainState, Any]:
        carry, record = turn(loop[0], index)
        row: Any = {
            "index": index - origin if stride is None else jax.lax.div(index - origin, stride),
            "axis": 0,
            "allow_negative_indices": False,
        }

        def write(column: Array, value: Array) -> Array:
            value = value.astype(column.dtype)
            if stride is not None:
                share = value / stride.astype(column.dtype)
                value = jax.lax.dynamic_index_in_dim(column, keepdims=False, **row) + share
            return jax.lax.dynamic_update_index_in_dim(column, value, **row)

        return carry, jax.tree.map(write, loop[1], record)

    def block(number: Array, loop: tuple[TrainState, Any]) -> tuple[TrainState, Any]:
        first = state.step + number * _BLOCK
        return jax.lax.fori_loop(
            np.int32(0), np.int32(_BLOCK), lambda offset, loop: logged_turn(first + offset, loop), loop
        )

    # The loop counts the steps itself, and no step reads the best weights.
    carry, start, stop = state._replace(step=None, best=None), state.step, state.step + steps
    if log is None:
        carry, log = jax.lax.scan(turn, carry, start + np.arange(steps, dtype=np.int32))
    else:
        if in_blocks:
            blocks = steps // _BLOCK
            carry, log = jax.lax.fori_loop(np.int32(0), blocks, block, (carry, log))
            start = start + blocks * _BLOCK
        carry, log = jax.lax.fori_loop(start, stop, logged_turn, (carry, log))
    return carry._replace(step=stop, best=state.best), log


def has_diverged(before: TrainState, after: TrainState, losses: Any) -> Array:
    """Whether the steps between two states, which had these losses, went non-finite.

    It is asked once a stretch, since a check inside each step would slow a small model down.
    """
    watched = [
        after.weights.params,
        losses if after.saw_finite_loss is None else None,
        new_statistics(before.weights, after.weights),
    ]
    return ~all_finite(watched)


def new_statistics(before: Weights, after: Weights) -> dict[str, Any]:
    """The later statistics, with zeros for those that were not finite before, as a running minimum may begin."""

    def if_was_finite(old: Array, new: Array) -> Array | None:
        if not is_trainable(new):
            return None
        numbers: Any = np if isinstance(old, np.ndarray) and isinstance(new, np.ndarray) else jnp
        return numbers.where(numbers.isfinite(old), new, numbers.zeros((), new.dtype))

    old, new = ({"model_state": one.model_state, "model": one.buffers} for one in (before, after))
    return jax.tree.map(if_was_finite, old, new)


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


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two trees. A condition that is known costs no array operation."""
    if not is_traced(condition):
        return if_true if condition else if_false

    def select(first: Any, second: Any) -> Any:
        if first is second:
            return first
        second = jnp.asarray(second)
        return jax.lax.select(condition, keep_dtype(first, second), second)

    return jax.tree.map(select, if_true, if_false)

"""Why a run failed: a row of the data, a rise in the loss, a leaf's gradient or a stage of the optimizer.

Nothing is checked while a run is well. These functions take the failed step again, piece by piece.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import Context, boundary, precision
from gradx.core.norms import global_norm
from gradx.core.ranges import is_traced
from gradx.drivers import compiling
from gradx.drivers.leaves import is_trainable, leaf_name
from gradx.drivers.loop import DIVERGED, History, TrainState, new_statistics, relapse_in, rise_in
from gradx.drivers.problem import Problem
from gradx.drivers.readings import RATE

_MOST_NAMED, _MOST_ROWS, _SUDDEN = 3, 2**16, 1000
_NEGLIGIBLE = 1e-7
_LOWER_THE_RATE = "Lower the learning rate, or clip gradients."


class Batch(NamedTuple):
    """The batch of one step, and a function that says where one of its rows came from."""

    step: int
    arrays: Any
    describe_row: Callable[[int], str]


BatchAt = Callable[[int], Batch | None]


def of_a_failure(
    problem: Problem, first: TrainState, last: TrainState, history: History, batch_at: BatchAt, status: int
) -> str | None:
    """Why the step after `last` diverged, or why all steps up to it were skipped."""
    if (batch := batch_at(last.step if status == DIVERGED else last.step - 1)) is None:
        return None
    first = last if last.step == first.step else first
    return _Failure(problem, first, last, batch, history, batch_at).explained(status == DIVERGED)


def of_a_rise(
    problem: Problem, first: TrainState, last: TrainState, history: History, batch_at: BatchAt
) -> str | None:
    """What is wrong with a run that stayed finite, if anything is. One high loss at the end is no rise."""
    losses = history.losses
    if (rise := rise_in(losses)) and rise.past < len(losses) - 1:
        return _rose(history, first.step, rise.onset, losses[rise.onset], losses[-1])
    if (relapse := relapse_in(losses)) is None:
        return None
    # The loss of a game, such as a GAN's, comes back up when all is well. So the rate is blamed only on evidence.
    rate = history.readings.get(RATE)
    has_grown = rate is not None and rate[relapse[0] :].max() > 2 * rate[relapse[0]]
    batch = batch_at(last.step - 1)
    if has_grown or (batch and _Failure(problem, first, last, batch, history, batch_at).has_died()):
        return _rose(history, first.step, *relapse)
    return None


@dataclasses.dataclass(frozen=True)
class _Failure:
    """A step that failed from `state`, in a run that began from `first` and has this `history` up to it."""

    problem: Problem
    first: TrainState
    state: TrainState
    batch: Batch
    history: History
    batch_at: BatchAt

    def has_died(self) -> bool:
        """Whether most of the entries that had a gradient at the first params have none now."""
        with contextlib.suppress(Exception):  # As below.
            before, after = (
                np.concatenate(
                    [
                        np.abs(leaf).ravel()
                        for leaf in jax.tree.leaves(self._gradient(state, self.batch.arrays)[1])
                    ]
                )
                for state in (self.first, self.state)
            )
            floor = _NEGLIGIBLE * float(before.max())
            return (after > floor).sum() < (before > floor).sum() / 2
        return False

    def explained(self, has_diverged: bool) -> str | None:
        looks = (
            self._first_params,
            self._holes,
            self._statistics,
            self._rise,
            self._loss_or_gradient,
            self._stage,
        )
        for look in looks:
            # The run's result matters more than its explanation, and these call the user's code in new ways.
            with contextlib.suppress(Exception), jax.debug_nans(False), jax.debug_infs(False):
                if text := look():
                    return text
        return f"Its loss or its params were not finite. {_LOWER_THE_RATE}" if has_diverged else None

    def _first_params(self) -> str | None:
        names = not_finite(self.first.weights.params)
        return f"The first params are not finite{_at(names)}. Check how they were made." if names else None

    def _holes(self) -> str | None:
        """A loss may mask its missing values, so they are the cause only if filling them in cures the step."""
        arrays = self.batch.arrays
        if not not_finite(arrays) or not_finite(self._gradient(self.state, jax.tree.map(filled, arrays))):
            return None
        return describe_hole(arrays, self.batch.describe_row, f"the batch of step {self.batch.step}")

    def _statistics(self) -> str | None:
        """They are the cause only if the loss is not."""

        def new(state: TrainState, arrays: Any) -> Any:
            loss, (_, after) = self.problem.loss(state.weights, arrays, state.step)
            return loss, new_statistics(state.weights, after)

        if not jax.tree.leaves(self.state.weights[1:]) or rise_in(self.history.losses):
            return None
        loss, statistics = _once(new, self._at_the_step(self.state), self.batch.arrays)
        if np.isfinite(loss) and (names := not_finite(statistics)):
            return (
                f"The loss is finite, but a statistic is not{_at(names)}. Check how it is updated, and that its "
                "type is wide enough."
            )
        return None

    def _rise(self) -> str | None:
        losses = self.history.losses.astype(float)
        if (rise := rise_in(losses)) is None:
            if len(losses) > 1 and losses[-1] < -1e6 * max(abs(losses[0]), 1):
                return f"The loss fell without bound, to {losses[-1]:.3g}. Check its sign, and that it has a minimum."
            return None
        start = self.batch.step - len(losses)
        if losses[rise.past] > _SUDDEN * np.abs(losses[[0, rise.past - 1]]).max():
            # An outlier shows in the loss of its own step, or through its gradient in that of the next.
            for batch in filter(None, map(self.batch_at, (start + rise.past - 1, start + rise.past))):
                with contextlib.suppress(Exception):
                    sizes = self._each_row(self.first, batch)
                    if sizes.max() > _SUDDEN * np.quantile(sizes, 0.75, method="lower") > 0:
                        return (
                            f"The loss leapt to {losses[rise.past]:.3g} at step {start + rise.past}, on "
                            f"{batch.describe_row(int(sizes.argmax()))}. "
                            "Check that row for an outlier, or clip gradients."
                        )
        return _rose(self.history, start, rise.onset, losses[rise.onset], losses[-1])

    def _loss_or_gradient(self) -> str | None:
        loss, grads = self._gradient(self.state, self.batch.arrays)
        if np.isfinite(loss) and not not_finite(grads):
            return None
        culprit = ""
        with contextlib.suppress(Exception):
            failing = np.flatnonzero(~np.isfinite(self._each_row(self.state, self.batch)))
            if 0 < len(failing) < len(jax.tree.leaves(self.batch.arrays)[0]):
                others = f" and {len(failing) - 1} more of its batch" * (len(failing) > 1)
                culprit = f" It comes from {self.batch.describe_row(failing[0])}{others}."
        if np.isfinite(loss):
            return (
                f"The loss is finite, but its gradient is not{_at(not_finite(grads))}.{culprit} Look for a root, "
                "a norm or a logarithm at zero, also on the unused side of a jnp.where."
            )
        if self.state is not self.first and np.isfinite(self._gradient(self.first, self.batch.arrays)[0]):
            named = jax.tree.leaves_with_path(self.state.weights.params)
            size, name = max(
                (float(np.abs(x).max(initial=0)), leaf_name(p)) for p, x in named if is_trainable(x)
            )
            return (
                f"The loss is {float(loss)} on a batch where it was finite at the first params.{culprit} The params "
                f"have moved to where it overflows or is undefined: the largest is {size:.3g}{_at([name])}. "
                f"{_LOWER_THE_RATE}"
            )
        return (
            f"The loss is {float(loss)} on this batch, even at the first params.{culprit} Look for a logarithm of "
            "zero, a division by zero or a label out of range."
        )

    def _stage(self) -> str | None:
        problem, state = self.problem, self._at_the_step(self.state)
        record, after, grads, extra = problem.optimizer_inputs(state, self.batch.arrays)
        found: list[str] = []
        with boundary.lenient_promotion():
            ctx = boundary.open_params(state.weights.params, state.opt_state)
            leaves = [
                None if grad is None else precision.widen(grad)
                for grad in ctx.select(ctx.layout.align(grads, ""))
            ]
            problem.tx.pipeline.step(
                leaves, state.opt_state, _Watching(**vars(ctx.but(extra=extra)), found=found)
            )
        if found:
            loss = float(record.losses)
            return f"The loss, {loss:.3g}, and its gradient are finite, but {found[0]}. Check its arguments."
        moved = problem.update(state, record, after, grads, extra)[0]
        if names := not_finite(moved.weights.params):
            return f"The update is finite, but adding it overflows the params{_at(names)}. {_LOWER_THE_RATE}"
        return None

    def _at_the_step(self, state: TrainState) -> TrainState:
        return state._replace(step=np.int32(self.batch.step), best=None)

    def _gradient(self, state: TrainState, arrays: Any) -> Any:
        return _once(self._loss_and_gradient, self._at_the_step(state), arrays)

    def _loss_and_gradient(self, state: TrainState, arrays: Any) -> Any:
        (loss, _), grads = self.problem.gradient(state, arrays)
        return loss, jax.tree.map(lambda grad: grad if is_trainable(grad) else None, grads)

    def _each_row(self, state: TrainState, batch: Batch) -> np.ndarray:
        """The norm of each row's own loss and gradient together."""

        def rows(state: TrainState, arrays: Any) -> Any:
            def one(row: Any) -> Any:
                results = self._loss_and_gradient(state, jax.tree.map(lambda leaf: leaf[None], row))
                return global_norm(list(map(precision.widen, jax.tree.leaves(results))))

            return jax.lax.map(one, jax.tree.map(lambda leaf: leaf[:_MOST_ROWS], arrays))

        return _once(rows, self._at_the_step(state), batch.arrays)


def describe_hole(arrays: Any, describe_row: Callable[[int], str], whole: str) -> str:
    """Where the first NaN or infinity is."""
    path, leaf = next(pair for pair in jax.tree.leaves_with_path(arrays) if not_finite(pair[1]))
    index = tuple(np.argwhere(~np.isfinite(leaf))[0].tolist())
    places = [describe_row(index[0]) if index else whole]
    if path:
        places.append(f"in the array {leaf_name(path)!r}")
    if len(index) > 1:
        places.append(f"at index {index[1] if len(index) == 2 else index[1:]}")
    value = abs(leaf[index]) if np.iscomplexobj(leaf) else leaf[index]
    return f"There is a {float(value)} in {', '.join(places)}. Drop such rows, or fill them in."


def _rose(history: History, first_step: int, onset: int, low: float, high: float) -> str:
    rate = history.readings.get(RATE)
    at_rate = "" if rate is None else f", where the learning rate was {rate[onset]:.3g},"
    return (
        f"The loss rose from {low:.3g} at step {first_step + onset}{at_rate} to {high:.3g}. {_LOWER_THE_RATE}"
    )


@dataclasses.dataclass(frozen=True)
class _Watching(Context):
    """Notes each stage that makes finite updates non-finite. A wrapper ends after what it holds, so comes later."""

    found: list[str] = dataclasses.field(default_factory=list)

    def stand_in(self, stage: Any) -> Any:
        return _Watched(stage, self.found)


class _Watched(NamedTuple):
    stage: Any
    found: list[str]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stage, name)

    def step(self, updates: Any, slots: Any, ctx: Context) -> Any:
        results, slots = self.stage.step(updates, slots, ctx)
        was_well = not is_traced(updates, results) and not not_finite(updates)
        if was_well and (names := not_finite(ctx.layout.bare(results))):
            title = self.stage.title if self.stage.name != "custom" else repr(self.stage)
            self.found.append(f"the optimizer's stage {title} gives an update that is not{_at(names)}")
        return results, slots


def _once(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.device_get(compiling.briefly(function, *arguments)(*arguments))


def not_finite(tree: Any) -> list[str]:
    pairs = jax.tree.leaves_with_path(tree)
    return [leaf_name(path) for path, leaf in pairs if is_trainable(leaf) and not np.isfinite(leaf).all()]


def filled(leaf: Any) -> Any:
    if not is_trainable(leaf):
        return leaf
    finite = np.isfinite(leaf)
    return np.where(finite, leaf, np.asarray(leaf)[finite][0] if finite.any() else jnp.ones((), leaf.dtype))


def _at(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more leaves" * (len(names) > _MOST_NAMED)
    return f" at {', '.join(map(repr, names[:_MOST_NAMED]))}{more}" if any(names) else ""

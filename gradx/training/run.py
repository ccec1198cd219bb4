"""What `fit` returns and reports."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.extras import require
from gradx.core.ranges import is_traced
from gradx.drivers.leaves import leaf_name
from gradx.drivers.loop import DIVERGED, ENDINGS, Best, History, TrainState
from gradx.drivers.models import Weights, fresh
from gradx.drivers.problem import Problem
from gradx.drivers.scoring import Goal
from gradx.training import pictures


class FitState(NamedTuple):
    """All that `fit` needs, beside the params, to carry on.

    Attributes:
        step: The number of steps taken, which decides the next batch and the next key.
        opt_state: The optimizer's state.
        model_state: The model state as training left it, if there is one.
        best: With `patience`, the best evaluation so far, its weights, and how long the run has waited.
    """

    step: Any
    opt_state: Any
    model_state: Any = None
    best: Best | None = None

    @staticmethod
    def of(state: TrainState) -> "FitState":
        step = np.int32(state.step) if isinstance(state.step, int) else state.step
        return FitState(step, state.opt_state, fresh(state.weights.model_state), state.best)


class Report(NamedTuple):
    """What a callback of `fit` receives.

    Attributes:
        step: The number of steps taken.
        loss: The mean loss over the steps since the last report, with each batch weighed by its weight.
        metrics: The mean over those steps of each of `Run.metrics`.
        evaluation: The score, or the dict of scores, at this step, or `None` if no evaluation was due.
        params: The current params, or the whole model.
        state: With `params`, the point to resume from.
    """

    step: int
    loss: float
    metrics: Any
    evaluation: Any
    params: Any
    state: FitState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Run:
    """The outcome of `fit`. It is a pytree, and under `vmap` each of its arrays gains a leading axis of lanes.

    Attributes:
        params: With `state`, the point to resume from.
        state: The driver's step and the optimizer's state.
        eval_params: The weights to use: a model comes in inference mode. With `patience`, the best.
        model_state: The model state that goes with `eval_params`.
        losses: The loss of each step's batch, taken before that step's update.
        metrics: The loss's metrics and `readings` in one dict, stacked over steps. If the loss's metrics are not
            a dict, they alone.
        readings: By step, the optimizer's current `learning_rate`, and any norms of `with_norms` and `loss_scale`.
        evaluations: The score at each evaluation, or a dict of such arrays if there are several scores.
        evaluation_steps: How many steps had been taken at each of them.
        first_step: The step that the run began at.
        ending: `status` as a number.
        best_step: With `patience`, the step that `eval_params` comes from. Otherwise None, or -1 in an array.
        best_evaluation: The monitored score at that step.
        diagnosis: If the run went wrong, what the cause was. None under `jit`, `vmap` or `grad`.
        goal: Its `monitor` and `maximize`.
        sampling_rate: Under DP-SGD on arrays, each row's chance to be in a batch. An accountant needs it and `step`.
        evaluates_loss: Whether all scores come from the loss on `validation`, and none from `evaluate`.
    """

    params: Any
    state: FitState
    eval_params: Any
    model_state: Any
    losses: Any
    metrics: Any
    readings: dict[str, Any]
    evaluations: Any
    evaluation_steps: Any
    first_step: Any
    ending: Any
    best_step: Any = None
    best_evaluation: Any = None
    diagnosis: str | None = dataclasses.field(default=None, metadata={"static": True})
    goal: Goal = dataclasses.field(default=Goal(), metadata={"static": True})
    sampling_rate: float | None = dataclasses.field(default=None, metadata={"static": True})
    evaluates_loss: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(
        cls, problem: Problem, state: TrainState, to_use: Weights, history: History, **fields: Any
    ) -> "Run":
        return cls(
            params=problem.skeleton.model(state.weights),
            state=FitState.of(state),
            eval_params=problem.skeleton.model(to_use, inference=True),
            model_state=fresh(to_use.model_state),
            losses=history.losses,
            metrics=metrics_and_readings(history),
            readings=history.readings,
            evaluates_loss=problem.evaluate_fn is None,
            goal=problem.goal,
            sampling_rate=problem.sampling_rate,
            **fields,
        )

    @property
    def status(self) -> Any:
        """Why the run ended, as text. For lanes, an array of texts."""
        if is_traced(self.ending):
            raise TypeError(
                "status is text, which jit and vmap cannot give. Use diverged, or return the whole run."
            )
        return _plain(np.array(ENDINGS)[np.asarray(self.ending)])

    @property
    def step(self) -> Any:
        """The steps taken, those of the runs that this one continues included."""
        return _plain(self.state.step)

    @property
    def diverged(self) -> Any:
        return _plain(self.ending == DIVERGED)

    @property
    def diverged_at(self) -> Any:
        """The number, from 0, of the step whose loss or result was not finite. Otherwise None, or -1 in an array."""
        if isinstance(self.diverged, bool):
            return self.step if self.diverged else None
        return jnp.where(self.diverged, self.step, -1)

    def lane(self, index: Any) -> "Run":
        """One of the runs that `vmap` made, cut to the steps that it took.

        Args:
            index: Its place along the mapped axis.
        """
        if not np.ndim(self.ending):
            raise ValueError("This is one run, which has no lanes. They come from fit under vmap.")
        index = int(index) if np.ndim(index) == 0 else index
        return jax.tree.map(lambda leaf: leaf[index] if hasattr(leaf, "shape") else leaf, self)._cut()

    def _cut(self) -> "Run":
        """Without the padding that a transformed run has after it stops, and on the host."""
        if np.ndim(self.ending):
            return self
        taken, made = (
            self.step - int(self.first_step),
            int(np.sum(np.asarray(self.evaluation_steps) <= self.step)),
        )
        lengths = dict.fromkeys(("losses", "metrics", "readings"), taken)
        lengths |= dict.fromkeys(("evaluations", "evaluation_steps"), made)
        cut = {
            name: jax.tree.map(lambda column, length=length: np.asarray(column)[:length], getattr(self, name))
            for name, length in lengths.items()
        }
        if self.best_step is not None:
            is_found = self.best_step >= 0
            cut["best_step"] = int(self.best_step) if is_found else None
            cut["best_evaluation"] = float(self.best_evaluation) if is_found else None
        return dataclasses.replace(self, first_step=int(self.first_step), **cut)

    def _alone(self, asker: str) -> "Run":
        if np.ndim(self.ending):
            raise ValueError(
                f"{asker} needs one run, but these are {np.size(self.ending)}. Take one with lane(i)."
            )
        return self._cut()

    def __repr__(self) -> str:
        if is_traced(self.ending) or not isinstance(self.ending, int | np.integer | np.ndarray | jax.Array):
            return f"Run(ending={self.ending!r})"
        if np.ndim(self.ending):
            statuses, counts = np.unique(self.status, return_counts=True)
            return f"Run({np.size(self.ending)} lanes: {', '.join(map('{} {}'.format, counts, statuses))})"
        run = self._cut()
        parts = [f"{run.status} at step {run.step}"]
        if len(run.losses):
            parts.append(f"loss {run.losses[0]:.4g} -> {run.losses[-1]:.4g}")
        if run.best_step is not None:
            parts.append(
                f"best {run.goal.monitor or 'evaluation'} {run.best_evaluation:.4g} at step {run.best_step}"
            )
        elif len(run.evaluation_steps):
            parts += [f"last {name} {column[-1]:.4g}" for name, column in run._evaluation_columns().items()]
        if run.sampling_rate is not None:
            parts.append(f"sampling rate {run.sampling_rate:.6g}")
        return f"Run({', '.join(parts)}{f'. {run.diagnosis}' if run.diagnosis else ''})"

    def _metric_columns(self) -> dict[str, np.ndarray]:
        named = ((leaf_name(path), column) for path, column in jax.tree.leaves_with_path(self.metrics))
        columns = {name: column for name, column in named if column.ndim == 1}
        return (
            {name: column for name, column in columns.items() if name not in self.readings}
            | self.readings
            | columns
        )

    def _monitored_scores(self) -> np.ndarray:
        """The score that `patience` goes by, at each evaluation."""
        if not isinstance(self.evaluations, dict):
            return self.evaluations
        scalars = self._scalar_scores()
        return scalars[self.goal.required_name(dict.fromkeys(scalars, 0.0))]

    def _scalar_scores(self) -> dict[str, np.ndarray]:
        return {name: column for name, column in self.evaluations.items() if column.ndim == 1}

    def _evaluation_columns(self) -> dict[str, np.ndarray]:
        if isinstance(self.evaluations, dict):
            return {f"evaluation/{name}": column for name, column in self._scalar_scores().items()}
        return {"evaluation": self.evaluations}

    def to_dataframe(self) -> Any:
        """One row a step, with its loss, its scalar metrics and readings, and any evaluation made after it."""
        run = self._alone("to_dataframe")
        steps = np.arange(run.first_step, run.step) + 1
        columns = {"step": steps, "loss": run.losses}
        made = run.evaluation_steps > run.first_step
        for name, values in run._evaluation_columns().items():
            columns[name] = np.full(len(steps), np.nan)
            columns[name][np.searchsorted(steps, run.evaluation_steps[made])] = values[made]
        for name, column in run._metric_columns().items():
            columns[f"metrics/{name}" if name else "metrics"] = column
        if not made.all():  # An evaluation before the first step has a row of its own.
            first = {name: one[0] for name, one in run._evaluation_columns().items()} | {
                "step": run.first_step
            }
            columns = {
                name: np.concatenate([[first.get(name, np.nan)], one]) for name, one in columns.items()
            }
        return require("pandas", "dataframe").DataFrame(columns)

    def plot(self, ax: Any = None) -> Any:
        """Draws the loss, and each scalar metric and score in a panel of its own. It returns the loss's axes.

        The validation loss shares the loss's panel, and so does a score of `evaluate` that is named "loss".
        If the loss blew up, the axes show the onset and not the end.

        Args:
            ax: One axes, to draw the loss alone, or one for each panel. By default, those of a new figure.
        """
        run = self._alone("plot")
        training = {"loss": run.losses}
        for name, column in run._metric_columns().items():
            if not np.iscomplexobj(column):
                training[f"metrics/{name}" if name in training else name or "metrics"] = column.astype(float)
        if isinstance(run.evaluations, dict):
            evaluated = run._scalar_scores()
        else:
            name = "loss" if run.evaluates_loss else "evaluation"
            evaluated = {name: run.evaluations} if len(run.evaluations) else {}
        return pictures.draw(run, training, evaluated, ax)


def describe_failure(run: Run, steps: int | None) -> str | None:
    """What to warn of, if the run did not end as it should. It was to take `steps`."""
    taken = run.step - run.first_step
    diagnosis = run.diagnosis or "Check the data and the first params for NaN."
    if run.status == "diverged":
        return (
            f"fit diverged at step {run.step}: it has stopped, and holds the last finite params. {diagnosis}"
        )
    if run.status == "out of data":
        return f"fit ran out of data after {taken} of {steps} steps, and has stopped there."
    if run.status == "all skipped":
        return f"fit learned nothing: the optimizer skipped all {taken} steps as not finite or too large. {diagnosis}"
    return None


def metrics_and_readings(history: History) -> Any:
    """Metrics of any other type than a dict keep their structure, and so have no room for the readings."""
    if history.readings and (history.metrics is None or type(history.metrics) is dict):
        return history.readings | (history.metrics or {})
    return history.metrics


def stacked(evaluations: list[Any], dtype: Any) -> Any:
    """The scores of several evaluations, as one array for each score."""
    if not evaluations:
        return np.zeros(0, dtype)
    return jax.tree.map(lambda *column: np.array(column, dtype), *evaluations)


def _plain(value: Any) -> Any:
    """A Python value, unless it is traced or has lanes."""
    return value if is_traced(value) or np.ndim(value) else np.asarray(value).item()

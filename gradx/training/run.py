"""What `fit` returns and reports."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from gradx.core.extras import require
from gradx.drivers.canvas import RED, axes, scale_for
from gradx.drivers.leaves import leaf_name

Ending = Literal["finished", "stopped early", "diverged", "all skipped", "out of data", "interrupted"]


class Best(NamedTuple):
    """The best evaluation so far, which early stopping keeps. `to_beat` is the last that counted as a gain."""

    evaluation: Any
    step: Any
    waited: Any
    params: Any
    model_state: Any
    buffers: Any = None
    to_beat: Any = None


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


class Report(NamedTuple):
    """What a callback of `fit` receives.

    Attributes:
        step: The number of steps taken.
        loss: The mean loss over the steps since the last report.
        metrics: With `has_aux`, the mean of each metric over those steps.
        evaluation: The result of `evaluate` at this step, or `None` if it was not due.
        params: The current params, or the whole model.
        state: With `params`, the point to resume from.
    """

    step: int
    loss: float
    metrics: Any
    evaluation: float | None
    params: Any
    state: FitState


@dataclass(frozen=True, repr=False, eq=False)
class Run:
    """The outcome of `fit`.

    Attributes:
        params: With `state`, the point to resume from.
        state: The driver's step and the optimizer's state.
        eval_params: The weights to use: a model comes in inference mode. With `patience`, the best.
        model_state: The model state that goes with `eval_params`.
        losses: The loss of each step's batch, taken before that step's update.
        metrics: With `has_aux`, the loss's metrics, stacked over steps.
        evaluations: The results of `evaluate`.
        evaluation_steps: How many steps had been taken at each of them.
        status: Why the run ended.
        best_step: With `patience`, the step that `eval_params` comes from.
        best_evaluation: The evaluation at that step.
    """

    params: Any
    state: FitState
    eval_params: Any
    model_state: Any
    losses: np.ndarray
    metrics: Any
    evaluations: np.ndarray
    evaluation_steps: np.ndarray
    status: Ending
    best_step: int | None
    best_evaluation: float | None

    @property
    def step(self) -> int:
        """The steps taken, those of the runs that this one continues included."""
        return int(self.state.step)

    @property
    def diverged(self) -> bool:
        return self.status == "diverged"

    @property
    def diverged_at(self) -> int | None:
        """The number, from 0, of the step whose loss or result was not finite."""
        return self.step if self.diverged else None

    def __repr__(self) -> str:
        parts = [f"{self.status} at step {self.step}"]
        if len(self.losses):
            parts.append(f"loss {self.losses[0]:.4g} -> {self.losses[-1]:.4g}")
        if self.best_step is not None:
            parts.append(f"best evaluation {self.best_evaluation:.4g} at step {self.best_step}")
        elif len(self.evaluations):
            parts.append(f"last evaluation {self.evaluations[-1]:.4g}")
        return f"Run({', '.join(parts)})"

    def to_dataframe(self) -> Any:
        """One row a step, with its loss, its scalar metrics and any evaluation made after it."""
        steps = np.arange(self.step - len(self.losses), self.step) + 1
        evaluations = np.full(len(steps), np.nan)
        evaluations[np.searchsorted(steps, self.evaluation_steps)] = self.evaluations
        columns = {"step": steps, "loss": self.losses, "evaluation": evaluations}
        for path, column in jax.tree.leaves_with_path({"metrics": self.metrics}):
            if column.ndim == 1:
                columns[leaf_name(path)] = column
        return require("pandas", "dataframe").DataFrame(columns)

    def plot(self, ax: Any = None) -> Any:
        """Draws the losses and evaluations, and returns the axes.

        Args:
            ax: The axes to draw on. By default, those of a new figure.
        """
        ax = axes(ax)
        ax.plot(
            np.arange(self.step - len(self.losses), self.step), self.losses, lw=0.8, label="training loss"
        )
        if len(self.evaluations):
            ax.plot(self.evaluation_steps, self.evaluations, "o-", ms=3, label="evaluation")
        if self.best_step is not None:
            ax.axvline(self.best_step, color="0.3", ls=":", label=f"best, at step {self.best_step}")
        if self.diverged:
            ax.axvline(self.step, color=RED, ls="--", label=f"diverged at step {self.step}")
        ax.set(
            xlabel="step", ylabel="loss", yscale=scale_for(np.concatenate([self.losses, self.evaluations]))
        )
        ax.legend()
        return ax

"""The learning-rate range test (Smith, 2017): one short run in which the rate grows exponentially."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradx.drivers.arguments import require_function, whole
from gradx.drivers.canvas import GREY, axes
from gradx.training.fitting import fit
from gradx.wrappers.injection import inject_hyperparams


@dataclass(frozen=True, repr=False, eq=False)
class RangeTest:
    """The outcome of `learning_rate_range_test`.

    Attributes:
        learning_rates: The rate of each step, up to the one at which the run diverged, if it did.
        losses: The loss of each step.
        smoothed: Their centred moving average.
        suggestion: A tenth of the rate at which that average is lowest, or None if it never fell.
    """

    learning_rates: np.ndarray
    losses: np.ndarray
    smoothed: np.ndarray
    suggestion: float | None

    def __repr__(self) -> str:
        if self.suggestion is None:
            return "RangeTest(no suggestion: the loss never fell, so try another range)"
        lowest = int(np.argmin(self.smoothed))
        note = "; it was still falling, so raise high" if lowest == len(self.smoothed) - 1 else ""
        rate = self.learning_rates[lowest]
        return f"RangeTest(suggestion {self.suggestion:.3g}; the loss was lowest at {rate:.3g}{note})"

    def plot(self, ax: Any = None) -> Any:
        """Draws the loss against the rate, and returns the axes.

        Args:
            ax: The axes to draw on. By default, those of a new figure.
        """
        ax = axes(ax)
        ax.plot(self.learning_rates, self.losses, color=GREY, lw=0.8, label="each step")
        ax.plot(self.learning_rates, self.smoothed, label="smoothed")
        if self.suggestion is not None:
            ax.axvline(
                self.suggestion, color="tab:orange", ls="--", label=f"suggestion, {self.suggestion:.2g}"
            )
        ax.set(xscale="log", xlabel="learning rate", ylabel="loss")
        if len(self.losses) and (fall := self.smoothed[0] - self.losses.min()) > 0:
            ax.set_ylim(self.losses.min() - 0.08 * fall, self.smoothed[0] + 0.5 * fall)
        ax.legend()
        return ax


def learning_rate_range_test(
    loss_fn: Callable[..., Any],
    params: Any,
    optimizer: Callable[..., Any],
    data: Any,
    steps: int = 200,
    batch_size: int | None = None,
    *,
    low: float = 1e-6,
    high: float = 10.0,
    **options: Any,
) -> RangeTest:
    """Trains for `steps` while the rate grows from `low` to `high`, to find where to centre a sweep (Smith, 2017).

    Args:
        loss_fn: `loss_fn(params, batch)` gives a scalar, as in `fit`.
        params: A pytree or a whole model, which is not changed.
        optimizer: `optimizer(learning_rate=schedule)` gives the optimizer, so pass `gradx.adam` itself.
        data: Arrays or an iterable of batches, as in `fit`.
        steps: The length of the run, at least 10. It ends sooner if it diverges.
        batch_size: The rows in a shuffled minibatch. None means all of them.
        low: The first rate, which should be too small to matter.
        high: The last rate, which should be too large to work.
        **options: Further arguments of `fit`, such as `has_key`.
    """
    require_function("optimizer", optimizer, "such as gradx.adam")
    steps = whole("steps", steps, at_least=10)
    if not 0 < low < high < math.inf:
        raise ValueError(f"The range needs 0 < low < high, but low is {low} and high is {high}.")
    growth = math.log(high / low) / (steps - 1)

    def at_rate(rate: Any) -> Any:
        return optimizer(learning_rate=lambda count: rate)

    # The optimizer's own count may lag behind the steps, as under `MultiSteps`. This one counts them all.
    tx = inject_hyperparams(at_rate)(lambda step: low * jnp.exp(growth * jnp.asarray(step, jnp.float32)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fit diverged")  # It is meant to.
        warnings.filterwarnings("ignore", "fit ended within a cycle")
        losses = fit(loss_fn, params, tx, data, steps, batch_size, **options).losses
    rates = low * np.exp(growth * np.arange(len(losses)))
    reach = max(1, steps // 40)
    smoothed = np.array(
        [losses[max(0, i - reach) : i + reach + 1].mean(dtype=float) for i in range(len(losses))]
    )
    # The first losses differ by batch noise alone, so a fall has to stand out from that.
    early = losses[: 2 * reach + 1].astype(float)
    fell = len(losses) > len(early) and smoothed.min() < early.mean() - early.std()
    return RangeTest(rates, losses, smoothed, float(rates[np.argmin(smoothed)] / 10) if fell else None)

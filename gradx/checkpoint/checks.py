"""Computing again from saved weights what was recorded with them. This sees what a trace cannot, such as a callback."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import precision
from gradx.core.foreign import Foreign
from gradx.drivers import compiling
from gradx.drivers.leaves import at_least_float32, is_trainable
from gradx.drivers.models import Weights
from gradx.drivers.problem import Problem

# Another CPU adds in another order, and an accelerator multiplies matrices with fewer digits.
_SLACK, _SLACK_ACROSS_BACKENDS = 1e-5, 2e-3


def recorded(check: Callable[..., Any], *arguments: Any) -> Any:
    """What `check` gives, or None if it raises. That error may have ended the run, whose work must still be saved."""
    try:
        return check(*arguments)
    except Exception:
        return None


def loss_on(problem: Problem, weights: Weights, batch: Any) -> Callable[[Weights, int], np.ndarray]:
    """The loss on `batch`, as a function of weights like these and of their step."""

    def loss(weights: Weights, step: Any, batch: Any) -> Any:
        return at_least_float32(problem.loss(weights, batch, step)[0])

    run = compiling.briefly(loss, weights, np.int32(0), batch)
    return lambda weights, step: np.asarray(run(weights, np.int32(step), batch))


def differences(
    name: str, recorded: Any, compute: Callable[[Weights], Any], weights: Weights, study: dict[str, Any]
) -> list[str]:
    """Nothing if `compute(weights)` gives the `recorded` numbers of this saved study, as nearly as rounding allows."""
    now = compute(weights)
    if jax.tree.map(np.shape, now) != jax.tree.map(np.shape, recorded):
        return [f"the scores that {name} gives"]
    backend = study.get("environment", {}).get("backend", jax.default_backend())
    was, now = _numbers(recorded), _numbers(now)
    allowed = np.abs(was) * (_SLACK if backend == jax.default_backend() else _SLACK_ACROSS_BACKENDS)
    if _are_near(was, now, allowed).all():
        return []
    if not _are_near(now, _numbers(compute(weights)), allowed).all():
        return [f"{name} for all that can be told, since it gives another result each time"]
    # Near a minimum of zero, a loss is all rounding. Moving the weights by their last digits shows how much.
    for seed in range(3):
        moved = weights._replace(params=_in_last_digits(weights.params, seed))
        allowed = np.fmax(allowed, 2 * np.abs(_numbers(compute(moved)) - now))
    if (is_near := _are_near(was, now, allowed)).all():
        return []
    first = np.argmin(is_near)
    return [f"{name} on the saved weights ({was[first]:.7g} there, {now[first]:.7g} here)"]


def steps_to_replay(problem: Problem, weights: Weights, most: int) -> int:
    """How many first steps come out the same on any machine. Matrix methods and 16-bit params amplify rounding."""
    if problem.is_private:  # Its samples and its noise may be secret.
        return 0
    stages = problem.tx.pipeline.descendants()
    if not all(stage.traits.ignores_layout or isinstance(stage, Foreign) for stage in stages):
        return 1
    is_narrow = any(precision.is_narrow(leaf.dtype) for leaf in jax.tree.leaves(weights.params))
    return 1 if is_narrow else most


def replay_differences(
    names: list[str], recorded: np.ndarray, again: np.ndarray, weights: Weights, steps: int
) -> list[str]:
    """Nothing if the losses of the first `steps`, taken `again`, are those `recorded`. `names` may be to blame."""
    epsilon = max(jnp.finfo(leaf.dtype).eps for leaf in filter(is_trainable, jax.tree.leaves(weights.params)))
    size = np.abs(recorded).max(initial=0, where=np.isfinite(recorded))
    if _are_near(recorded, again, size * max(1e-3 if steps <= 8 else 1e-2, 4 * float(epsilon))).all():
        return []
    return [f"{' or '.join(names)}, since its first steps give other losses"]


def _numbers(tree: Any) -> np.ndarray:
    return np.concatenate([np.asarray(leaf, float) for leaf in jax.tree.leaves(tree)], axis=None)


def _are_near(first: np.ndarray, second: np.ndarray, allowed: Any) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        is_finite = np.isfinite(first) & np.isfinite(second)
        return np.where(
            is_finite, np.abs(first - second) <= allowed, np.isfinite(first) == np.isfinite(second)
        )


def _in_last_digits(params: Any, seed: int) -> Any:
    generator = np.random.default_rng(seed)

    def moved(leaf: Any) -> Any:
        if not is_trainable(leaf):
            return leaf
        # Sums of narrow numbers are taken in float32, so they add no error of their own.
        share = float(jnp.finfo(leaf.dtype).eps) * (1 if precision.is_narrow(leaf.dtype) else 8)
        factors = 1 + share * generator.choice([-1, 1], leaf.shape)
        return leaf * factors.astype(leaf.dtype)

    return jax.tree.map(moved, params)

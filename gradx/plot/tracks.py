"""Running optimizers for a picture: a fixed number of steps, with every point kept."""

import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradx import tree
from gradx.core import Stage, apply_updates, as_stage, eval_params, precision
from gradx.core.ranges import check_size
from gradx.core.types import Array, Params
from gradx.drivers import cache
from gradx.drivers.arguments import real_scalar
from gradx.drivers.readings import loss_scale
from gradx.drivers.tracing import Traced, trace, with_derivatives
from gradx.plot.names import method_name
from gradx.plot.stochastic import Stochastic
from gradx.solvers import Solution


class Trajectory(NamedTuple):
    """One optimizer's way down a function.

    Attributes:
        points: The start and the point after each step, along a first axis.
        values: The function's values there.
    """

    points: Any
    values: np.ndarray

    @property
    def diverged(self) -> bool:
        """Whether the run was cut short, because its next point or value was not finite."""
        return False


class CutShort(Trajectory):
    """A class rather than a third field, so that every trajectory unpacks as `points, values`."""

    __slots__ = ()
    diverged = True


def start_of(fn: Callable[..., Any], x0: Params | None) -> Params:
    """`x0`, or the surface's own start, in floats. A plain sequence of numbers is one vector."""
    x0 = getattr(fn, "start", None) if x0 is None else x0
    if x0 is None:
        raise TypeError("This function has no start of its own. Pass x0.")
    if isinstance(x0, list | tuple) and not hasattr(x0, "_fields") and all(map(np.isscalar, x0)):
        x0 = np.array(x0)
    return jax.tree.map(lambda x: precision.widen(x if precision.is_float(x) else jnp.asarray(x, float)), x0)


def _by_name(optimizers: Any) -> dict[Any, Any]:
    if isinstance(optimizers, Mapping):
        return dict(optimizers)
    # A transformation is itself a pair, of functions.
    several = type(optimizers) in (list, tuple) and not any(map(callable, optimizers))
    named = {}
    for number, one in enumerate(optimizers if several else [optimizers], 1):
        name = "path" if isinstance(one, Solution | Trajectory) else method_name(as_stage(one))
        named[f"{number}: {name}" if several else name] = one
    return named


def traced_at(fn: Callable[[Params], Any], start: Params) -> Traced:
    try:
        return trace(lambda x: real_scalar("The function to plot", fn(x)), start)
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            "The function to plot branches on its argument in Python, which JAX cannot trace. "
            "Write jnp.where(condition, a, b) for an if, and jnp.maximum(a, b) for max(a, b)."
        ) from error
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The function to plot passes its argument to NumPy, math or float, which JAX cannot differentiate. "
            "Import jax.numpy as jnp, and write jnp.sin for np.sin or math.sin, and so on."
        ) from error
    except TypeError:
        _require_one_argument(fn.exact if isinstance(fn, Stochastic) else fn)
        raise


def _require_one_argument(fn: Callable[..., Any]) -> None:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    required = [one.name for one in parameters if one.kind in positional and one.default is one.empty]
    if len(required) > 1:
        raise TypeError(
            f"The function to plot must take one point, but it takes ({', '.join(required)}). "
            "For a function f of several coordinates, pass lambda point: f(*point). "
            "For a loss of params and a batch, pass plot.minibatches(loss, data, batch_size)."
        )


class _Objective(NamedTuple):
    """A traced function. If it is stochastic, step k differentiates `estimate(params, samples[k])` instead."""

    exact: Traced
    estimate: Traced | None = None
    samples: Any = None

    @classmethod
    def of(cls, fn: Callable[[Params], Any], start: Params, steps: int) -> "_Objective":
        exact = traced_at(fn, start)
        if not isinstance(fn, Stochastic):
            return cls(with_derivatives(exact, start))
        samples = fn.samples(start, steps + 1)
        first = jax.tree.map(operator.itemgetter(0), samples)
        # Any custom derivatives must be part of the key under which the program is cached.
        rules = with_derivatives(trace(lambda x: fn.estimate(x, first), start), start).program
        return cls(exact, trace(fn.estimate, start, first).keyed_by(rules), samples)

    def at(self, sample: Any) -> Callable[[Params], Any]:
        estimate = self.estimate
        return self.exact if estimate is None else lambda params: estimate(params, sample)


def _descend(steps: int, optimizer: Stage, objective: _Objective, start: Params) -> tuple[Params, Array]:
    def step(carry: Any, sample: Any) -> Any:
        function = objective.at(sample)
        params, state = carry
        value, pull_back = jax.vjp(function, params)
        scale = loss_scale(state)
        grad = tree.conj(*pull_back(jnp.full_like(value, 1 if scale is None else scale)))
        updates, new_state = optimizer.update(grad, state, params, value=value, grad=grad, value_fn=function)
        shown = eval_params(optimizer, state, params)
        if shown is not params or objective.estimate is not None:
            value = objective.exact(shown)
        return (apply_updates(params, updates), new_state), (shown, value)

    return jax.lax.scan(step, (start, optimizer.init(start)), objective.samples, length=steps + 1)[1]


def _descend_from_each(
    steps: int, optimizer: Stage, objective: _Objective, starts: Params
) -> tuple[Params, Array]:
    return jax.lax.map(lambda start: _descend(steps, optimizer, objective, start), starts)


def _finite_part(points: Any, values: np.ndarray) -> Trajectory:
    if not np.isfinite(values[0]):
        raise ValueError(f"The function is {values[0]} at the start. Choose an x0 inside its domain.")
    finite = [np.isfinite(x).reshape(len(x), -1).all(axis=1) for x in jax.tree.leaves((points, values))]
    end = max(1, int(np.cumprod(np.all(finite, axis=0)).sum()))
    kind = Trajectory if end == len(values) else CutShort
    return kind(*jax.tree.map(lambda x: x[:end], (points, values)))


def from_each(
    fn: Callable[[Params], Any], optimizer: Any, starts: list[Params], steps: int
) -> list[Trajectory]:
    """One optimizer's run from each of `starts`, in one program."""
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
    arguments = as_stage(optimizer).as_argument(), _Objective.of(fn, starts[0], steps), stacked
    found = jax.device_get(cache.with_optimizer(_descend_from_each, (steps,), *arguments))
    return [_finite_part(*jax.tree.map(operator.itemgetter(i), found)) for i in range(len(starts))]


def trajectories(
    fn: Callable[[Params], Any], optimizers: Any, x0: Params | None = None, steps: int = 100
) -> dict[Any, Trajectory]:
    """Run each optimizer on `fn`. A run that diverges ends at its last finite value.

    Args:
        fn: A function of any number of variables. `noisy` and `minibatches` make its gradients stochastic.
        optimizers: One, a list, or a dict by label. A `Trajectory`, or a `Solution` that kept its path, may
            stand in for one.
        x0: The start. A standard surface has its own.
        steps: How many steps each optimizer takes.
    """
    check_size(steps, "steps")
    tracks = {}
    for name, one in _by_name(optimizers).items():
        if isinstance(one, Solution):
            if one.path is None or one.steps.ndim:
                raise ValueError(
                    f"{name} has no path to draw. Pass one run of minimize(..., keep_path=True)."
                )
            found = jax.tree.map(
                lambda x, end=int(one.steps) + 1: np.asarray(x)[:end], (one.path, one.values)
            )
        elif isinstance(one, Trajectory):
            found = one
        else:
            start = start_of(fn, x0)
            arguments = as_stage(one).as_argument(), _Objective.of(fn, start, steps), start
            found = cache.with_optimizer(_descend, (steps,), *arguments)
        track = _finite_part(*jax.device_get(found))
        tracks[name] = CutShort(*track) if isinstance(one, CutShort) else track
    return tracks

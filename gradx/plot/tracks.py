"""Running optimizers for a picture: a fixed number of steps, with every point kept."""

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
from gradx.drivers.guards import loss_scale
from gradx.drivers.tracing import Traced, trace, with_derivatives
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
        stages = [] if isinstance(one, Solution | Trajectory) else as_stage(one).pipeline.descendants()
        names = [stage.name.removeprefix("scale_by_") for stage in stages if stage.stateful]
        name = " + ".join(names) or ("gradient descent" if stages else "path")
        named[f"{number}: {name}" if several else name] = one
    return named


def traced_at(fn: Callable[[Params], Any], start: Params) -> Traced:
    return trace(lambda x: real_scalar("The function to plot", fn(x)), start)


def _descend(steps: int, optimizer: Stage, function: Traced, start: Params) -> tuple[Params, Array]:
    def step(carry: Any, _: None) -> Any:
        params, state = carry
        value, pull_back = jax.vjp(function, params)
        scale = loss_scale(state)
        grad = tree.conj(*pull_back(jnp.full_like(value, 1 if scale is None else scale)))
        updates, new_state = optimizer.update(grad, state, params, value=value, grad=grad, value_fn=function)
        shown = eval_params(optimizer, state, params)
        return (apply_updates(params, updates), new_state), (
            shown,
            value if shown is params else function(shown),
        )

    return jax.lax.scan(step, (start, optimizer.init(start)), length=steps + 1)[1]


def _descend_from_each(
    steps: int, optimizer: Stage, function: Traced, starts: Params
) -> tuple[Params, Array]:
    return jax.lax.map(lambda start: _descend(steps, optimizer, function, start), starts)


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
    function = with_derivatives(traced_at(fn, starts[0]), starts[0])
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
    arguments = as_stage(optimizer).as_argument(), function, stacked
    found = jax.device_get(cache.with_optimizer(_descend_from_each, (steps,), *arguments))
    return [_finite_part(*jax.tree.map(operator.itemgetter(i), found)) for i in range(len(starts))]


def trajectories(
    fn: Callable[[Params], Any], optimizers: Any, x0: Params | None = None, steps: int = 100
) -> dict[Any, Trajectory]:
    """Run each optimizer on `fn`. A run that diverges ends at its last finite value.

    Args:
        fn: A function of any number of variables.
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
            arguments = as_stage(one).as_argument(), with_derivatives(traced_at(fn, start), start), start
            found = cache.with_optimizer(_descend, (steps,), *arguments)
        track = _finite_part(*jax.device_get(found))
        tracks[name] = CutShort(*track) if isinstance(one, CutShort) else track
    return tracks

"""`minimize`: from a function and a start to one compiled loop, and back."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import GradientTransformation, Stage, as_stage, boundary, precision, ranges
from gradx.core.context import overlay
from gradx.core.layout import Layout
from gradx.core.ranges import is_traced
from gradx.core.types import Array, Leaves, Params, Scalar
from gradx.drivers import cache, compiling
from gradx.drivers.arguments import real_scalar
from gradx.drivers.tracing import Traced, trace, with_derivatives, with_numbers_as_constants
from gradx.solvers import implicit
from gradx.solvers.automatic import run_automatic
from gradx.solvers.boxes import read_bounds
from gradx.solvers.driving import run_optimizer
from gradx.solvers.problem import Problem
from gradx.solvers.solution import Solution
from gradx.solvers.stopping import Goal, Trail
from gradx.solvers.vectors import real_size, to_leaves, to_vector


def minimize(
    fn: Callable[..., Scalar],
    x0: Params,
    optimizer: GradientTransformation | None = None,
    tol: Scalar | None = None,
    max_steps: int = 1000,
    keep_path: bool = False,
    *,
    bounds: tuple[Any, Any] | None = None,
    args: tuple[Any, ...] = (),
) -> Solution:
    """Find a local minimum of `fn(x, *args)`, starting from `x0`.

    It is one compiled loop, which works under `jit` and `vmap`. Derivatives of the solution's `x` and `value`,
    by `args`, by `bounds` or by anything that `fn` closes over, come from implicit differentiation. They are
    NaN unless the run has converged.

    Args:
        fn: A smooth function that returns a real scalar.
        x0: The start: any pytree. Its entries also tell the solver roughly how large each variable is.
        optimizer: Any transformation. By default it is BFGS, or L-BFGS above 300 variables, restarted from the
            true curvature, which makes it insensitive to the scales of the variables.
        tol: By default a run converges when Newton's step is below the square root of the type's precision,
            relative to each variable, and no flat direction leads lower. With `tol`, that step may be as large
            as `tol`, and no entry of the gradient may be larger than `tol`.
        max_steps: The most steps to take.
        keep_path: Whether to record every point and value.
        bounds: `(lower, upper)`, each `None`, a number, or a tree like `x0`. A start outside is moved inside.
        args: Further arguments of `fn`.

    Returns:
        A `Solution`. Check its `converged`: a run that fails returns its last point, and does not raise.
    """
    if not callable(fn):
        raise TypeError(
            f"minimize: fn must be a function, but is a {type(fn).__name__}. The order is (fn, x0)."
        )
    if not isinstance(args, tuple):
        raise TypeError(
            f"minimize: args must be a tuple, but is a {type(args).__name__}. Pass args=(value,)."
        )
    if keep_path:
        ranges.check_size(max_steps, "minimize: with keep_path, max_steps", least=0)
    limit = ranges.as_number(max_steps, "minimize: max_steps")
    ranges.check_range(limit, "[0, 1e9]", "minimize: max_steps", whole=True)
    if tol is not None:
        ranges.check_range(tol := ranges.as_number(tol, "minimize: tol"), ranges.NONNEGATIVE, "minimize: tol")

    given = Layout(x0)
    variables = _variables(
        [None if index in given.settings else leaf for index, leaf in enumerate(given.leaves)]
    )
    like = given.tree(variables)
    types = {jnp.finfo(leaf.dtype).dtype for leaf in variables if leaf is not None}
    dtype = max(types, key=lambda kind: kind.itemsize)

    def whole(leaves: Leaves) -> Params:
        return given.tree(overlay(leaves, given.leaves))

    def objective(vector: Array) -> Array:
        value = jnp.asarray(real_scalar("minimize: fn", fn(whole(to_leaves(vector, variables)), *args)))
        types.add(value.dtype)
        return value.astype(dtype)

    point = jax.ShapeDtypeStruct((sum(map(real_size, variables)),), dtype)
    function = with_derivatives(with_numbers_as_constants(trace(objective, point)), point)
    stage = None if optimizer is None else as_stage(optimizer).as_argument()
    box = read_bounds(Layout(like), bounds, stage, dtype)
    eps = max(float(jnp.finfo(kind).eps) for kind in types)
    static, problem = (eps, max_steps + 1 if keep_path else None), (function, like, box, tol, limit)
    options = compiling.for_solver(function, point.size, stage is None, problem, stage)
    solution = cache.with_optimizer(_solve, static, stage, *problem, compiler_options=options)
    solution = dataclasses.replace(solution, x=whole(Layout(solution.x).leaves))
    if keep_path and not is_traced(solution):
        rows = int(solution.steps) + 1
        path, values = jax.device_put(
            jax.tree.map(lambda x: np.asarray(x)[:rows], (solution.path, solution.values))
        )
        return dataclasses.replace(solution, path=path, values=values)
    return solution


def _variables(leaves: Leaves) -> Leaves:
    """The leaves to optimise, in 32 bits or more, and `None` for the rest.

    A plain integer is a number that was typed without its point. So is an integer array, if there are no floats.
    """
    has_floats = any(map(precision.is_float, leaves))

    def variable(leaf: Any) -> Any:
        if precision.is_float(leaf):
            return precision.widen(leaf)
        integers = type(leaf) is int or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.integer))
        typed = type(leaf) is int or getattr(leaf, "weak_type", False)
        return jnp.asarray(leaf, jnp.result_type(float)) if integers and (typed or not has_floats) else None

    variables = list(map(variable, leaves))
    if not sum(map(real_size, variables)):
        raise ValueError("minimize: x0 holds no numbers to optimise.")
    return variables


def _solve(
    eps: float, rows: Any, stage: Stage | None, function: Traced, like: Params, box: Any, tol: Any, limit: Any
) -> Solution:
    layout = Layout(like)

    def as_tree(vector: Array) -> Params:
        return layout.tree(to_leaves(vector, layout.leaves))

    with boundary.lenient_promotion():
        dtype = jnp.finfo(jnp.result_type(*jax.tree.leaves(like))).dtype
        problem = Problem(function, to_vector(layout.leaves, dtype), box, eps)
        problem = dataclasses.replace(problem, start=problem.clip(problem.start))
        tol = None if tol is None else jnp.asarray(tol, dtype)
        x, value, trail, code = _descend(rows, problem, (stage, like, tol, jnp.asarray(limit, jnp.int32)))
        path = None if trail.path is None else jax.vmap(as_tree)(trail.path)
        return Solution(as_tree(x), value, trail.steps, trail.evaluations, code, path, trail.values)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _descend(rows: int | None, problem: Problem, settings: Any) -> tuple[Array, Array, Trail, Array]:
    stage, like, tol, max_steps = settings
    goal, trail = Goal(problem, tol, max_steps), Trail.begin(problem, rows)
    at, trail, code = run_automatic(goal, trail) if stage is None else run_optimizer(goal, stage, like, trail)
    if trail.path is not None and trail.values is not None:
        last = jnp.minimum(jnp.arange(len(trail.path)), trail.steps)
        trail = trail._replace(path=trail.path[last], values=trail.values[last])
    return at.x, at.value, trail, code


@functools.partial(_descend.defjvp, symbolic_zeros=True)
def _descend_jvp(rows: int | None, primals: Any, changes: Any) -> tuple[Any, Any]:
    with boundary.lenient_promotion():
        result = _descend(rows, *primals)
        return result, implicit.tangents(primals, changes, *result)

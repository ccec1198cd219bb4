"""`minimize` against SciPy on small problems, and the L-BFGS direction against Optax's on ResNet-50's tree.

python -m benchmarks.minimize [small] [first] [direction]
"""

import itertools
import multiprocessing
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from jax.flatten_util import ravel_pytree

import gradx
from benchmarks import timing
from benchmarks.timing import seconds
from benchmarks.trees import random_tree

TIMES = np.linspace(0, 4, 40)
SIGNAL = 3 * np.exp(-1.3 * TIMES) + 0.5 + 0.02 * np.random.default_rng(0).normal(size=40)


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def decay(b):
    return jnp.sum((b[0] * jnp.exp(-b[1] * TIMES) + b[2] - SIGNAL) ** 2)


def row(name, ours, theirs, *first):
    ratios = np.array(theirs) / np.array(ours)
    spread = f"{np.median(ratios):.1f}x ({ratios.min():.1f} to {ratios.max():.1f})"
    timing.row(name, f"{1e3 * np.median(ours):.4g}", f"{1e3 * np.median(theirs):.4g}", spread, *first)


def compare(name, fn, start):
    gradient = jax.jit(jax.value_and_grad(fn))

    def with_scipy(x0):
        return scipy.optimize.minimize(
            lambda x: tuple(map(np.asarray, gradient(x))), x0, jac=True, method="BFGS"
        )

    one = jax.jit(lambda x0: gradx.minimize(fn, x0))
    starts = start + np.random.default_rng(0).uniform(-0.9, 0.9, (1000, len(start)))
    for label, solve in ("under jit", one), ("called plainly", lambda x0: gradx.minimize(fn, x0)):
        first = seconds(lambda solve=solve: solve(start))
        np.testing.assert_allclose(solve(start).x, with_scipy(start).x, rtol=1e-4)
        times = [[seconds(lambda f=f: f(start).x) for f in (solve, solve, with_scipy)][1:] for _ in range(15)]
        row(f"{name}, {label}", *np.transpose(times), f"{first:.1f}")
    many = jax.jit(jax.vmap(one))
    first, ours, theirs, reached = seconds(lambda: many(starts)), [], [], []
    for part in np.split(starts, 5):
        ours.append(seconds(lambda: many(starts)))
        theirs.append(5 * seconds(lambda part=part: reached.extend(with_scipy(x0).fun for x0 in part)))
    found = many(starts)
    as_low = int((found.value <= np.array(reached) + 1e-8).sum())
    row(f"{name}, 1,000 starts ({found.message}; {as_low} as low as SciPy's)", ours, theirs, f"{first:.1f}")


def small():
    timing.header(
        "Small problems, float64",
        "problem",
        "gradx, ms",
        "SciPy BFGS, ms",
        "speed-up (range)",
        "first call, s",
    )
    with jax.enable_x64():
        compare("Rosenbrock, 2 variables", rosenbrock, np.array([-1.2, 1]))
        compare("decay fit, 3 variables", decay, np.ones(3))


def network(width):
    """A physics-informed network for u'' = -π² sin(π x), with u = 0 at both ends, and its start."""
    rng, sizes, points = np.random.default_rng(0), (1, width, width, 1), np.linspace(0, 1, 64)
    layers = [(rng.normal(size=(a, b)) / a**0.5, np.zeros(b)) for a, b in itertools.pairwise(sizes)]
    start, unravel = ravel_pytree(layers)

    def u(x, layers):
        for weights, bias in layers[:-1]:
            x = jnp.tanh(jnp.atleast_1d(x) @ weights + bias)
        return (x @ layers[-1][0] + layers[-1][1])[0]

    def loss(vector):
        layers = unravel(vector)
        bends = jax.vmap(jax.grad(jax.grad(u)), (0, None))(points, layers)
        return (
            jnp.mean((bends + np.pi**2 * np.sin(np.pi * points)) ** 2)
            + u(0.0, layers) ** 2
            + u(1.0, layers) ** 2
        )

    return loss, np.asarray(start)


def first_call(width, solver):
    """Seconds and value of a process's first solve."""
    jax.config.update("jax_enable_x64", True)
    fn, start = network(width) if width else (decay, np.ones(3))
    gradient, begun = jax.jit(jax.value_and_grad(fn)), time.perf_counter()
    if solver == "gradx":
        value = float(gradx.minimize(fn, start).value)
    else:
        value = scipy.optimize.minimize(lambda x: tuple(map(np.asarray, gradient(x))), start, jac=True).fun
    return time.perf_counter() - begun, value


def first():
    timing.header("The first call, float64", "problem", "gradx: s, value", "SciPy BFGS: s, value")
    for name, width in ("decay fit, 3 variables", 0), ("network, 286", 15), ("network, 481", 20):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            runs = pool.starmap(first_call, [(width, "gradx"), (width, "SciPy")] * 3, chunksize=1)
        medians = np.median(np.reshape(runs, (3, 2, 2)), axis=0)
        timing.row(name, *(f"{took:.1f}, {value:.0e}" for took, value in medians))


def direction():
    targets, runs, compiling = random_tree("resnet-50", 1), {}, {}
    slope = jax.jit(lambda param, target: (param - target) * (1 + 50 * target**2))
    for library in (gradx, optax):
        tx, params = library.lbfgs(0.5, linesearch=None), random_tree("resnet-50", 0)

        def step(params, state, grads, tx=tx, library=library):
            updates, state = tx.update(grads, state, params)
            return library.apply_updates(params, updates), state

        state = jax.tree.map(lambda x: jax.device_put(np.array(x)), tx.init(params))
        begun = time.perf_counter()
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, targets).compile()
        compiling[library], runs[library] = time.perf_counter() - begun, (compiled, params, state)
    times = {library: [] for library in runs}
    for _ in range(7):
        for library, (compiled, params, state) in runs.items():
            grads = jax.block_until_ready(jax.tree.map(slope, params, targets))
            begun = time.perf_counter()
            runs[library] = compiled, *jax.block_until_ready(compiled(params, state, grads))
            times[library].append(time.perf_counter() - begun)
    timing.header("L-BFGS on resnet-50, 10 pairs", "part", "gradx, ms", "Optax, ms", "speed-up (range)")
    row("direction and `apply_updates`", times[gradx][2:], times[optax][2:])
    row("tracing and compiling, once", [compiling[gradx]], [compiling[optax]])
    np.testing.assert_allclose(*(run[1]["head"]["kernel"] for run in runs.values()), atol=1e-3)


def main(parts=()):
    for part in (small, first, direction):
        if not parts or part.__name__ in parts:
            part()


if __name__ == "__main__":
    main(sys.argv[1:])

"""How many hard problems `minimize` solves with its defaults, and with how many evaluations.

    python -m benchmarks.cutest                  # CUTEst, from the sif2jax package
    python -m benchmarks.cutest --nist FOLDER    # NIST's nonlinear regression files, such as Misra1a.dat

These are counts, not times. Every solver calls the same compiled value, gradient and Hessian through a
callback, which counts: 1 for a value with its gradient, and n for a Hessian of n variables. It also means that
a solver compiles once for each size. `--cache FOLDER` keeps compiled problems and finished runs.
"""

import argparse
import functools
import importlib
import importlib.util
import pathlib
import pickle
import re
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize
from jax.experimental.serialize_executable import deserialize_and_load, serialize

import gradx
from benchmarks import timing

# Left out by default, for every solver: their evaluations take far longer than all the rest together.
SLOW = ["DMN15102LS", "DMN15103LS"]


def cutest_problems():
    """Name, function and start of each unconstrained problem of up to 100 variables."""
    # Importing the whole of sif2jax takes minutes, so its two outer packages are entered without running them.
    root = pathlib.Path(importlib.util.find_spec("sif2jax").origin).parent
    for name, folder in ("sif2jax", root), ("sif2jax.cutest", root / "cutest"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    module = importlib.import_module("sif2jax.cutest._unconstrained_minimisation")
    for problem in module.unconstrained_minimisation_problems:
        if problem.num_variables() <= 100:
            yield problem.name, lambda y, p=problem: p.objective(y, p.args), np.asarray(problem.y0, float)


def rational(b, x):
    split = (len(b) + 1) // 2
    return jnp.polyval(b[:split][::-1], x) / (1 + x * jnp.polyval(b[split:][::-1], x))


def cycle(x, period, cosine, sine):
    return cosine * jnp.cos(2 * jnp.pi * x / period) + sine * jnp.sin(2 * jnp.pi * x / period)


def peak(x, height, centre, width):
    return height * jnp.exp(-(((x - centre) / width) ** 2))


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: jnp.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": lambda b, x: b[0] + cycle(x, 12, *b[1:3]) + cycle(x, *b[3:6]) + cycle(x, *b[6:]),
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": lambda b, x: b[0] * jnp.exp(-b[1] * x) + peak(x, *b[2:5]) + peak(x, *b[5:]),
    "Hahn1 Kirby2 Thurber": rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: sum(b[i] * jnp.exp(-b[i + 1] * x) for i in (0, 2, 4)),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, heat: b[0] - b[1] * x * jnp.exp(-b[2] * heat),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / jnp.pi,
}


def nist_problems(folder):
    """Name, sum of squares, two starts and certified answer of each of NIST's files."""
    for names, model in MODELS.items():
        for name in names.split():
            lines = (pathlib.Path(folder) / f"{name}.dat").read_text().splitlines()
            table = np.array([line.split()[2:5] for line in lines if re.match(r"\s+b\d+ =", line)], float).T
            y, *x = np.loadtxt(lines[60:]).T
            y = np.log(y) if name == "Nelson" else y

            def squares(b, model=model, x=x, y=y):
                return jnp.sum((model(b, *map(jnp.asarray, x)) - y) ** 2)

            yield name, squares, table[:2], table[2]


class Meter:
    """The problem being solved, and the cost and value of each evaluation so far."""

    def load(self, compiled):
        self.first, self.second = compiled
        self.cost, self.log = 0, []

    def value_and_grad(self, x):
        value, grad = map(np.array, self.first(np.asarray(x)))
        self.cost += 1
        self.log.append((self.cost, float(value)))
        return value, grad

    def hessian(self, x):
        self.cost += x.size
        return np.array(self.second(np.asarray(x)))


METER = Meter()


@jax.custom_jvp
def value_and_grad(x):
    return jax.pure_callback(METER.value_and_grad, (x[0], x), x)


@value_and_grad.defjvp
def _(primals, tangents):
    (x,), (change,) = primals, tangents
    value, grad = value_and_grad(x)
    return (value, grad), (grad @ change, jax.pure_callback(METER.hessian, jnp.outer(x, x), x) @ change)


@jax.custom_jvp
def objective(x):
    return value_and_grad(x)[0]


@objective.defjvp
def _(primals, tangents):
    value, grad = value_and_grad(*primals)
    return value, grad @ tangents[0]


@jax.jit
def with_gradx(x0):
    solution = gradx.minimize(objective, x0)
    return solution.x, solution.converged


@jax.jit
def with_optax(x0):
    tx = optax.lbfgs()

    def steep(state):
        return jnp.abs(optax.tree.get(state, "grad")).max() > 1e-8

    def step(carry):
        x, state = carry
        value, grad = optax.value_and_grad_from_state(objective)(x, state=state)
        updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=objective)
        return x + updates, state

    def goes_on(carry):
        count = optax.tree.get(carry[1], "count")
        return (count == 0) | ((count < 1000) & steep(carry[1]))

    x, state = jax.lax.while_loop(goes_on, step, (x0, tx.init(x0)))
    return x, ~steep(state) & jnp.isfinite(x).all()


@jax.jit
def with_optimistix(x0):
    solver = optimistix.BFGS(rtol=1e-8, atol=1e-8)
    found = optimistix.minimise(lambda x, _: objective(x), solver, x0, max_steps=3000, throw=False)
    return found.value, found.result == optimistix.RESULTS.successful


def with_scipy(method, x0, **options):
    found = scipy.optimize.minimize(METER.value_and_grad, x0, jac=True, method=method, options=options)
    return found.x, found.success


SOLVERS = {
    "gradx.minimize": with_gradx,
    "SciPy BFGS": functools.partial(with_scipy, "BFGS"),
    "SciPy BFGS, gtol 1e-10": functools.partial(with_scipy, "BFGS", gtol=1e-10, maxiter=1000),
    "SciPy L-BFGS-B": functools.partial(with_scipy, "L-BFGS-B", maxiter=1000),
    "SciPy L-BFGS-B, gtol 1e-10, ftol 0": functools.partial(
        with_scipy, "L-BFGS-B", gtol=1e-10, ftol=0, maxiter=1000
    ),
    "Optax L-BFGS": with_optax,
    "Optimistix BFGS": with_optimistix,
}


def cached(folder, name, make):
    if folder is None:
        return make()
    if not (path := pathlib.Path(folder) / f"{name}.pk").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def compile_both(fn, x):
    return [serialize(jax.jit(f).lower(x).compile()) for f in (jax.value_and_grad(fn), jax.hessian(fn))]


def run_all(solvers, cases, cache):
    """For each solver, a record of its run on each case, which is a name, compiled functions and a start."""

    def run(solve, compiled, start):
        METER.load(compiled)
        x, claimed = map(np.asarray, solve(start))
        value = float(compiled[0](x.astype(start.dtype))[0])
        return {"x": x, "value": value, "claimed": bool(claimed), "cost": METER.cost, "log": METER.log}

    return {
        label: [
            cached(cache, f"{label}/{name}", functools.partial(run, SOLVERS[label], *case))
            for name, *case in cases
        ]
        for label in solvers
    }


def loaded(packed):
    return [deserialize_and_load(*one) for one in packed]


def cutest(solvers, cache, skip):
    packed = cached(cache, "cutest", lambda: [(n, compile_both(f, x), x) for n, f, x in cutest_problems()])
    packed = [case for case in packed if case[0] not in skip]
    runs = run_all(solvers, [(name, loaded(both), x) for name, both, x in packed], cache)
    values = np.array([[run["value"] for run in row] for row in runs.values()])
    best, first = np.nanmin(values, axis=0), np.array([run["log"][0][1] for run in runs[solvers[0]]])
    goals = best + 1e-6 * np.maximum(np.abs(best), np.minimum(first - best, 1))
    solved = values <= goals
    to_stop = np.array([[run["cost"] for run in row] for row in runs.values()])

    def first_within(run, goal):
        return next((cost for cost, value in run["log"] if value <= goal), np.inf)

    to_solve = np.where(solved, [list(map(first_within, row, goals)) for row in runs.values()], np.inf)
    columns = (
        "median evaluations to solve",
        "to stop",
        "gradx's over its, where both solve: to solve",
        "to stop",
    )
    timing.header(
        "CUTEst, unconstrained, up to 100 variables", "solver", f"solved, of {len(goals)}", *columns
    )
    for row, label in enumerate(runs):
        both = solved[0] & solved[row]
        ratios = [np.median(cost[0, both] / cost[row, both]) for cost in (to_solve, to_stop)]
        medians = f"{np.median(to_solve[row]):g} | {np.median(to_stop[row]):g}"
        print(f"| {label} | {solved[row].sum()} | {medians} | {ratios[0]:.2f} | {ratios[1]:.2f} |")
    print(
        f"\nNot solved by {solvers[0]}:",
        *(case[0] for case, ok in zip(packed, solved[0], strict=True) if not ok),
    )


def nist(solvers, folder, cache, dtype):
    def pack():
        return [(n, compile_both(f, c.astype(dtype)), s, c) for n, f, s, c in nist_problems(folder)]

    cases, answers = [], []
    for name, both, starts, answer in cached(cache, f"nist-{dtype}", pack):
        nudged = starts[0] * (1 + np.random.default_rng(1).uniform(-0.1, 0.1, (4, len(answer))))
        compiled = loaded(both)
        cases += [
            (f"{name}-{dtype}-{i}", compiled, x.astype(dtype)) for i, x in enumerate([*starts, *nudged])
        ]
        answers += [answer] * 6
    official = np.arange(len(cases)) % 6 < 2
    columns = f"4 digits, of NIST's {official.sum()} starts", f"of {(~official).sum()} nudged far starts"
    timing.header(
        f"NIST's certified fits, {dtype}",
        "solver",
        *columns,
        "claims success with under 2 digits",
        "median evaluations",
    )
    for label, row in run_all(solvers, cases, cache).items():
        errors = np.array(
            [np.abs(run["x"] / answer - 1).max() for run, answer in zip(row, answers, strict=True)]
        )
        right, wrong = errors <= 1e-4, np.array([run["claimed"] for run in row]) & ~(errors <= 1e-2)
        cost = np.median([run["cost"] for run in row])
        print(f"| {label} | {right[official].sum()} | {right[~official].sum()} | {wrong.sum()} | {cost:g} |")


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nist", metavar="FOLDER")
    parser.add_argument("--cache", metavar="FOLDER")
    parser.add_argument("--float32", action="store_true", help="for NIST's problems")
    parser.add_argument("--only", default="", help="a regular expression that picks solvers")
    parser.add_argument("--skip", nargs="*", default=SLOW, help="CUTEst problems to leave out")
    options = parser.parse_args(arguments)
    solvers = [label for label in SOLVERS if re.search(options.only, label)]
    jax.config.update("jax_enable_x64", not options.float32)
    warnings.simplefilter("ignore", RuntimeWarning)
    if options.nist:
        nist(solvers, options.nist, options.cache, "float32" if options.float32 else "float64")
    else:
        cutest(solvers, options.cache, options.skip)


if __name__ == "__main__":
    main(sys.argv[1:])

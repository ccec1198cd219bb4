"""How often `minimize` and SciPy misjudge their own result.

    python -m benchmarks.verdicts [--sizes 10 100] [--only REGEX] [--verbose]

Both have their default settings and 1,000 steps.
Each family is run at each size, in both precisions and in each of `UNITS`. The judge is SciPy's L-BFGS-B in
float64 and plain units, which goes on from a point near the result for as long as it can. A result is a minimum
if that lowers the value by less than 1e-5 of the whole fall from the start.
"""

import argparse
import collections
import re
import sys
import warnings

import jax
import numpy as np
import scipy.optimize

import gradx
from benchmarks import timing
from benchmarks.families import FAMILIES

# The factors on the variables and on the function. A pair is a range, over which the variables are spread.
UNITS = [(1, 1), (1, 1e-15), (1, 1e15), (1e-15, 1e-15), (1e15, 1e15), ((1e-6, 1e6), 1)]
COLUMNS = "runs", "reached a minimum", "false successes", "false failures"


def with_scipy(gradient, x0, dtype, *args, callback=None, **options):
    def evaluate(x):
        return [np.asarray(part, float) for part in gradient(x.astype(dtype), *args)]

    return scipy.optimize.minimize(
        evaluate, x0, jac=True, method="L-BFGS-B", callback=callback, options=options
    )


def compiled(make, size):
    """A problem's start, its value and gradient, and its value. Both take the units as arguments."""
    fn, start = make(size, np.random.default_rng(size))

    def in_units(x, unit, factor):
        return factor * fn(x / unit)

    return start, jax.jit(jax.value_and_grad(in_units)), in_units


def runs(make, size, has_minimum):
    """For each run of one problem: the solver, precision and units, and whether it claims and is a minimum."""
    # JAX remembers the type in which it first saw an array, so each precision has its own copy of the data.
    problems, rng = (
        {dtype: compiled(make, size) for dtype in (np.float32, np.float64)},
        np.random.default_rng(0),
    )
    start, exact, _ = problems[np.float64]

    plain, minima = (np.ones_like(start), np.float64(1)), []

    def is_minimum(x):
        if not has_minimum or not np.isfinite(x).all():
            return False
        with jax.enable_x64():
            first, value = (float(exact(point, *plain)[0]) for point in (start, x))

            def beaten(best):
                return not value - best <= 1e-5 * (first - best)

            def stop_once_beaten(intermediate_result):
                if beaten(intermediate_result.fun):
                    raise StopIteration

            if any(abs(value - known) <= 1e-6 * (first - known) for known in minima):
                return True
            near = x + 1e-3 * np.random.default_rng(1).normal(size=x.size)
            found = with_scipy(
                exact, near, float, *plain, callback=stop_once_beaten, ftol=1e-12, gtol=0, maxiter=500
            )
        minima.extend([] if beaten(found.fun) else [value])
        return not beaten(found.fun)

    for dtype, (_, gradient, fn) in problems.items():
        for spread, factor in UNITS:
            unit = 10 ** rng.uniform(*np.log10(np.broadcast_to(spread, 2)), start.size)
            x0, args = (start * unit).astype(dtype), (unit.astype(dtype), dtype(factor))
            with jax.enable_x64(dtype == np.float64):
                ours = jax.device_get(gradx.minimize(fn, x0, args=args))
                theirs = with_scipy(gradient, x0, dtype, *args, maxiter=1000)
            case = dtype.__name__, spread, factor
            note = f"{gradx.Status(ours.code)}, {ours.steps} steps, {ours.evaluations} evaluations"
            yield "gradx", case, bool(ours.converged), is_minimum(ours.x / unit), note
            yield "SciPy", case, theirs.success, is_minimum(theirs.x / unit), theirs.message


def main(arguments=(), families=FAMILIES):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", nargs="*", type=int, default=[10, 100, 1000, 10_000])
    parser.add_argument("--only", default="", help="a regular expression that picks families")
    parser.add_argument("--verbose", action="store_true", help="list the runs that gradx got wrong or missed")
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore", RuntimeWarning)
    counts = collections.defaultdict(lambda: np.zeros(len(COLUMNS), int))
    for kind, makers in families.items():
        for make in (make for make in makers if re.search(options.only, make.__name__)):
            for size in options.sizes:
                has_minimum = kind != "no minimum"
                for solver, case, claimed, true, note in runs(make, size, has_minimum):
                    tally = [1, true, claimed and not true, true and not claimed]
                    groups = kind, case[0], "plain units" if case[1:] == (1, 1) else "other units", "all"
                    for group in groups:
                        counts[group, solver] += tally
                    if options.verbose and solver == "gradx" and (claimed != true or has_minimum > true):
                        print(make.__name__, size, *case, f"minimum: {true};", note, file=sys.stderr)
    columns = [f"{column}: gradx; SciPy" for column in COLUMNS[1:]]
    timing.header("False verdicts, beside SciPy's L-BFGS-B", "problems", COLUMNS[0], *columns)
    for group in (*families, "float32", "float64", "plain units", "other units", "all"):
        ours, theirs = counts[group, "gradx"], counts[group, "SciPy"]
        timing.row(group, ours[0], *(f"{a}; {b}" for a, b in zip(ours[1:], theirs[1:], strict=True)))


if __name__ == "__main__":
    main(sys.argv[1:])

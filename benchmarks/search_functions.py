"""How near `search` and Optuna's TPE come to the minima of standard test functions, at equal trials."""

import argparse
import time

import numpy as np

import gradx
from benchmarks.timing import header, row
from gradx import integer, log_uniform, uniform
from gradx.sweeps.dimensions import Interval
from gradx.sweeps.spaces import columns_at

BUDGETS = 32, 64, 128
# Anything nearer than this to the minimum counts as this near, so that an exact hit has a logarithm.
FLOOR = 1e-4


def branin(x, y):
    valley = y - 5.1 * x**2 / (4 * np.pi**2) + 5 * x / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x) + 10 - 0.397887


def hartmann(**point):
    rates = [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
    centres = [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
    squares = (vector(point) - np.array(centres) / 1e4) ** 2
    return 3.32237 - np.exp(-(rates * squares).sum(axis=1)) @ [1, 1.2, 3, 3.2]


def rosenbrock(**point):
    x = vector(point)
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def ackley(**point):
    x = vector(point)
    return 20 + np.e - 20 * np.exp(-0.2 * np.sqrt(np.mean(x**2))) - np.exp(np.mean(np.cos(2 * np.pi * x)))


def styblinski_tang(**point):
    x = vector(point)
    return np.sum(x**4 - 16 * x**2 + 5 * x) / 2 + 39.166166 * len(x)


def levy(**point):
    w = 1 + (vector(point) - 1) / 4
    middle = np.sum((w[:-1] - 1) ** 2 * (1 + 10 * np.sin(np.pi * w[:-1] + 1) ** 2))
    return np.sin(np.pi * w[0]) ** 2 + middle + (w[-1] - 1) ** 2 * (1 + np.sin(2 * np.pi * w[-1]) ** 2)


def rastrigin(**point):
    x = vector(point)
    return np.sum(10 + x**2 - 10 * np.cos(2 * np.pi * x))


def sphere(rate, **point):
    return (np.log10(rate) + 2) ** 2 + np.sum(vector(point) ** 2)


def vector(point):
    """A category is a number written as a string, so that neither tuner knows of an order."""
    return np.array([float(value) for value in point.values()])


def names(prefix, count, dimension):
    return {f"{prefix}{index}": dimension for index in range(count)}


def categories(*numbers):
    return gradx.choice([str(number) for number in numbers])


# Each has the minimum 0.
FUNCTIONS = {
    "Branin, 2 real": (branin, {"x": uniform(-5, 10), "y": uniform(0, 15)}),
    "Hartmann, 6 real": (hartmann, names("x", 6, uniform(0, 1))),
    "Rosenbrock, 4 real": (rosenbrock, names("x", 4, uniform(-2, 2))),
    "Styblinski-Tang, 5 real": (styblinski_tang, names("x", 5, uniform(-5, 5))),
    "Rastrigin, 4 real": (rastrigin, names("x", 4, uniform(-4, 6))),
    "Levy, 3 real, 3 integer": (levy, names("x", 3, uniform(-10, 10)) | names("i", 3, integer(-10, 10))),
    "Rosenbrock, 5 integer": (rosenbrock, names("i", 5, integer(-5, 10))),
    "Ackley, 2 real, 3 categorical": (
        ackley,
        names("x", 2, uniform(-3, 5)) | names("c", 3, categories(2, -1, 3, 0, -2)),
    ),
    "Levy, 6 categorical": (levy, names("c", 6, categories(4, -8, 1, 7, -2, -5))),
    "Sphere, 3 real, 2 integer, 2 categorical": (
        sphere,
        {"rate": log_uniform(1e-5, 1)}
        | names("x", 2, uniform(-2, 3))
        | names("i", 2, integer(-3, 6))
        | names("c", 2, categories(1, 0, -2, 1.5)),
    ),
}


def search(function, ranges, seed):
    """The scores in the order tried. Up to 128 trials, a smaller search is the start of a larger one."""
    plan = gradx.search(BUDGETS[-1], key=seed, **ranges).parts[0].search
    tried, scores = np.zeros((0, len(ranges))), []
    while len(tried) < plan.n:
        batch = plan.next_batch(tried, np.array(scores))
        columns = columns_at(plan.priors, batch)
        for index in range(len(batch)):
            scores.append(function(**{name: column[index] for name, column in columns.items()}))
        tried = np.vstack([tried, batch])
    return scores


def tpe(function, ranges, seed):
    import optuna

    def suggest(trial, name, dimension):
        if not isinstance(dimension, Interval):
            return trial.suggest_categorical(name, dimension.values.tolist())
        method = trial.suggest_int if dimension.whole else trial.suggest_float
        return method(name, dimension.low, dimension.high, log=dimension.log)

    def objective(trial):
        return function(**{name: suggest(trial, name, dimension) for name, dimension in ranges.items()})

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=BUDGETS[-1])
    return [trial.value for trial in study.trials]


def measure(tuner, function, ranges, repeats):
    """At each budget, the geometric mean of the best score, and the processor's milliseconds for a trial."""
    began = time.process_time()
    scores = np.array([tuner(function, ranges, seed) for seed in range(repeats)])
    milliseconds = 1e3 * (time.process_time() - began) / scores.size
    best = [scores[:, :budget].min(axis=1).clip(FLOOR) for budget in BUDGETS]
    return np.exp(np.log(best).mean(axis=1)), milliseconds


def main(repeats=20):
    columns = [f"{tuner}, {budget}" for budget in BUDGETS for tuner in ("search", "TPE")]
    header("The best score's distance from the minimum", "function", *columns, "search, ms", "TPE, ms")
    ratios = []
    for name, (function, ranges) in FUNCTIONS.items():
        ours, our_time = measure(search, function, ranges, repeats)
        theirs, their_time = measure(tpe, function, ranges, repeats)
        cells = [f"{score:.2g}" for pair in zip(ours, theirs, strict=True) for score in pair]
        row(name, *cells, f"{our_time:.1f}", f"{their_time:.1f}")
        ratios.append(ours / theirs)
    header("The distance of search over that of TPE", "trials", "geometric mean", "nearer on")
    for budget, column in zip(BUDGETS, np.transpose(ratios), strict=True):
        row(budget, f"{np.exp(np.log(column).mean()):.2f}", f"{(column < 1).sum()} of {len(column)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20)
    main(**vars(parser.parse_args()))

"""How good a model `search`, `halving` and Optuna find for the same training. Every trial runs live."""

import argparse
import functools
import importlib.util
import json
import warnings
from pathlib import Path

import numpy as np
from scipy import stats

import gradx
from benchmarks.search_tasks import STEPS, TASKS, with_optuna
from benchmarks.timing import header, row

REFERENCE, RESCORED, FRESH_SEEDS, FRESH_KEY = 8192, 256, 8, 1000
GP_REPEATS = 3


def best_of(study, *budgets):
    done = [trial for trial in study.trials if trial.state.name == "COMPLETE"]
    return [min(done[:budget], key=lambda trial: trial.value).params for budget in budgets]


def tpe(task, seed):
    import optuna

    return best_of(with_optuna(task, optuna.samplers.TPESampler(seed=seed), 128, seed), 32, 64, 128)


def gp(task, seed):
    import optuna

    with warnings.catch_warnings(action="ignore"):  # It warns of every infinite score.
        return best_of(with_optuna(task, optuna.samplers.GPSampler(seed=seed), 64, seed), 32, 64)


def hyperband(task, seed):
    import optuna

    pruner = optuna.pruners.HyperbandPruner(STEPS // 9, STEPS, 3)
    return best_of(with_optuna(task, optuna.samplers.TPESampler(seed=seed), 64, seed, pruner), None)


def search(task, seed):
    """These budgets have batches of one size, so the smaller searches are the start of the largest."""
    result = task.sweep(gradx.search(64, key=seed, **task.ranges), key=seed)
    return [result.space[int(np.argmin(result.mean_scores[:n]))] for n in (32, 48, 64)]


def halved_search(task, seed):
    found = []
    for n in (32, 48):
        result = task.sweep(gradx.search(n, key=seed, **task.ranges), key=seed, strategy=gradx.halving())
        assert result.steps.sum() <= n * STEPS
        found.append(result.best.hyperparams)
    return found


CONTENDERS = {
    search: ["search(32)", "search(48)", "search(64)"],
    halved_search: ["search(32), halving", "search(48), halving"],
    tpe: ["TPE, 32", "TPE, 64", "TPE, 128"],
    gp: ["GP, 32", "GP, 64"],
    hyperband: ["Hyperband, 64"],
}


def fresh_scores(task, points):
    columns = {name: [point[name] for point in points] for name in task.ranges}
    return task.sweep(columns, seeds=FRESH_SEEDS, key=FRESH_KEY, chunk_size=1).mean_scores


def reference(task):
    """The Sobol points' scores under one seed, and with the best of them scored again on the fresh seeds."""
    space = gradx.sample(REFERENCE, **task.ranges)
    once = task.sweep(space, chunk_size=1).mean_scores
    best, again = np.argsort(once)[:RESCORED], once.copy()
    again[best] = fresh_scores(task, [space[point] for point in best])
    return [once.tolist(), again.tolist()]


def winners(contender, repeats, task):
    """By repeat and budget, the winner's score on the fresh seeds."""
    points = [point for seed in range(repeats) for point in contender(task, seed)]
    return fresh_scores(task, points).reshape(repeats, -1).tolist()


def subsets(size, repeats):
    return [np.random.default_rng(seed).permutation(REFERENCE)[:size] for seed in range(repeats)]


def halving(repeats, task):
    """For each set of 243 of the Sobol points, the place of the winner in it, and the share of the steps taken."""
    space = gradx.sample(REFERENCE, **task.ranges)
    results = (
        task.sweep({name: space[name][points] for name in space.names}, strategy=gradx.halving())
        for points in subsets(243, repeats)
    )
    return [[result.best.index, result.steps.mean() / STEPS] for result in results]


def remembered(cache, name, what, measure):
    path = cache and Path(cache, f"{name}-{what}.json")
    if path and path.exists():
        return np.array(json.loads(path.read_text()))
    found = measure(TASKS[name]())
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(found))
    return np.array(found)


def geometric_mean(values, axis=None):
    return np.exp(np.log(values).mean(axis=axis))


def ratio(ours, theirs):
    """The geometric mean of ranks over ranks, each by task and repeat, with its 95% interval."""
    gaps = np.log(ours) - np.log(theirs)
    tasks, repeats = gaps.shape
    error = (
        stats.t.ppf(0.975, tasks * (repeats - 1)) * np.sqrt(gaps.var(axis=1, ddof=1).sum() / repeats) / tasks
    )
    low, middle, high = np.exp(gaps.mean() + np.array([-error, 0, error]))
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def quality(tasks, repeats, measured, searches_only):
    contenders = [one for one in CONTENDERS if one is not gp or importlib.util.find_spec("torch")]
    if searches_only:
        contenders = [search, halved_search, tpe]
    labels = [label for contender in contenders for label in CONTENDERS[contender]]
    ranks = {}
    for name in tasks:
        once, again = measured(name, "reference", reference)
        for contender in contenders:
            count = min(repeats, GP_REPEATS) if contender is gp else repeats
            scores = measured(name, contender.__name__, functools.partial(winners, contender, count))
            for label, column in zip(CONTENDERS[contender], scores.T, strict=True):
                ranks[name, label] = 100 * ((again < column[:, None]).sum(axis=1) + 1) / (REFERENCE + 1)
        luckiest = [points[np.argmin(once[points])] for points in subsets(64, repeats)]
        ranks[name, "random, 64"] = 100 * (again <= again[luckiest, None]).sum(axis=1) / REFERENCE
    labels.append("random, 64")
    header(f"The winner's rank among {REFERENCE:,} Sobol points, in percent", "task", *labels)
    groups = {name: [name] for name in tasks}
    if len(tasks) == len(TASKS):
        groups |= {"**the first four**": tasks[:4], "**the unseen four**": tasks[4:]}
    groups["**all**"] = tasks
    for title, names in groups.items():
        row(title, *(f"{geometric_mean([ranks[name, label] for name in names]):.2f}" for label in labels))
    pairs = [(label, "TPE, 128") for label in (*CONTENDERS[halved_search], "search(64)")]
    pairs += [(label, label.removesuffix(", halving")) for label in CONTENDERS[halved_search]]
    header("One rank over another, with a 95% interval", "task", *(" / ".join(pair) for pair in pairs))
    for title, names in groups.items():
        row(title, *(ratio(*([ranks[name, label] for name in names] for label in pair)) for pair in pairs))


def early_stopping(tasks, repeats, measured):
    columns = ["task", "median rank", "worst rank", "in the best 3%", "share of the steps"]
    header("The true rank of halving's winner among 243 points", *columns)
    for name in tasks:
        once, _ = measured(name, "reference", reference)
        places, work = measured(name, "halving", functools.partial(halving, repeats)).T
        pairs = zip(subsets(243, repeats), places.astype(int), strict=True)
        ranks = np.array([1 + (once[points] < once[points[place]]).sum() for points, place in pairs])
        row(
            name,
            f"{np.median(ranks):g}",
            ranks.max(),
            f"{(ranks <= 7).sum()} of {repeats}",
            f"{work.mean():.0%}",
        )


def main(tasks=tuple(TASKS), repeats=20, cache=None, searches_only=False):
    measured = functools.partial(remembered, cache)
    quality(tasks, repeats, measured, searches_only)
    if not searches_only:
        early_stopping(tasks, repeats, measured)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--cache", help="a folder that keeps each contender's results, to run in parts")
    parser.add_argument(
        "--searches-only", action="store_true", help="only search, with and without halving, and TPE"
    )
    main(**vars(parser.parse_args()))

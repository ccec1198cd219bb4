"""The seconds that `search` and default `halving` take, beside Optuna's TPE and one hand-written `vmap`.

Each contender runs in a new process, with compiling included and imports left out.
"""

import argparse
import dataclasses
import json
import statistics
import subprocess
import sys
import time

import jax
import numpy as np

import gradx
from benchmarks import search_tasks, sweep_tasks
from benchmarks.search_tasks import with_optuna
from benchmarks.timing import header, row, seconds
from gradx.sweeps.limits import host_cores


def wide_digits():
    """The first task, with all the images and two layers of 256, so that training outweighs compiling."""
    task = sweep_tasks.digits()
    init = search_tasks.network(64, 256, 256, 10)
    return dataclasses.replace(
        search_tasks.few_digits(), init=init, train=task.train, validation=task.validation
    )


TASKS = {name: search_tasks.TASKS[name] for name in ("few_digits", "spirals")} | {"wide_digits": wide_digits}


def tpe(task):
    import optuna

    (start, advance), values = task.jitted, gradx.sample(1, **task.ranges)[0]
    advance(
        values, start(values, jax.random.key(0)), task.order(0), 0, 0
    )  # Or every thread would compile it.
    with_optuna(task, optuna.samplers.TPESampler(seed=0), 128, 0, jobs=host_cores())


def one_vmap(task):
    trials = jax.jit(jax.vmap(task.trial, (0, None, None)))
    return trials(gradx.sample(243, **task.ranges).columns, jax.random.key(0), task.order(0))


CONTENDERS = {
    "tpe": tpe,
    "search": lambda task: task.sweep(gradx.search(64, **task.ranges)).scores,
    "vmap": one_vmap,
    "halving": lambda task: task.sweep(gradx.sample(243, **task.ranges), strategy=gradx.halving()).scores,
}


def run(contender, name, again):
    """Prints the seconds of a first call and, if asked, of a second, which compiles nothing."""
    import optuna  # noqa: F401
    import scipy.stats  # noqa: F401

    task = TASKS[name]()
    jax.jit(lambda key: key)(jax.random.key(0)).block_until_ready()
    print(json.dumps([seconds(lambda: CONTENDERS[contender](task)) for _ in range(1 + int(again))]))


def compare(theirs, ours, name, repeats, again):
    def measure(contender):
        command = [sys.executable, "-m", __spec__.name, "--run", contender, name, str(int(again))]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    times = np.median([[measure(theirs), measure(ours)] for _ in range(repeats)], axis=0)
    return [cell for a, b in times.T for cell in (f"{a:.2f}", f"{b:.2f}", f"**{a / b:.1f}**")]


def choosing():
    header("Choosing a batch of six hyperparameters", "trials so far", "batch", "seconds")
    for trials in (100, 2000):
        plan = gradx.search(trials + 64, **search_tasks.spirals().ranges).parts[0].search
        generator = np.random.default_rng(0)
        tried = generator.random((trials, 6))
        scores = ((tried - 0.3) ** 2).sum(axis=1) + 0.05 * generator.normal(size=trials)
        times = []
        for _ in range(5):
            began = time.perf_counter()
            batch = plan.next_batch(tried, scores)
            times.append(time.perf_counter() - began)
        row(f"{trials:,}", len(batch), f"{statistics.median(times):.3f}")


def main(repeats=1):
    columns = ["TPE, 128", "search(64)", "times faster"]
    header("Seconds to tune", "task", *columns, *(f"{column}, compiled" for column in columns))
    for name in TASKS:
        row(name, *compare("tpe", "search", name, repeats, again=True))
    header("Seconds for 243 points", "task", "one vmap", "halving()", "times faster")
    for name in TASKS:
        row(name, *compare("vmap", "halving", name, repeats, again=False))
    choosing()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    run(*options.run) if options.run else main(options.repeats)

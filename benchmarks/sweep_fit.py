"""`fit` beside the loops that people write over Optax: a `scan` for arrays, and a jitted step for a loader."""

import functools
import time

import jax
import numpy as np
import optax

import gradx
from benchmarks.sweep_contenders import optax_step
from benchmarks.sweep_tasks import TASKS
from benchmarks.sweeps import spread
from benchmarks.timing import header, row
from gradx.drivers.data import shuffled


def contenders(task, steps):
    """For each kind of data, gradx and Optax. Each returns its losses."""
    params, tx = task.init(jax.random.key(0)), optax.adamw(1e-3)
    order = shuffled((0, 0), len(task.train[0]), task.batch_size)(0, steps)
    batches = [tuple(column[rows] for column in task.train) for rows in order]

    @jax.jit
    def scan(params, data, order):
        return jax.lax.scan(optax_step(task, tx, data), (params, tx.init(params)), order)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry, batch):
        return optax_step(task, tx, batch)(carry, slice(None))

    def loop():
        carry, losses = (jax.device_put(params, may_alias=False), tx.init(params)), []
        for batch in batches:
            carry, loss = step(carry, batch)
            losses.append(loss)
        return np.array([np.asarray(loss) for loss in losses])

    def fit(*data):
        return gradx.fit(task.loss, params, gradx.adamw(1e-3), *data, progress=False).losses

    return {
        "arrays": (
            lambda: fit(task.train, steps, task.batch_size),
            lambda: np.asarray(scan(params, task.train, order)[1]),
        ),
        "loader": (lambda: fit(iter(batches), steps), loop),
    }


def clock(function):
    began = time.perf_counter()
    return function(), time.perf_counter() - began


def main():
    names = [
        "task",
        "steps",
        "data",
        "first call, s: fit",
        "Optax",
        "later calls, s: fit",
        "Optax",
        "times faster",
    ]
    header("One training run", *names)
    for name, steps in [("line", 5000), ("digits", 2000), ("digits, 2 x 1000", 60)]:
        for kind, pair in contenders(TASKS[name](), steps).items():
            (ours, our_first), (theirs, their_first) = map(clock, pair)
            np.testing.assert_allclose(ours[:10], theirs[:10], rtol=1e-3)
            seconds = np.array([[clock(function)[1] for function in pair] for _ in range(3)])
            later = (f"{median:.3f}" for median in np.median(seconds, axis=0))
            row(
                name,
                steps,
                kind,
                f"{our_first:.2f}",
                f"{their_first:.2f}",
                *later,
                spread(seconds[:, 1] / seconds[:, 0]),
            )


if __name__ == "__main__":
    main()

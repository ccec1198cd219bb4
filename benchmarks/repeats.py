"""What a repeated call of a driver costs beyond its steps, and what many calls with fresh functions leave behind."""

import gc
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradx
from benchmarks.sweep_tasks import TASKS
from benchmarks.timing import header, row

CALLS = 1000


def overheads():
    task = TASKS["digits"]()
    params = task.init(jax.random.key(0))

    def fit(library):
        return gradx.fit(
            lambda *inputs: task.loss(*inputs), params, library.adamw(1e-3), task.train, 1, task.batch_size
        )

    def sweep(library):
        space = {"learning_rate": np.random.uniform(1e-3, 1e-2, 2)}
        return gradx.sweep(
            lambda *inputs: task.loss(*inputs),
            task.init,
            library.adamw,
            task.train,
            space,
            1,
            task.batch_size,
        )

    header("A call of one step on digits, with a fresh loss", "driver", "optimizer", "first, s", "again, s")
    for driver in (fit, sweep):
        for library in (gradx, optax):
            seconds = []
            for _ in range(12):
                began = time.perf_counter()
                driver(library)
                seconds.append(time.perf_counter() - began)
            row(driver.__name__, library.__name__, f"{seconds[0]:.2f}", f"{np.median(seconds[1:]):.3f}")


def held():
    """Resident megabytes and memory maps. It needs Linux."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return f"{pages * 4096 / 1e6:.0f}", Path("/proc/self/maps").read_text().count("\n")


def leftovers():
    def bowl(target, weight=2.0):
        return lambda x, batch=None: (
            weight * jnp.sum(jax.nn.relu(x - target) ** 2) + jnp.sum((x - target) ** 2)
        )

    rates = {"learning_rate": [0.1, 0.2]}
    calls = {
        "fit": lambda fn: gradx.fit(fn, np.zeros(3), optax.adam(0.1), None, 2),
        "sweep": lambda fn: gradx.sweep(fn, lambda key: jnp.zeros(3), optax.adam, None, rates, 2),
        "map_trials": lambda fn: gradx.map_trials(lambda learning_rate: fn(learning_rate), rates),
        "minimize": lambda fn: gradx.minimize(fn, np.zeros(3)),
    }
    cases = [(name, call, False) for name, call in calls.items()] + [
        ("fit, each a new program", calls["fit"], True)
    ]
    header(f"After 200 and {CALLS:,} calls with fresh functions", "driver", "MB", "maps", "MB", "maps")
    for name, call, is_new in cases:
        figures = []
        for number in range(1, CALLS + 1):
            call(bowl(np.full(3, number, np.float32), 2.0 + number * is_new))
            if number in (200, CALLS):
                figures += held()
        row(name, *figures)


def main():
    overheads()
    leftovers()


if __name__ == "__main__":
    main()

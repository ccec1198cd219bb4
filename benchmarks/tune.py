"""What `tune` adds to a function's own time: beside `map_trials` if it is traceable, and for each plain trial."""

import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import gradx
from benchmarks.timing import header, interleaved, milliseconds, ratio, row
from gradx.drivers import cache

X = np.random.default_rng(0).normal(size=(256, 8)).astype(np.float32)
RANGES = {"rate": gradx.log_uniform(1e-3, 1), "decay": gradx.uniform(0.5, 0.99)}


def learn(key, rate, decay, steps=300):
    def loss(params):
        return jnp.mean((jnp.tanh(X @ params[0]) @ params[1] - jnp.sin(X.sum(axis=1))) ** 2)

    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params), state)
        return (gradx.apply_updates(params, updates), state), None

    tx, params = gradx.adam(rate, decay), (jax.random.normal(key, (8, 16)) / 3, jnp.zeros(16))
    return loss(jax.lax.scan(step, (params, tx.init(params)), length=steps)[0][0])


def plain(rate, decay):
    return float(np.log10(rate) + 2) ** 2 + (decay - 0.9) ** 2


def traceable():
    header("A traceable function", "trials", "call", "map_trials, ms", "tune, ms", "tune / map_trials")
    for points in (16, 128):
        space = gradx.sample(points, **RANGES)
        for call, before in {"first": cache.clear, "later": lambda: None}.items():
            contenders = {
                driver.__name__: lambda driver=driver, before=before, space=space: (
                    before(),
                    driver(learn, space, seeds=2),
                )[0]
                for driver in (gradx.map_trials, gradx.tune)
            }
            times = interleaved(contenders, rounds=7)
            row(
                2 * points,
                call,
                *map(milliseconds, times.values()),
                ratio(times["tune"], times["map_trials"]),
            )


def milliseconds_a_trial(space, **options):
    began = time.perf_counter()
    gradx.tune(plain, space, **options)
    return f"{1e3 * (time.perf_counter() - began) / len(space):.2g}"


def overhead():
    header("A plain function that takes no time", "space", "ms a trial", "with a folder")
    gradx.tune(plain, gradx.search(12, **RANGES))  # It imports SciPy.
    for make, points in [(gradx.sample, 100), (gradx.sample, 1000), (gradx.search, 100), (gradx.search, 400)]:
        space = make(points, **RANGES)
        with tempfile.TemporaryDirectory() as folder:
            saving = milliseconds_a_trial(space, checkpoint_dir=folder)
        row(f"{make.__name__}({points})", milliseconds_a_trial(space), saving)


def main():
    traceable()
    overhead()


if __name__ == "__main__":
    main()

"""`fit` under `jit`, `vmap` and `grad` beside a hand-written `scan` over Optax, and what its logging costs."""

import functools
import math
from unittest import mock

import jax
import numpy as np
import optax

import gradx
from benchmarks.sweep_contenders import optax_step
from benchmarks.sweep_tasks import TASKS
from benchmarks.timing import header, interleaved, milliseconds, ratio, row, seconds
from gradx.drivers.data import shuffled

RATES = np.geomspace(1e-4, 1e-2, 8, dtype=np.float32)
TRANSFORMS = {
    "jit": (lambda train: train, RATES[4]),
    "vmap of 8": (jax.vmap, RATES),
    "grad": (functools.partial(jax.value_and_grad, has_aux=True), RATES[4]),
}


def trainers(task, steps):
    """From a rate to the final validation loss and every step's loss.

    One `scan` leaves the losses out, which `fit` needs to notice a divergence. Another keeps only √steps carries for
    its gradient, as `fit` does.
    """
    params, data = task.init(jax.random.key(0)), jax.device_put(task.train)
    order = shuffled((0, 0), len(task.train[0]), task.batch_size)(0, steps)

    def fit(rate):
        run = gradx.fit(task.loss, params, gradx.adamw(rate), data, steps, task.batch_size)
        return task.evaluate(run.params), run.losses

    def scan(rate, rows=order):
        tx = optax.adamw(rate, eps_root=1e-30)  # Without it, Optax's gradient is NaN.
        step = optax_step(task, tx, data)
        body = (
            step
            if rows.ndim == 2
            else jax.checkpoint(functools.partial(jax.lax.scan, step), prevent_cse=False)
        )
        (last, _), losses = jax.lax.scan(body, (params, tx.init(params)), rows)
        return task.evaluate(last), losses

    return {
        "fit": fit,
        "scan": scan,
        "scan without losses": lambda rate: (scan(rate)[0], None),
        "scan with checkpoints": functools.partial(
            scan, rows=order.reshape(math.isqrt(steps), -1, task.batch_size)
        ),
    }


def transforms():
    columns = "ms: fit", "scan", "times faster", "first call, s: fit", "scan", "temporaries, MB: fit", "scan"
    header("A transformed fit", "task", "steps", "under", "against", *columns)
    for name, steps in [("line", 2500), ("digits", 400), ("digits, 2 x 400", 100)]:
        functions = trainers(TASKS[name](), steps)
        for under, (transform, rate) in TRANSFORMS.items():
            calls, first, memory = {}, {}, {}
            for contender in (
                "fit",
                "scan",
                "scan with checkpoints" if under == "grad" else "scan without losses",
            ):
                jitted = jax.jit(transform(lambda rate, train=functions[contender]: train(rate)))
                calls[contender] = functools.partial(jitted, rate)
                first[contender] = seconds(calls[contender])
                memory[contender] = jitted.lower(rate).compile().memory_analysis().temp_size_in_bytes / 1e6
            ours, theirs = (jax.tree.leaves(calls[contender]())[1] for contender in ("fit", "scan"))
            np.testing.assert_allclose(ours[..., :10], theirs[..., :10], rtol=1e-3)
            times = interleaved(calls, rounds=11)
            for peer in list(calls)[1:]:
                pairs = [
                    (milliseconds(times["fit"]), milliseconds(times[peer]), ratio(times[peer], times["fit"])),
                    (
                        f"{first['fit']:.2f}",
                        f"{first[peer]:.2f}",
                        f"{memory['fit']:.1f}",
                        f"{memory[peer]:.1f}",
                    ),
                ]
                row(name, steps, under, peer, *pairs[0], *pairs[1])


def logging():
    header(
        "What logging costs a plain fit of 2,000 steps",
        "task",
        "optimizer",
        "logged",
        "ms",
        "time over no logging",
    )
    for name in ("digits", "line"):
        task = TASKS[name]()
        params, adamw = task.init(jax.random.key(0)), gradx.adamw(gradx.cosine_decay_schedule(1e-3, 2000))

        def fit(tx, task=task, params=params):
            return gradx.fit(task.loss, params, tx, task.train, 2000, task.batch_size, progress=False).losses

        def unlogged(tx):
            with mock.patch("gradx.drivers.readings.readings", lambda *_: {}):
                return fit(tx)

        for title, tx in {
            "AdamW": adamw,
            "clip + AdamW": gradx.chain(gradx.clip_by_global_norm(1.0), adamw),
        }.items():
            calls = {
                "nothing": functools.partial(unlogged, tx),
                "the rate": functools.partial(fit, tx),
                "the rate and both norms": functools.partial(fit, gradx.with_norms(tx)),
            }
            times = interleaved(calls, rounds=15)
            for logged in list(calls)[1:]:
                row(name, title, logged, milliseconds(times[logged]), ratio(times[logged], times["nothing"]))


def main():
    transforms()
    logging()


if __name__ == "__main__":
    main()

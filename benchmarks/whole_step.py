"""A whole train step, in which the model takes most of the time, and the two limits on an optimizer's speed."""

import statistics

import jax
import jax.numpy as jnp
import optax

import gradx
from benchmarks import timing
from benchmarks.cases import CASES
from benchmarks.stepping import Run, check_same_numbers
from benchmarks.trees import random_tree


def trainer(lib, tx, width, rows):
    keys = jax.random.split(jax.random.key(0), 5)
    params, batch = (
        [jax.random.normal(key, (width, width)) / width**0.5 for key in keys[1:]],
        jax.random.normal(keys[0], (rows, width)),
    )

    def loss(params, x):
        for kernel in params:
            x = jnp.tanh(x @ kernel)
        return jnp.mean(x**2)

    @jax.jit(donate_argnums=0)
    def step(carry, batch):
        updates, state = tx.update(jax.grad(loss)(carry[0], batch), carry[1], carry[0])
        return lib.apply_updates(carry[0], updates), state

    carry = [(params, tx.init(params))]

    def run():
        carry[0] = step(carry[0], batch)
        return carry[0][0]

    return run


def whole_steps():
    columns = "plain SGD, ms", "Optax, ms", "gradx, ms", "speed-up"
    timing.header("A whole step of a 4-layer MLP with clip + AdamW", "width", "batch", *columns)
    for width, rows in [(128, 64), (1536, 16), (1536, 256)]:
        runs = {lib.__name__: trainer(lib, CASES["clip + adamw"](lib), width, rows) for lib in (optax, gradx)}
        check_same_numbers("whole step", runs["gradx"](), runs["optax"]())
        times = timing.interleaved({"floor": trainer(optax, optax.sgd(1e-3), width, rows)} | runs)
        timing.row(
            width,
            rows,
            *map(timing.milliseconds, times.values()),
            timing.ratio(times["optax"], times["gradx"]),
        )


def bandwidth(tree="resnet-50"):
    """Each step's least traffic: it reads the gradients once, and reads and writes the params and state once."""
    arrays = [random_tree(tree, 0)]
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(arrays))
    negate = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)

    def copy():
        arrays[0] = negate(arrays[0])
        return arrays

    timing.header(
        f"Share of the bandwidth limit, {tree}",
        "case",
        "GB/s of an in-place pass",
        "limit, ms",
        "gradx, ms",
        "share",
    )
    for case in ("sgd, Nesterov", "adamw", "clip + adamw", "lion"):
        run = Run(CASES[case](gradx), gradx.apply_updates, random_tree(tree, 0), random_tree(tree, 1))
        times = timing.interleaved({"copy": copy, "step": run})
        speed, step = 2 * size / statistics.median(times["copy"]), statistics.median(times["step"])
        limit = (3 * size + 2 * run.state_bytes) / speed
        timing.row(
            case, f"{speed / 1e9:.0f}", f"{1e3 * limit:.1f}", f"{1e3 * step:.1f}", f"{limit / step:.0%}"
        )


def call_alone():
    """JAX takes time for each array that goes in or out of a call, which no optimizer with this state avoids."""
    columns = "the call alone, ms", "Optax, ms", "gradx, ms", "largest possible speed-up"
    timing.header("The cost of the call itself, with AdamW's state", "tree", *columns)
    idle = optax.GradientTransformation(optax.adamw(1e-3).init, lambda grads, state, params: (grads, state))
    contenders = {"idle": (idle, lambda params, updates: params)}
    contenders |= {lib.__name__: (lib.adamw(1e-3), lib.apply_updates) for lib in (optax, gradx)}
    for tree in ("mlp", "small-300"):
        runs = {
            name: Run(*pair, random_tree(tree, 0), random_tree(tree, 1)) for name, pair in contenders.items()
        }
        times = timing.interleaved(runs, rounds=21)
        timing.row(
            tree, *map(timing.milliseconds, times.values()), timing.ratio(times["optax"], times["idle"])
        )


def main():
    whole_steps()
    call_alone()
    bandwidth()


if __name__ == "__main__":
    main()

"""DP-SGD, per-example clipping and microbatching beside Optax's, compiled.

python -m benchmarks.privacy [part of a name ...]
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradx
from benchmarks import timing
from benchmarks.stepping import check_same_numbers
from benchmarks.trees import dense

SIZES = {"Small: 8 examples, a width of 16": (8, 16), "Large: 32 examples, a width of 384": (32, 384)}


def loss(params, x):
    for layer in params:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return jnp.sum(x**2)


def cases(examples, width):
    """Each name with a function from a library to what is timed, and the arguments of that."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(rng.normal(size=shape) / width**0.5, jnp.float32)

    params = [{name: normal(*shape) for name, shape in dense(width, width).items()} for _ in range(3)]
    grads = jax.tree.map(lambda leaf: normal(examples, *leaf.shape), params)
    batch, rows = normal(examples, width), normal(16 * examples, width)

    def step(name, *arguments, gradient=lambda params, grads: grads, **options):
        def make(lib):
            tx = getattr(lib.contrib, name)(*arguments, key=0, **options)

            def run(params, given):
                # The barrier keeps XLA from taking the state for a constant.
                state = jax.lax.optimization_barrier(tx.init(params))
                updates, state = tx.update(gradient(params, given), state, params)
                return lib.apply_updates(params, updates), state

            return run

        return make

    each_gradient = jax.vmap(jax.grad(loss), (None, 0))
    return {
        "differentially_private_aggregate": (
            step("differentially_private_aggregate", 1.0, 1.1),
            params,
            grads,
        ),
        "dpsgd": (step("dpsgd", 0.1, 1.0, 1.1, momentum=0.9), params, grads),
        "dpsgd, with the gradients": (step("dpsgd", 0.1, 1.0, 1.1, gradient=each_gradient), params, batch),
        "per_example_global_norm_clip": (
            lambda lib: lambda g: lib.per_example_global_norm_clip(g, 1.0),
            grads,
        ),
        "per_example_layer_norm_clip": (lambda lib: lambda g: lib.per_example_layer_norm_clip(g, 1.0), grads),
        "microbatch": (lambda lib: lib.microbatch(jax.grad(loss), 1, 2 * examples), params, rows),
        "micro_vmap": (
            lambda lib: lib.microbatching.micro_vmap(loss, (None, 0), microbatch_size=2 * examples),
            params,
            rows,
        ),
        "micro_grad": (lambda lib: lib.microbatching.micro_grad(loss, microbatch_size=4), params, batch),
    }


def floats(tree):
    """The two libraries keep counts and keys differently."""
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]


def main(only=()):
    for title, size in SIZES.items():
        timing.header(title, "function", "gradx, ms", "speed-up over Optax", "temporaries, MB", "Optax's")
        for name, (make, *arguments) in cases(*size).items():
            if only and not any(part in name for part in only):
                continue
            programs = {
                lib.__name__: jax.jit(make(lib)).lower(*arguments).compile() for lib in (gradx, optax)
            }
            calls = {lib: partial(program, *arguments) for lib, program in programs.items()}
            check_same_numbers(name, *(floats(call()) for call in calls.values()), 1e-3, 1e-5)
            times = timing.interleaved(calls)
            timing.row(
                name,
                timing.milliseconds(times["gradx"]),
                timing.ratio(times["optax"], times["gradx"]),
                *(
                    f"{program.memory_analysis().temp_size_in_bytes / 1e6:.1f}"
                    for program in programs.values()
                ),
            )


if __name__ == "__main__":
    main(sys.argv[1:])

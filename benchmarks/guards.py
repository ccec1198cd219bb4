"""What being right costs: the float32 guards, and the carry for 16-bit params."""

import sys

import jax.numpy as jnp
import optax

import gradx
from benchmarks import timing
from benchmarks.stepping import Run, check_same_numbers
from benchmarks.trees import random_tree

RATE = 1e-3


def unguarded_clip(max_norm):
    """The fastest clip that we know: one plain sum of squares, and one factor."""

    def clip(updates, params):
        return optax.tree.scale(jnp.minimum(1, max_norm / optax.tree.norm(updates)), updates)

    return optax.stateless(clip)


def with_master_weights(inner):
    """Optax made right for 16-bit params, by keeping float32 copies of them."""

    def init(params):
        master = optax.tree.cast(params, jnp.float32)
        return master, inner.init(master)

    def update(grads, state, params):
        updates, inner_state = inner.update(optax.tree.cast(grads, jnp.float32), state[1], state[0])
        master = optax.apply_updates(state[0], updates)
        return optax.tree.cast_like(master, params), (master, inner_state)

    return optax.GradientTransformation(init, update)


def guards(tree):
    timing.header(
        f"The guards, float32, {tree}", "case", "unguarded, ms", "gradx, ms", "speed ratio", "temporaries, MB"
    )
    cases = {
        "adamw": (optax.adamw(RATE), gradx.adamw(RATE)),
        "rmsprop": (optax.rmsprop(RATE), gradx.rmsprop(RATE)),
        "clip + adamw": (
            optax.chain(unguarded_clip(1.0), optax.adamw(RATE)),
            gradx.chain(gradx.clip_by_global_norm(1.0), gradx.adamw(RATE)),
        ),
    }
    for case, pair in cases.items():
        plain, ours = (
            Run(tx, optax.apply_updates, random_tree(tree, 0), random_tree(tree, 1)) for tx in pair
        )
        check_same_numbers(case, ours(), plain())
        times = timing.interleaved({"plain": plain, "ours": ours}, rounds=31)
        temporaries = f"{plain.temporary_bytes / 1e6:.1f} / {ours.temporary_bytes / 1e6:.1f}"
        timing.row(
            case, *map(timing.milliseconds, times.values()), timing.ratio(*times.values()), temporaries
        )


def sixteen_bits(tree):
    columns = (
        "Optax (loses steps), ms",
        "Optax with master weights, ms",
        "gradx, ms",
        "speed-up over master weights",
    )
    timing.header(f"bfloat16 params, {tree}", "case", *columns)
    for case, make in {
        "sgd, momentum": lambda lib: lib.sgd(RATE, 0.9),
        "adamw": lambda lib: lib.adamw(RATE),
    }.items():
        contenders = {
            "plain": (make(optax), optax.apply_updates),
            "master": (with_master_weights(make(optax)), lambda params, new_params: new_params),
            "ours": (make(gradx), gradx.apply_updates),
        }
        runs = {
            name: Run(*pair, random_tree(tree, 0, jnp.bfloat16), random_tree(tree, 1, jnp.bfloat16))
            for name, pair in contenders.items()
        }
        check_same_numbers(case, runs["ours"](), runs["master"](), rtol=0.01, atol=1e-4)
        times = timing.interleaved(runs)
        timing.row(
            case, *map(timing.milliseconds, times.values()), timing.ratio(times["master"], times["ours"])
        )


def main(tree="resnet-50"):
    guards(tree)
    sixteen_bits(tree)


if __name__ == "__main__":
    main(*sys.argv[1:])

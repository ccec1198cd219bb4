"""One optimizer step, `update` plus `apply_updates`, beside Optax."""

import argparse
import fnmatch
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradx
from benchmarks import timing
from benchmarks.trees import SHAPES, random_tree

RATE = 1e-3
CYCLE = 8


def is_matrix(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def is_even(step):
    return step % 2 == 0


def named(name):
    return lambda lib: getattr(lib, name)(RATE)


def clipped(lib):
    return lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(RATE))


def groups(lib):
    def labels(params):
        return jax.tree.map(lambda flag: "matrix" if flag else "other", is_matrix(params))

    return lib.partition({"matrix": lib.adamw(RATE), "other": lib.sgd(RATE, 0.9)}, labels)


HEADLINE = {
    "sgd": named("sgd"),
    "sgd, Nesterov": lambda lib: lib.sgd(RATE, 0.9, nesterov=True),
    "adamw": named("adamw"),
    "clip + adamw": clipped,
    "lion": named("lion"),
    "lamb": named("lamb"),
    "adafactor": named("adafactor"),
    "apply_if_finite": lambda lib: lib.apply_if_finite(lib.adamw(RATE), 5),
    "MultiSteps": lambda lib: lib.MultiSteps(lib.adamw(RATE), CYCLE),
}
CASES = (
    HEADLINE
    | {name: named(name) for name in gradx.optimizers.__all__ if name not in HEADLINE}
    | {
        "conditionally_mask": lambda lib: lib.conditionally_mask(lib.adamw(RATE), is_even),
        "conditionally_transform": lambda lib: lib.chain(
            lib.conditionally_transform(lib.ema(0.9), is_even), lib.sgd(RATE)
        ),
        "inject_hyperparams": lambda lib: lib.inject_hyperparams(lib.adamw)(RATE),
        "lookahead": lambda lib: lib.lookahead(lib.adamw(RATE), 4, 0.5),
        "masked": lambda lib: lib.adamw(RATE, mask=is_matrix),
        "partition": groups,
        "apply_every": lambda lib: lib.chain(lib.apply_every(4), lib.sgd(RATE)),
        "adaptive_grad_clip": lambda lib: lib.chain(lib.adaptive_grad_clip(0.01), lib.sgd(RATE)),
        "zero_nans": lambda lib: lib.chain(lib.zero_nans(), lib.sgd(RATE)),
    }
)
# Optax's formula is wrong for these, so the two libraries' numbers differ by design.
CORRECTED = {"adan", "rprop"}


class Run:
    """A training loop's optimizer, with params and state donated."""

    def __init__(self, lib, case, tree, dtype=jnp.float32, compiled=True, packed=False):
        tx, self.params, self.grads = (
            CASES[case](lib),
            random_tree(tree, 0, dtype),
            random_tree(tree, 1, dtype),
        )
        tx = gradx.packed(tx) if packed and lib is gradx else tx
        if lib is optax and case == "lookahead":
            self.params = optax.LookaheadParams(self.params, random_tree(tree, 0, dtype))
        extra = {"value": 1.0} if case == "polyak_sgd" else {}
        self.calls = (
            CYCLE if case in ("MultiSteps", "lookahead", "apply_every") or "conditionally" in case else 1
        )
        self.state = tx.init(self.params)
        self.state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.state))

        def step(params, state, grads):
            updates, state = tx.update(grads, state, params, **extra)
            return lib.apply_updates(params, updates), state

        self.step, start = step, time.perf_counter()
        if compiled:
            self.step = (
                jax.jit(step, donate_argnums=(0, 1)).lower(self.params, self.state, self.grads).compile()
            )
            self.temporary_bytes = self.step.memory_analysis().temp_size_in_bytes
        self.first_call = time.perf_counter() - start

    def __call__(self):
        for _ in range(self.calls):
            self.params, self.state = self.step(self.params, self.state, self.grads)
        return self.params


def check_same_numbers(case, ours, theirs):
    mine, other = ours(), theirs()
    for a, b in zip(jax.tree.leaves(mine), jax.tree.leaves(getattr(other, "fast", other)), strict=True):
        # A sign near a tie may round either way, so a few entries may differ.
        agree = np.isclose(np.asarray(a, np.float32), np.asarray(b, np.float32), rtol=1e-4, atol=1e-6)
        assert case in CORRECTED or agree.mean() > 0.999, f"{case}: the two libraries disagree"


def compare(case, tree, compiled, packed):
    jax.clear_caches()
    ours, theirs = (Run(lib, case, tree, compiled=compiled, packed=packed) for lib in (gradx, optax))
    check_same_numbers(case, ours, theirs)
    times = timing.interleaved({"gradx": ours, "optax": theirs})
    per_step = [timing.milliseconds([t / ours.calls for t in times[name]]) for name in ("optax", "gradx")]
    cells = [case, *per_step, timing.ratio(times["optax"], times["gradx"])]
    if compiled:
        cells.append(f"{theirs.first_call:.1f} / {ours.first_call:.1f}")
        cells.append(f"{theirs.temporary_bytes / 1e6:.1f} / {ours.temporary_bytes / 1e6:.1f}")
        cells.append(f"{theirs.state_bytes / 1e6:.1f} / {ours.state_bytes / 1e6:.1f}")
    timing.row(*cells)


def table(tree, cases, compiled=True, packed=False):
    columns = ["first call, s", "temporaries, MB", "state, MB"] if compiled else []
    timing.header(
        f"{tree}, {'jit' if compiled else 'eager'}{', packed' * packed}",
        "case",
        "Optax, ms",
        "gradx, ms",
        "speed-up",
        *columns,
    )
    for case in cases:
        compare(case, tree, compiled, packed)


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tree", choices=SHAPES, help="time one tree, and not the standard set")
    parser.add_argument("--cases", nargs="+", default=list(HEADLINE), help="globs over the cases' names")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--packed", action="store_true")
    options = parser.parse_args(argv)
    warnings.filterwarnings("ignore", module="optax")
    if options.tree:
        chosen = [case for case in CASES if any(fnmatch.fnmatch(case, glob) for glob in options.cases)]
        return table(options.tree, chosen, not options.eager, options.packed)
    table("resnet-50", CASES)
    for tree in ("mlp", "small-300"):
        table(tree, HEADLINE)
    for tree in ("mlp", "resnet-50"):
        table(tree, ["sgd, Nesterov", "adamw", "clip + adamw"], compiled=False)


if __name__ == "__main__":
    main(None)

"""One optimizer step, `update` plus `apply_updates`, beside Optax: the eight headline cases, on every tree."""

import argparse
import fnmatch
import statistics
import warnings

import jax
import jax.numpy as jnp
import optax

import gradx
from benchmarks import timing
from benchmarks.cases import CASES, CORRECTED, CYCLES, HEADLINE, RATE
from benchmarks.stepping import Run, check_same_numbers
from benchmarks.trees import SHAPES, random_tree

FORMS = ("jit", "packed", "vmap", "eager")
LANES = 16
# Optax's `cond` compiles again at each eager call of the last two, which would flatter gradx.
EAGER = list(HEADLINE)[:-2]


def over_rates(lib, make):
    """One optimizer for a stack of trees, each with a rate of its own."""
    rates = jnp.linspace(RATE / 2, RATE, LANES)
    init = jax.vmap(lambda rate, params: make(lib, rate).init(params))
    update = jax.vmap(lambda rate, *inputs: make(lib, rate).update(*inputs))
    return optax.GradientTransformation(lambda params: init(rates, params), lambda *x: update(rates, *x))


def start(lib, case, tree, form):
    tx, params, grads = CASES[case](lib), random_tree(tree, 0), random_tree(tree, 1)
    if form == "packed" and lib is gradx:
        tx = gradx.packed(tx)
    if form == "vmap":
        tx = over_rates(lib, CASES[case])
        params, grads = jax.tree.map(lambda leaf: jnp.stack([leaf] * LANES), (params, grads))
    if lib is optax and case == "lookahead":
        params = optax.LookaheadParams(params, random_tree(tree, 0))
    extra = {"value": 1.0} if case == "polyak_sgd" else {}
    return Run(
        tx, lib.apply_updates, params, grads, calls=CYCLES.get(case, 1), compiled=form != "eager", **extra
    )


def compare(case, tree, form):
    """Prints a row, and returns the speed-ups of the step and of the first call."""
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = (start(lib, case, tree, form) for lib in (gradx, optax))
    if case not in CORRECTED:
        check_same_numbers(case, ours(), getattr(result := theirs(), "fast", result))
    slow = tree in ("gpt-2", "resnet-50") and (ours.calls > 1 or form == "eager")
    times = timing.interleaved({"gradx": ours, "optax": theirs}, rounds=5 if slow else 15)
    per_step = [timing.milliseconds([t / ours.calls for t in times[name]]) for name in ("optax", "gradx")]
    cells = [case, *per_step, timing.ratio(times["optax"], times["gradx"])]
    first_call_ratio = 1
    if form != "eager":
        rounds = [
            (theirs.first_call, ours.first_call),
            *((theirs.compile(), ours.compile()) for _ in range(2)),
        ]
        their_first, our_first = map(statistics.median, zip(*rounds, strict=True))
        first_call_ratio = their_first / our_first
        cells.append(f"{their_first:.2f} / {our_first:.2f}")
        cells.append(f"{theirs.temporary_bytes / 1e6:.1f} / {ours.temporary_bytes / 1e6:.1f}")
        cells.append(f"{theirs.state_bytes / 1e6:.1f} / {ours.state_bytes / 1e6:.1f}")
    timing.row(*cells)
    step = statistics.median(a / b for a, b in zip(times["optax"], times["gradx"], strict=True))
    return step, first_call_ratio


def table(tree, cases, form="jit", title=""):
    columns = [] if form == "eager" else ["first call, s", "temporaries, MB", "state, MB"]
    timing.header(f"{title}{tree}, {form}", "case", "Optax, ms", "gradx, ms", "speed-up", *columns)
    ratios = {case: compare(case, tree, form) for case in cases}

    def mean_row(label):
        step, first_call = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
        timing.row(label, "", "", f"**{step:.2f}**", *([f"**{first_call:.2f}**", "", ""] if columns else []))

    mean_row("geometric mean")
    # On large trees this one case gains so much that it would flatter the others.
    if ratios.pop("MultiSteps", None) and ratios:
        mean_row("the same, without MultiSteps")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tree", choices=SHAPES, help="time one tree, and not the standard set")
    parser.add_argument("--cases", nargs="+", default=list(HEADLINE), help="globs over the cases' names")
    parser.add_argument("--form", choices=FORMS, default="jit")
    options = parser.parse_args(argv)
    if options.tree:
        chosen = [case for case in CASES if any(fnmatch.fnmatch(case, glob) for glob in options.cases)]
        return table(options.tree, chosen, options.form)
    for tree in ("resnet-50", "gpt-2", "recommender", "mlp", "small-300"):
        table(tree, HEADLINE)
    table("small-300", HEADLINE, "packed")
    table("mlp", HEADLINE, "vmap")
    for tree in ("mlp", "resnet-50"):
        table(tree, EAGER, "eager")


if __name__ == "__main__":
    main()

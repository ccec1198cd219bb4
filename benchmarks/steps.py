"""One optimizer step, `update` plus `apply_updates`, beside Optax."""

import argparse
import fnmatch
import statistics
import warnings

import jax
import optax

import gradx
from benchmarks import timing
from benchmarks.stepping import Run, check_same_numbers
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


def frozen(lib):
    if lib is gradx:
        return gradx.frozen(gradx.adamw(RATE), ["*bias", "*scale"])
    return optax.partition({True: optax.adamw(RATE), False: optax.set_to_zero()}, is_matrix)


def averaged(lib):
    if lib is gradx:
        return gradx.averaged(gradx.adamw(RATE))

    def update(updates, average, params):
        return updates, optax.incremental_update(optax.apply_updates(params, updates), average, 1e-3)

    return optax.chain(optax.adamw(RATE), optax.GradientTransformation(optax.tree.zeros_like, update))


def with_norms(lib):
    if lib is gradx:
        return gradx.with_norms(clipped(lib))
    return optax.chain(
        optax.snapshot("grad", optax.tree.norm), clipped(lib), optax.snapshot("update", optax.tree.norm)
    )


HEADLINE = {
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
        "frozen": frozen,
        "averaged": averaged,
        "with_norms": with_norms,
        "named_chain": lambda lib: lib.named_chain(("clip", lib.clip(1.0)), ("adamw", lib.adamw(RATE))),
        "apply_every": lambda lib: lib.chain(lib.apply_every(4), lib.sgd(RATE)),
        "adaptive_grad_clip": lambda lib: lib.chain(lib.adaptive_grad_clip(0.01), lib.sgd(RATE)),
        "zero_nans": lambda lib: lib.chain(lib.zero_nans(), lib.sgd(RATE)),
    }
)
# These act on some calls only, so each is timed over a whole cycle.
CYCLES = {
    "MultiSteps": CYCLE,
    "lookahead": 4,
    "apply_every": 4,
    "conditionally_mask": 2,
    "conditionally_transform": 2,
}
# Optax's formula is wrong for these, so the two libraries' numbers differ by design.
CORRECTED = {"adan", "rprop"}


def start(lib, case, tree, compiled, packed):
    tx, params = CASES[case](lib), random_tree(tree, 0)
    if lib is gradx and packed:
        tx = gradx.packed(tx)
    if lib is optax and case == "lookahead":
        params = optax.LookaheadParams(params, random_tree(tree, 0))
    extra = {"value": 1.0} if case == "polyak_sgd" else {}
    calls = CYCLES.get(case, 1)
    return Run(tx, lib.apply_updates, params, random_tree(tree, 1), calls=calls, compiled=compiled, **extra)


def compare(case, tree, compiled, packed):
    ours, theirs = (start(lib, case, tree, compiled, packed) for lib in (gradx, optax))
    if case not in CORRECTED:
        check_same_numbers(case, ours(), getattr(result := theirs(), "fast", result))
    times = timing.interleaved({"gradx": ours, "optax": theirs}, rounds=5 if ours.calls > 1 else 11)
    per_step = [timing.milliseconds([t / ours.calls for t in times[name]]) for name in ("optax", "gradx")]
    cells = [case, *per_step, timing.ratio(times["optax"], times["gradx"])]
    if compiled:
        cells.append(f"{theirs.first_call:.1f} / {ours.first_call:.1f}")
        cells.append(f"{theirs.temporary_bytes / 1e6:.1f} / {ours.temporary_bytes / 1e6:.1f}")
        cells.append(f"{theirs.state_bytes / 1e6:.1f} / {ours.state_bytes / 1e6:.1f}")
    timing.row(*cells)
    return statistics.median(a / b for a, b in zip(times["optax"], times["gradx"], strict=True))


def table(tree, cases, compiled=True, packed=False):
    columns = ["first call, s", "temporaries, MB", "state, MB"] if compiled else []
    title = f"{tree}, {'jit' if compiled else 'eager'}{', packed' * packed}"
    timing.header(title, "case", "Optax, ms", "gradx, ms", "speed-up", *columns)
    ratios = {case: compare(case, tree, compiled, packed) for case in cases}
    if ratios.keys() >= HEADLINE.keys():
        mean = statistics.geometric_mean(ratios[case] for case in HEADLINE)
        print(f"\nThe geometric mean of the first {len(HEADLINE)} cases is **{mean:.2f}**.")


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
    table("small-300", HEADLINE, packed=True)
    for tree in ("mlp", "resnet-50"):
        table(tree, ["sgd, Nesterov", "adamw", "clip + adamw"], compiled=False)


if __name__ == "__main__":
    main(None)

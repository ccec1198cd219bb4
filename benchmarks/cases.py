"""The optimizers and wrappers to time, each as a function from the library to the transformation."""

import jax
import jax.numpy as jnp
import optax

import gradx

RATE = 1e-3
CYCLE = 8


def is_matrix(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def is_2d(params):
    return jax.tree.map(lambda leaf: leaf.ndim == 2, params)


def is_even(step):
    return step % 2 == 0


def named(name):
    return lambda lib, rate=RATE: getattr(lib, name)(rate)


def clipped(lib, rate=RATE):
    return lib.chain(lib.clip_by_global_norm(1.0), lib.adamw(rate))


def groups(lib):
    def labels(params):
        return jax.tree.map(lambda flag: "matrix" if flag else "other", is_matrix(params))

    return lib.partition({"matrix": lib.adamw(RATE), "other": lib.sgd(RATE, 0.9)}, labels)


def frozen(lib):
    if lib is gradx:
        return gradx.frozen(
            gradx.adamw(RATE), lambda params: jax.tree.map(lambda leaf: leaf.ndim < 2, params)
        )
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
    "sgd, Nesterov": lambda lib, rate=RATE: lib.sgd(rate, 0.9, nesterov=True),
    "adamw": named("adamw"),
    "clip + adamw": clipped,
    "lion": named("lion"),
    "lamb": named("lamb"),
    "adafactor": named("adafactor"),
    "apply_if_finite": lambda lib, rate=RATE: lib.apply_if_finite(lib.adamw(rate), 5),
    "MultiSteps": lambda lib, rate=RATE: lib.MultiSteps(lib.adamw(rate), CYCLE),
}
CASES = (
    HEADLINE
    | {
        name: named(name)
        for name in gradx.optimizers.__all__
        if name not in HEADLINE and hasattr(optax, name)
    }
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


def contrib(name, *arguments, **options):
    return lambda lib: getattr(lib.contrib, name)(*arguments, **options)


def muon_direction(lib):
    def axes(params):
        return jax.tree.map(lambda _: lib.contrib.MuonDimensionNumbers(), params)

    # At its default, Optax's takes one array and no tree.
    direction = lib.contrib.scale_by_muon(weight_dimension_numbers=axes if lib is optax else None)
    return lib.chain(lib.masked(direction, is_2d), lib.sgd(RATE))


def bowl(params):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params))


# `benchmarks.methods` times these.
METHODS = {
    "acprop": contrib("acprop", RATE),
    "cocob": contrib("cocob"),
    "dadapt_adamw": contrib("dadapt_adamw"),
    "dog": contrib("dog"),
    "dowg": contrib("dowg"),
    "layer-wise dog": lambda lib: lib.scale_by_distance_over_gradients(global_scale=-1.0),
    "galore": contrib("galore", RATE, rank=8),
    "galore, new directions": contrib("galore", RATE, rank=8, update_proj_gap=1),
    "madgrad": contrib("madgrad", RATE),
    "mechanize": lambda lib: lib.contrib.mechanize(lib.adam(1.0)),
    "momo": contrib("momo"),
    "momo_adam": contrib("momo_adam"),
    "scale_by_muon": muon_direction,
    "simplified_ademamix": contrib("simplified_ademamix", RATE),
    "sophia": contrib("sophia", RATE),
    "flatten": lambda lib: lib.flatten(lib.adamw(RATE)),
    "split_real_and_imaginary": lambda lib: lib.contrib.split_real_and_imaginary(lib.adamw(RATE)),
}
EXTRAS = {"momo": {"value": 1.0}, "momo_adam": {"value": 1.0}, "sophia": {"obj_fn": bowl}}
# These act on some calls only, so each is timed over a whole cycle.
CYCLES = {
    "MultiSteps": CYCLE,
    "lookahead": 4,
    "apply_every": 4,
    "conditionally_mask": 2,
    "conditionally_transform": 2,
    "sophia": 10,
}
# Optax's formula is wrong for these, so the two libraries' numbers differ by design.
CORRECTED = {"adan", "rprop"}

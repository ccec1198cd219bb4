import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.helpers import ADAM_TOLERANCE, SHAPES, assert_close, assert_matches_optax, random_tree, scan

MATRICES = {name: len(shape) > 1 for name, shape in SHAPES.items()}
OTHERS = {name: not chosen for name, chosen in MATRICES.items()}
LABELS = {name: "ab"[chosen] for name, chosen in MATRICES.items()}


def third(step):
    return step % 3 == 0


def adam(lib):
    return lib.chain(lib.clip_by_global_norm(5.0), lib.adamw(lib.linear_schedule(0.1, 0.01, 12)))


def accumulate(lib, inner, k, **options):
    return lib.MultiSteps(inner, k, accumulator_dtype=jnp.float64, **options)


CASES = {
    "MultiSteps": lambda lib: accumulate(lib, adam(lib), 3),
    "MultiSteps summing, on a schedule": lambda lib: accumulate(
        lib, lib.lamb(0.1), lambda n: 1 + n // 4, use_grad_mean=False
    ),
    "MultiSteps skipping": lambda lib: accumulate(
        lib,
        adam(lib),
        2,
        should_skip_update_fn=functools.partial(lib.skip_large_updates, max_squared_norm=75.0),
    ),
    "apply_if_finite": lambda lib: lib.apply_if_finite(adam(lib), 2),
    "conditionally_mask": lambda lib: lib.conditionally_mask(adam(lib), third),
    "conditionally_transform": lambda lib: lib.conditionally_transform(lib.scale_by_adadelta(), third),
    "freeze": lambda lib: lib.chain(adam(lib), lib.freeze(MATRICES)),
    "inject_hyperparams": lambda lib: lib.inject_hyperparams(lib.adamw)(
        lambda n: 0.1 / (n + 1.0), b1=0.5, mask=MATRICES
    ),
    "masked": lambda lib: lib.chain(
        lib.masked(adam(lib), MATRICES), lib.masked(lib.sgd(0.1, 0.9), lambda _: OTHERS)
    ),
    "multi_transform": lambda lib: lib.multi_transform({"a": lib.sgd(0.1), "b": adam(lib)}, lambda _: LABELS),
    "partition": lambda lib: lib.partition(
        {"a": lib.set_to_zero(), "b": adam(lib), "unused": adam(lib)}, LABELS
    ),
    "named_chain": lambda lib: lib.named_chain(("clip", lib.clip(1.0)), ("adam", adam(lib))),
    "selective_transform": lambda lib: lib.selective_transform(adam(lib), freeze_mask=OTHERS),
    "with_extra_args_support": lambda lib: lib.with_extra_args_support(optax.scale_by_adam()),
    "ours in theirs": lambda lib: optax.chain(
        lib.scale_by_adam(), optax.masked(lib.ema(0.5), MATRICES), optax.scale(-0.1)
    ),
    "theirs in ours": lambda lib: lib.chain(
        optax.clip(1.0), lib.masked(optax.scale_by_adam(), MATRICES), optax.sgd(0.1, 0.5)
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_same_numbers(name):
    assert_matches_optax(CASES[name])


@pytest.mark.parametrize("inner", [adam, lambda lib: lib.lamb(0.1)], ids=["emits outside the cond", "inside"])
def test_apply_if_finite_skips_counts_and_gives_up(inner):
    params, grads = random_tree(0), random_tree(1, steps=12)
    grads["bias"][[0, 3, 4, 9, 10, 11], 1] = [np.nan, np.inf, -np.inf, np.nan, np.nan, np.nan]
    ours, theirs = (scan(lib.apply_if_finite(inner(lib), 2), params, grads) for lib in (gradx, optax))
    assert_close(
        *(jax.tree.map(lambda steps: np.asarray(steps)[:-1], run[2]) for run in (ours, theirs)),
        ADAM_TOLERANCE,
    )
    assert np.isnan(ours[0]["bias"][1])
    for slot in ("notfinite_count", "last_finite", "total_notfinite"):
        assert getattr(ours[1], slot) == getattr(theirs[1], slot)


def test_skip_not_finite_leaves_a_microbatch_out():
    params, grads = random_tree(0), random_tree(1, steps=9)
    grads["gain"][[0, 3]] = np.nan
    runs = [
        scan(lib.MultiSteps(adam(lib), 2, should_skip_update_fn=lib.skip_not_finite), params, grads)
        for lib in (gradx, optax)
    ]
    assert_close(runs[0][2], runs[1][2], ADAM_TOLERANCE)
    for slot in ("mini_step", "gradient_step", "skip_state", "acc_grads"):
        assert_close(*(getattr(run[1], slot) for run in runs))


@pytest.mark.parametrize("reset_state", [False, True])
def test_lookahead_takes_plain_params(reset_state):
    params, grads = random_tree(0), random_tree(1, steps=50)
    ours, theirs = (lib.lookahead(adam(lib), 4, 0.3, reset_state) for lib in (gradx, optax))
    with jax.numpy_dtype_promotion("standard"):
        fast, state, _ = scan(ours, params, grads)
    expected = scan(theirs, optax.LookaheadParams.init_synced(params), grads, apply=optax.apply_updates)[0]
    assert_close((fast, gradx.eval_params(ours, state, fast)), tuple(expected), atol=ADAM_TOLERANCE)

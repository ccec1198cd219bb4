"""The contrib line: Optax's arguments, defaults and numbers, and each place where Optax is wrong."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
import gradx.contrib
from tests.methods.running import at, first_update, noise, noise_like, run

PARAMS = {"wide": noise(3, 7), "near square": noise(4, 3), "stack": noise(2, 5, 2), "bias": noise(3)}
ONE = {"kernel": noise(5, 3), "bias": noise(3)}


def pulled(params, push):
    return jax.tree.map(lambda p, g: 0.7 * p + g, params, push)


def axes(lib):
    numbers = lib.contrib.MuonDimensionNumbers
    return {"wide": numbers(), "near square": None, "stack": numbers((-1,), [1]), "bias": None}


def ascent(lib):
    return lib.chain(lib.contrib.normalize(), lib.adam(0.1))


def rate(lib):
    return lib.warmup_constant_schedule(0, 0.1, 3)


CASES = {
    "muon": lambda lib: lib.contrib.muon(0.1),
    "muon, axes": lambda lib: lib.contrib.muon(
        rate(lib),
        "dion",
        muon_weight_dimension_numbers=axes(optax),
        consistent_rms=0.2,
        adaptive=True,
        weight_decay=0.1,
        adam_weight_decay=0.2,
        adam_learning_rate=0.03,
        nesterov=False,
        eps=1e-2,
    ),
    **{
        f"muon, {name}": lambda lib, name=name: lib.contrib.muon(0.1, ns_steps=3, preconditioning=name)
        for name in ("spectral", "aol", "schatten")
    },
    "ademamix": lambda lib: lib.contrib.ademamix(0.1, alpha=lib.linear_schedule(0, 5, 4), weight_decay=0.1),
    "adopt": lambda lib: lib.contrib.adopt(0.1),
    "adopt, nesterov": lambda lib: lib.contrib.adopt(
        0.1, nesterov=True, clip_value_fn=lambda count: 0.3 * count
    ),
    "prodigy": lambda lib: lib.contrib.prodigy(betas=(0.8, 0.9), estim_lr0=0.01),
    "prodigy, warm-up": lambda lib: lib.contrib.prodigy(
        lib.linear_schedule(0.1, 1, 3),
        (0.8, 0.9),
        0.7,
        estim_lr0=0.05,
        estim_lr_coef=2,
        weight_decay=0.1,
        safeguard_warmup=True,
    ),
    "schedule_free": lambda lib: lib.contrib.schedule_free(optax.rmsprop(rate(optax)), rate(lib), 0.8, 1.0),
    "schedule_free_sgd": lambda lib: lib.contrib.schedule_free_sgd(0.1, 3, weight_decay=0.1),
    "schedule_free_adamw": lambda lib: lib.contrib.schedule_free_adamw(0.1, 3, b2=0.9, weight_decay=0.1),
    "sam": lambda lib: lib.contrib.sam(lib.adamw(0.1, b2=0.9, weight_decay=0.1), ascent(lib)),
    "sam, kept state": lambda lib: lib.contrib.sam(lib.sgd(rate(lib)), ascent(lib), 3, reset_state=False),
    "sam, opaque": lambda lib: lib.contrib.sam(lib.sgd(0.1), ascent(lib), 3, False, opaque_mode=True),
}


@pytest.mark.parametrize("name", CASES)
def test_it_gives_optax_s_numbers(name):
    def extra(params, push):
        return {"grad_fn": lambda point, index: pulled(point, push)} if "sam" in name else {}

    start = PARAMS if name in ("muon", "muon, axes") else ONE
    (ours, state), (theirs, their_state) = (
        run(CASES[name](lib), start, noise_like(start, 9), pulled, extra) for lib in (gradx, optax)
    )
    chex.assert_trees_all_close(ours, theirs, atol=5e-5)
    if "schedule_free" in name:
        expected = optax.contrib.schedule_free_eval_params(*at(-1, (their_state, theirs)))
        last = at(-1, (state, ours))
        chex.assert_trees_all_close(gradx.schedule_free_eval_params(*last), expected, atol=5e-5)
        chex.assert_trees_all_close(gradx.eval_params(CASES[name](gradx), *last), expected, atol=5e-5)


@pytest.mark.parametrize("name", sorted(set(gradx.contrib.__all__) - {"MuonDimensionNumbers"}))
def test_arguments_and_defaults_are_optax_s(name):
    assert getattr(gradx.contrib, name) is getattr(gradx, name)
    ours, theirs = (inspect.signature(getattr(lib.contrib, name)).parameters for lib in (gradx, optax))
    assert list(ours)[: len(theirs)] == list(theirs)
    for argument in theirs.values():
        assert ours[argument.name].kind == argument.kind
        if argument.default is not argument.empty and not (
            callable(argument.default) or hasattr(argument.default, "init")
        ):
            assert ours[argument.name].default == argument.default


def test_a_name_that_is_not_offered_says_where_to_find_it():
    with pytest.raises(AttributeError, match="Import it from Optax"):
        gradx.perturbations  # noqa: B018


def scales(tx, losses):
    losses = np.array(losses, np.float32)
    states = run(tx, jnp.zeros(()), losses, extra=lambda params, loss: {"value": loss})[1]
    return np.asarray(states.scale)


@pytest.mark.parametrize(
    "arguments", [{}, {"patience": 2, "cooldown": 3, "accumulation_size": 2, "min_scale": 0.01, "atol": 0.1}]
)
def test_reduce_on_plateau_gives_optax_s_scales(arguments):
    losses = 1 + np.abs(noise(60)) + np.linspace(1, 0, 60) ** 4
    ours, theirs = (scales(lib.contrib.reduce_on_plateau(**arguments), losses) for lib in (gradx, optax))
    assert ours[-1] < 1
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_a_flat_negative_loss_is_a_plateau():
    np.testing.assert_array_equal(scales(gradx.reduce_on_plateau(0.5, 2), [-1] * 5), [1, 1, 0.5, 0.5, 0.25])


def test_with_no_patience_the_scale_falls_when_the_loss_does_not():
    np.testing.assert_array_equal(scales(gradx.reduce_on_plateau(0.5, 0), [3, 2, 2, 1]), [1, 1, 0.5, 0.5])


def test_sam_that_never_climbs_is_its_optimizer():
    params, _ = run(
        gradx.sam(gradx.sgd(1), gradx.sgd(1), sync_period=1), jnp.zeros(()), np.ones(3, np.float32)
    )
    np.testing.assert_array_equal(params, [-1, -2, -3])


def test_prodigy_survives_a_first_gradient_of_zero():
    params, _ = run(gradx.prodigy(), jnp.zeros(()), np.array([0, 1], np.float32))
    np.testing.assert_allclose(params, [0, -1e-6 * (0.1 / 0.19) / (1e-3 / 0.001999) ** 0.5], rtol=1e-5)


@pytest.mark.parametrize(("rate", "safeguard"), [(1.0, False), (0.1, False), (1.0, True)])
def test_prodigy_converges_from_where_its_first_steps_round_away(rate, safeguard):
    def end(start, target):
        def loss(w):
            return jnp.sum(jnp.sqrt(1 + ((w - target) / start[0]) ** 2)) * start[0]

        tx = gradx.prodigy(gradx.cosine_decay_schedule(rate, 1500), safeguard_warmup=safeguard)
        return run(tx, start, np.zeros(1500), lambda w, _: jax.grad(loss)(w))[0][-1]

    starts = np.float32([[100, 100], [100, 0], [1e4, -1e4], [1e7, 1]])
    targets = np.float32([[0, 0], [90, 1e-3], [1.1e4, 0], [2e7, 1]])
    assert (abs(jax.vmap(end)(starts, targets) - targets) < 1e-3 * starts[:, :1]).all()


def test_prodigy_s_estimate_is_not_inflated_by_params_that_are_held_still():
    tx = gradx.chain(gradx.prodigy(), gradx.set_to_zero())
    assert run(tx, np.float32(100), np.ones(500, np.float32))[1].estim_lr[-1] < 1e-3


def test_muon_takes_huge_gradients():
    grad = noise(4, 3)
    np.testing.assert_allclose(*(first_update(gradx.muon(1), grad * size) for size in (1e30, 1)), atol=1e-5)

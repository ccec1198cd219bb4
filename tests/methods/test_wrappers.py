"""Caution, Schedule-Free and SAM around other optimizers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.conventions import pytorch
from tests.methods.running import at, first_update, noise, noise_like, run

# Momentum makes the second step disagree with the second gradient in the last entry alone.
GRADS = np.array([[1, 1, 1], [1, 1, -0.1]], np.float32)


@pytest.mark.parametrize(
    "tx",
    [
        gradx.sgd(1, 0.5),
        gradx.chain(gradx.sgd(1), gradx.trace(0.5)),
        optax.sgd(1, 0.5),
        gradx.chain(optax.trace(0.5), gradx.add_decayed_weights(0), gradx.sgd(1)),
    ],
)
@pytest.mark.parametrize("size", [1, 1e-30])
def test_caution_finds_the_sign_of_the_step(tx, size):
    params, _ = run(gradx.cautious(tx), np.zeros(3, np.float32), GRADS * size)
    np.testing.assert_allclose((params[1] - params[0]) / size, [-2.25, -2.25, 0], rtol=1e-6)


@pytest.mark.parametrize(
    "tx",
    [
        pytorch.sgd(1, 0.5, maximize=True),
        gradx.apply_if_finite(pytorch.sgd(1, 0.5, maximize=True), 3),
        gradx.chain(gradx.scale(-1), gradx.sgd(1, 0.5)),
        gradx.chain(gradx.trace(0.5), gradx.scale(1)),
    ],
)
def test_caution_lets_an_optimizer_that_maximizes_go_uphill(tx):
    # As an argument, so that the signs are traced.
    params = jax.jit(lambda tx: run(tx, np.zeros(3, np.float32), GRADS)[0])(gradx.cautious(tx))
    np.testing.assert_allclose(params, [[1, 1, 1], [3.25, 3.25, 1]], rtol=1e-6)


def test_caution_spares_the_decay_of_both_groups_of_a_matrix_method():
    params = {"kernel": noise(2, 2), "bias": noise(2)}
    tx = gradx.cautious(gradx.muon(1, ns_steps=1, weight_decay=0.5, adam_weight_decay=0.25))
    end = at(0, run(tx, params, jax.tree.map(np.zeros_like, noise_like(params, 1)))[0])
    chex.assert_trees_all_close(end, {"kernel": params["kernel"] / 2, "bias": params["bias"] * 0.75})


@pytest.mark.parametrize(
    "tx",
    [
        gradx.MultiSteps(gradx.adamw(1), 2),
        gradx.MultiSteps(gradx.sgd(1), 2),
        gradx.inject_hyperparams(gradx.adamw)(1),
    ],
)
def test_caution_refuses_what_it_cannot_reach(tx):
    with pytest.raises(ValueError, match="Put cautious inside it"):
        gradx.cautious(tx)


def test_cautious_decay_acts_where_the_step_shrinks_or_is_zero():
    tx, params = (
        gradx.cautious_weight_decay(gradx.add_decayed_weights(0.5)),
        jnp.array([2.0, 2.0, 2.0, 1e-30]),
    )
    updates, _ = tx.update(jnp.array([1, -1, 0, -1e-30]), tx.init(params), params)
    np.testing.assert_allclose(updates, [2, -1, 1, -1e-30])
    with pytest.raises(ValueError, match="no weight decay"):
        gradx.cautious_weight_decay(gradx.adam(1))


def test_schedule_free_reports_the_mean_of_z_even_while_b1_changes():
    tx = gradx.schedule_free(gradx.sgd(0.1), b1=gradx.linear_schedule(0.5, 0.95, 6))
    params, states = run(tx, noise(3), noise(8, 3), lambda p, g: p + g)
    np.testing.assert_allclose(gradx.eval_params(tx, *at(-1, (states, params))), states.z.mean(0), atol=1e-6)


def test_schedule_free_says_when_it_cannot_find_the_rate():
    with pytest.raises(ValueError, match="Pass learning_rate too"):
        gradx.schedule_free(optax.sgd(0.1)).init(noise(3))
    with pytest.raises(ValueError, match="not a Schedule-Free"):
        gradx.schedule_free_eval_params(gradx.sgd(1).init(noise(3)), noise(3))


def sam(optimizer, **options):
    return gradx.sam(optimizer, gradx.chain(gradx.normalize(), gradx.sgd(0.5)), **options)


def test_sam_reports_where_its_climb_began_and_leaves_frozen_leaves_alone():
    tx, start = sam(gradx.frozen(gradx.sgd(0.25), "b")), {"a": jnp.ones(()), "b": jnp.ones(())}
    params, states = run(tx, start, {"a": np.ones(3, np.float32), "b": np.full(3, 9, np.float32)})
    chex.assert_trees_all_close(params, {"a": np.array([1.5, 0.75, 1.25]), "b": np.ones(3)})
    reported = [gradx.eval_params(tx, *at(i, (states, params)))["a"] for i in range(3)]
    np.testing.assert_allclose(reported, [1, 0.75, 0.75], rtol=1e-6)


@pytest.mark.parametrize("opaque_mode", [False, True])
def test_sam_maximizes_as_it_would_minimize_the_negative(opaque_mode):
    tx = sam(pytorch.sgd(0.5, maximize=True), opaque_mode=opaque_mode)
    extra = {"value_fn": lambda p: -(p**2) / 2}
    params, _ = run(tx, np.float32(2), np.zeros(2), lambda p, _: -p, lambda *_: extra)
    assert params[0 if opaque_mode else 1] == pytest.approx(0.75)  # 2 - (2 + 0.5) / 2.


def bowl(center):
    return lambda w: jnp.mean((w - jnp.asarray(center)) ** 2) / 2


@pytest.mark.parametrize(
    "inner",
    [
        sam(gradx.sgd(0.1), opaque_mode=True),
        gradx.polyak_sgd(),
        optax.polyak_sgd(),
        gradx.chain(gradx.sgd(0.1), gradx.reduce_on_plateau()),
        gradx.chain(gradx.sgd(0.1), optax.contrib.reduce_on_plateau()),
        gradx.lbfgs(),
        gradx.inject_hyperparams(gradx.polyak_sgd)(),
    ],
)
def test_accumulation_refuses_to_pass_on_the_last_microbatch_s_loss(inner):
    tx, w = gradx.MultiSteps(inner, 2), np.float32(0)
    with pytest.raises((ValueError, TypeError), match=r"last microbatch.*whole_batch_extras=True"):
        tx.update(w, tx.init(w), w, value=1.0, grad=w, value_fn=bowl(4.0))


def test_accumulation_gives_the_large_batch_s_step_from_its_loss():
    def end(tx):
        extra = {"value": 1.0, "value_fn": bowl([0.0, 4.0])}
        return run(tx, np.float32(0), np.float32([0, 4]), lambda w, c: w - c, lambda *_: extra)[0][-1]

    inner = gradx.sam(gradx.sgd(0.1), gradx.chain(gradx.normalize(), gradx.sgd(0.05)), opaque_mode=True)
    assert end(gradx.MultiSteps(inner, 2, whole_batch_extras=True)) == pytest.approx(0.205)
    assert end(gradx.MultiSteps(optax.sgd(0.1), 2)) == pytest.approx(0.2)  # It takes extras, but reads none.


def test_the_wrappers_leave_the_rate_its_name():
    for wrap in (sam, gradx.cautious, gradx.quantized, lambda tx: gradx.schedule_free(tx, 0.3)):
        assert gradx.replace(wrap(gradx.adam(0.1)), learning_rate=0.2) == wrap(gradx.adam(0.2))
    tx = gradx.replace(sam(gradx.sgd(0.1)), adv_learning_rate=0.7)
    assert gradx.hyperparams(tx, tx.init(noise(3)))["adv_learning_rate"] == 0.7


def test_fit_gives_opaque_sam_its_second_gradient():
    tx = sam(gradx.sgd(0.5), opaque_mode=True)
    run = gradx.fit(lambda p, batch: p**2 / 2, jnp.float32(2), tx, np.zeros(1), steps=2)
    assert run.params == pytest.approx(0.125)  # 2 - (2 + 0.5) / 2 = 0.75, then 0.75 - (0.75 + 0.5) / 2.
    with pytest.raises(TypeError, match="grad_fn"):
        first_update(tx, noise(3))


@pytest.mark.parametrize("make", [gradx.schedule_free_sgd, gradx.schedule_free_adamw])
def test_a_warm_up_of_a_schedule_is_refused_by_name(make):
    with pytest.raises(ValueError, match="warmup_steps needs a constant learning_rate"):
        make(gradx.constant_schedule(0.1), warmup_steps=5)

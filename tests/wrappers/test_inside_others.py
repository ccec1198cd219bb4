"""Loss scaling and the point to evaluate, where another transformation or driver holds the wrapper."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.helpers import assert_close

TARGET = np.array([1.0, -2.0, 0.5], np.float32)
CURVATURE = np.array([1.0, 0.5, 2.0], np.float32)
START = np.zeros(3, np.float32)
SCALED = gradx.loss_scaled(gradx.sgd(0.1))


def bowl(params, batch=None):
    return jnp.sum(CURVATURE.astype(params.dtype) * (params - TARGET.astype(params.dtype)) ** 2)


def tiny(params, batch=None):
    return 1e-8 * bowl(params).astype(jnp.float32)


def tiny_in_float16(params, batch=None):
    return tiny(params.astype(jnp.float16))


def fit(loss, tx, steps, start=START):
    return gradx.fit(loss, start, tx, np.zeros(1, np.float32), steps)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip(1.0), SCALED),
        optax.MultiSteps(SCALED, 2),
        gradx.chain(gradx.clip(1.0), optax.chain(SCALED)),
        gradx.MultiSteps(gradx.inject_hyperparams(lambda: SCALED)(), 2),
    ],
)
def test_loss_scaling_inside_another_transformation_is_refused(tx):
    with pytest.raises(TypeError, match="loss_scaled must be outermost"):
        fit(bowl, tx, 2)


def test_loss_scaling_around_optax_takes_the_unscaled_steps():
    tx = optax.MultiSteps(optax.chain(optax.clip(1.0), optax.sgd(0.1)), 2)
    assert_close(fit(bowl, gradx.loss_scaled(tx), 8).params, fit(bowl, tx, 8).params)


ASCENT = gradx.chain(gradx.normalize(), gradx.sgd(0.05))
TAKE_THEIR_OWN_GRADIENTS = {
    "lbfgs": gradx.lbfgs(),
    "optax": optax.chain(optax.sgd(1e8), optax.scale_by_zoom_linesearch(9)),
    "backtracking": gradx.chain(gradx.sgd(1e8), gradx.scale_by_backtracking_linesearch(9, store_grad=True)),
    "sam": gradx.sam(gradx.sgd(2e7), ASCENT, opaque_mode=True),
    "sophia": gradx.sophia(0.3, b1=0.0, b2=0.0, weight_decay=0.0, gamma=1.0, eps=1e-20, update_interval=1),
}


@pytest.mark.parametrize("name", TAKE_THEIR_OWN_GRADIENTS)
def test_gradients_that_a_stage_takes_are_scaled_too(name):
    tx = TAKE_THEIR_OWN_GRADIENTS[name]
    expected = fit(tiny, tx, 30).params
    assert_close(expected, TARGET, 0, 0.1)
    assert_close(fit(tiny_in_float16, gradx.loss_scaled(tx, 2.0**24), 30).params, expected, 0, 0.05)


@pytest.mark.parametrize("name", ["lbfgs", "sam"])
def test_float16_params_move_under_the_default_scale(name):
    run = fit(tiny, gradx.loss_scaled(TAKE_THEIR_OWN_GRADIENTS[name]), 30, np.float16(START))
    assert run.params.dtype == np.float16
    assert_close(np.float32(run.params), TARGET, 0, 0.1)


def test_an_overflow_in_an_inner_gradient_skips_the_step():
    # The gradient is 2 at the start, and 2,002 where the climb ends, which overflows at this scale.
    tx = gradx.loss_scaled(gradx.sam(gradx.sgd(1e-3, 0.5), gradx.sgd(500.0), opaque_mode=True), 128.0)

    def loss(x):
        return jnp.float32(jnp.float16(x) * jnp.float16(x))

    update, state = tx.update(2.0 * 128, tx.init(1.0), 1.0, value_fn=loss)
    assert (update, state.loss_scale, state.total_skipped, gradx.tree.get(state, "trace")) == (0, 64, 1, 0)
    with pytest.raises(ValueError, match="unscaled, as value_fn="):
        tx.update(1.0, state, 1.0, grad_fn=lambda x, index: x)


def test_the_point_to_evaluate_under_optax_s_schedule_free():
    tx = optax.contrib.schedule_free_adamw(0.1)
    params, state = START, tx.init(START)
    update = jax.jit(tx.update)
    for _ in range(10):
        updates, state = update(jax.grad(bowl)(params), state, params)
        params = optax.apply_updates(params, updates)
    expected = optax.contrib.schedule_free_eval_params(state, params)
    assert np.abs(expected - params).max() > 0.01
    assert_close(gradx.eval_params(tx, state, params), expected)
    for holder in (tx, optax.chain(optax.clip(1e3), tx), gradx.apply_if_finite(tx, 1)):
        assert_close(fit(bowl, holder, 10).eval_params, expected, 1e-4)


@pytest.mark.parametrize(
    "tx",
    [
        gradx.schedule_free_sgd(0.1),
        gradx.averaged(gradx.sgd(0.1), 0.9),
        gradx.lookahead(gradx.sgd(0.1), 3, 0.5),
        gradx.sam(gradx.sgd(0.1), ASCENT),
        gradx.conventions.textbook.nesterov(0.1, 0.9),
    ],
)
def test_the_point_to_evaluate_inside_an_optax_chain(tx):
    alone = fit(bowl, tx, 5)
    assert np.abs(alone.eval_params - alone.params).max() > 0.01
    assert_close(fit(bowl, optax.chain(optax.identity(), tx), 5).eval_params, alone.eval_params)


def test_the_point_to_evaluate_in_one_of_optax_s_groups():
    groups = {"a": optax.contrib.schedule_free_sgd(0.1), "b": optax.sgd(0.1)}
    tx = optax.partition(groups, {"a": "a", "b": "b"})
    run = fit(lambda params, _: bowl(params["a"]) + bowl(params["b"]), tx, 5, {"a": START, "b": START})
    assert_close(run.eval_params, {name: fit(bowl, one, 5).eval_params for name, one in groups.items()})


def test_the_point_to_evaluate_under_optax_s_lookahead_and_sam():
    pair = optax.LookaheadParams(fast=TARGET, slow=START)
    tx = optax.lookahead(optax.sgd(0.1), 3, 0.5)
    assert gradx.eval_params(tx, tx.init(pair), pair) is START
    tx = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.05))
    climb, state = tx.update(np.ones(3, np.float32), tx.init(TARGET), TARGET)
    assert climb.all()
    assert_close(gradx.eval_params(tx, state, TARGET + climb), TARGET)

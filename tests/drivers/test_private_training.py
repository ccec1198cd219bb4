"""The drivers give DP-SGD a gradient for each example."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.drivers.test_models import nnx_loss, nnx_model
from tests.helpers import import_nnx
from tests.training.problems import DATA, PARAMS, assert_close, assert_same, fit, loss


def test_fit_and_sweep_equal_a_loop_over_optax():
    tx, params = optax.contrib.dpsgd(0.1, 1.0, 0.5, key=3), PARAMS
    state, each = tx.init(params), jax.jit(jax.vmap(jax.grad(loss), (None, 0)))
    for _ in range(5):
        updates, state = tx.update(each(params, DATA), state)
        params = optax.apply_updates(params, updates)
    run = gradx.fit(loss, PARAMS, gradx.dpsgd(0.1, 1.0, 0.5, key=3), DATA, 5)
    assert_close((run.params, run.losses[0]), (params, loss(PARAMS, DATA)))
    space = gradx.grid(learning_rate=[0.001, 0.1], l2_norm_clip=1.0, noise_multiplier=0.5, key=3)
    assert_close(gradx.sweep(loss, PARAMS, gradx.dpsgd, DATA, space, 5).best.params, params)


def test_each_run_has_its_own_secret_noise_and_resumes_with_it(tmp_path):
    tx = gradx.chain(gradx.differentially_private_aggregate(1.0, 1.0), optax.sgd(0.1))
    half = fit(tx, steps=4, checkpoint_dir=tmp_path)
    assert (fit(tx, steps=4).params["w"] != half.params["w"]).all()
    resumed = fit(tx, steps=8, checkpoint_dir=tmp_path)
    assert_same(resumed.params, fit(tx, half.params, steps=4, state=half.state).params)


def test_each_example_and_step_has_its_own_dropout_mask():
    nnx = import_nnx()

    def kept(model, batch):
        return jnp.sum(model[0](model[1] * batch[0]))

    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), jnp.zeros(50)
    one, two = (
        gradx.fit(kept, model, gradx.dpsgd(1.0, 99.0, 0.0), np.ones((400, 50)), n).params[1] for n in (1, 2)
    )
    assert abs(one + 1).max() < 0.3 and not np.allclose(two, 2 * one)


def test_what_would_leak_is_refused():
    private = gradx.dpsgd(0.1, 1.0, 1.0)
    with pytest.raises(ValueError, match="no stage may read the loss"):
        fit(gradx.chain(private, gradx.reduce_on_plateau()))
    with pytest.raises(ValueError, match="statistics or a model_state"):
        gradx.fit(nnx_loss, nnx_model(), private, DATA, 1)

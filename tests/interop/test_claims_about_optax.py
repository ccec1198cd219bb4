"""Figures that the docs give for Optax's own behaviour, against Optax itself."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx


def first_update(tx, grad):
    param = jnp.zeros(())
    return tx.update(jnp.float32(grad), tx.init(param), param, value=jnp.float32(1))[0]


@pytest.mark.parametrize("make", [lambda lib: lib.polyak_sgd(), lambda lib: lib.contrib.momo()])
def test_optax_takes_no_polyak_step_below_a_squared_norm_of_float64s_epsilon(make):
    above, below = 2e-8, 1e-8  # Their squares lie on either side of 2.2e-16.
    np.testing.assert_allclose([first_update(make(optax), g) for g in (above, below)], [-above, 0], rtol=1e-5)
    np.testing.assert_allclose(first_update(make(gradx), below), -below, rtol=1e-5)


def test_optaxs_dowg_without_eps_gives_nan():
    assert np.isnan(first_update(optax.contrib.dowg(eps=0), 1.0))


def test_optax_broadcasts_a_column_against_a_row_in_only_some_losses():
    column, row = jnp.ones((3, 1)), jnp.ones(3)
    assert optax.huber_loss(column, row).shape == (3, 3)
    for loss in (optax.squared_error, optax.l2_loss, optax.losses.perceptron_loss):
        with pytest.raises(ValueError, match=r"[Ss]hape"):
            loss(column, row)

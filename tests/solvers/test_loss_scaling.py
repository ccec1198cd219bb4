import jax.numpy as jnp
import optax
import pytest

import gradx


@pytest.mark.parametrize("holder", [lambda tx: tx, optax.chain, lambda tx: optax.MultiSteps(tx, 2)])
def test_minimize_refuses_loss_scaling(holder):
    with pytest.raises(TypeError, match=r"cannot use loss_scaled|loss_scaled must be outermost"):
        gradx.minimize(lambda x: jnp.sum(x**2), jnp.ones(2), holder(gradx.loss_scaled(gradx.sgd(0.1))))

import jax.numpy as jnp
import numpy as np
import pytest

import gradx


def bowl(x, batch):
    return 5 * jnp.sum(x**2)


def test_the_loss_turns_at_the_limit_of_stability():
    test = gradx.learning_rate_range_test(bowl, np.ones(2), gradx.sgd, None, 40, low=1e-3, high=1e4)
    rates = np.geomspace(1e-3, 1e4, 40)[: len(test.losses)]
    np.testing.assert_allclose(test.learning_rates, rates)
    np.testing.assert_allclose(test.losses[1:], 10 * np.cumprod(1 - 10 * rates)[:-1] ** 2, rtol=2e-3)
    assert 0.01 < test.suggestion < 0.04  # Descent is stable up to 0.2.
    assert "suggestion" in repr(test)


def test_a_range_that_is_all_too_high_gives_no_suggestion():
    assert (
        gradx.learning_rate_range_test(bowl, np.ones(2), gradx.sgd, None, low=1, high=10).suggestion is None
    )
    with pytest.raises(ValueError, match="0 < low < high"):
        gradx.learning_rate_range_test(bowl, np.ones(2), gradx.sgd, None, low=0)

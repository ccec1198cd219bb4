"""Learn a rate schedule by differentiating the final loss through a whole noisy run of `fit`."""

import jax
import jax.numpy as jnp

import gradx

STEPS, KNOTS = 100, 6
curvatures = jnp.logspace(-1, 1, 20)


def true_loss(params):
    return jnp.sum(curvatures * params**2) / 2


def noisy_loss(params, key):
    return true_loss(params) + params @ jax.random.normal(key, params.shape)


def final_loss(log_rates, key):
    """Train with Adam, under a schedule that runs through `log_rates` at evenly spaced steps."""
    tx = gradx.adam(lambda count: jnp.exp(jnp.interp(count, jnp.linspace(0, STEPS, KNOTS), log_rates)))
    return true_loss(gradx.fit(noisy_loss, jnp.full(20, 3.0), tx, steps=STEPS, key=key, has_key=True).params)


@jax.jit
def mean_loss(log_rates, keys):
    return jax.vmap(final_loss, (None, 0))(log_rates, keys).mean()


training_keys, test_keys = jax.random.split(jax.random.key(0), (2, 32))
constants = jnp.log(jnp.logspace(-2, 0, 21))
best = min(constants, key=lambda log_rate: mean_loss(jnp.full(KNOTS, log_rate), training_keys))
constant = jnp.full(KNOTS, best)

learned = gradx.fit(mean_loss, constant, gradx.adam(0.1), training_keys, steps=100).params

before, after = mean_loss(constant, test_keys), mean_loss(learned, test_keys)
print(f"best constant rate {jnp.exp(best):.3f}: loss {before:.3f} on fresh noise")
print(f"learned rates {' '.join(f'{rate:.3f}' for rate in jnp.exp(learned))}: loss {after:.3f}")

"""No driver: compose Adam from its pieces, jit the step, and vmap it over learning rates."""

import jax
import jax.numpy as jnp

import gradx


def loss(params):
    return (1 - params[0]) ** 2 + 100 * (params[1] - params[0] ** 2) ** 2  # Rosenbrock's valley


def optimizer(lr):
    return gradx.chain(gradx.scale_by_adam(), gradx.scale(-lr))


@jax.jit
@jax.vmap
def step(lr, params, state):
    updates, state = optimizer(lr).update(jax.grad(loss)(params), state, params)
    return gradx.apply_updates(params, updates), state


rates = jnp.array([0.001, 0.01, 0.1, 1.0])
params = jnp.tile(jnp.array([-1.2, 1.0]), (len(rates), 1))
state = jax.vmap(lambda lr, params: optimizer(lr).init(params))(rates, params)
for _ in range(2000):
    params, state = step(rates, params, state)
for lr, point in zip(rates, params, strict=True):
    print(f"rate {lr:<6.3g} loss {loss(point):.2e} at ({point[0]:.3f}, {point[1]:.3f})")

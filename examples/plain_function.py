"""Which method, at which settings, gets furthest down Rosenbrock's valley in 500 steps? There is no data."""

import jax.numpy as jnp

import gradx


def rosenbrock(point):
    x, y = point
    return (1 - x) ** 2 + 100 * (y - x**2) ** 2


def optimizer(method, **values):
    return method(**values)


space = gradx.grid(method=gradx.sgd, learning_rate=jnp.logspace(-4, -2, 9), momentum=[0, 0.9, 0.99])
space += gradx.grid(method=gradx.adam, learning_rate=jnp.logspace(-2, 0, 9))
result = gradx.sweep(rosenbrock, jnp.array([-1.5, 2.0]), optimizer, space=space, steps=500)
print(result, f"It ends at {result.best.params}.", sep="\n")

"""Run a sweep with nothing but an installed gradx and its required dependencies."""

import jax.numpy as jnp

import gradx
import gradx.plot

result = gradx.sweep(
    lambda x, batch: jnp.mean((x - batch) ** 2),
    lambda key: jnp.zeros(()),
    gradx.sgd,
    jnp.full(4, 3.0),
    gradx.grid(learning_rate=[1e-3, 0.25, 1e3]),
    steps=30,
)
assert result.best.hyperparams["learning_rate"] == 0.25
assert abs(result.best.params - 3) < 1e-4

try:
    result.to_dataframe()
except ImportError as error:
    assert "pip install" in str(error)
else:
    raise AssertionError("pandas should not be among the required dependencies")
print("The wheel works.")

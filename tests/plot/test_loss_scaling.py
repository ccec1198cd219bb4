import jax.numpy as jnp
import numpy as np

import gradx
from gradx import plot


def test_a_trajectory_under_loss_scaling_takes_whole_steps():
    optimizers = {"scaled": gradx.loss_scaled(gradx.sgd(0.25))}
    points, _ = plot.trajectories(lambda p: jnp.sum(p**2), optimizers, [1.0, -2.0], steps=3)["scaled"]
    np.testing.assert_allclose(points, np.outer([1, 0.5, 0.25, 0.125], [1, -2]), rtol=1e-6)

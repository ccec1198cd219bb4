"""MAML (Finn et al., 2017): learn first weights from which five steps on ten points fit any sine wave."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import gradx

rng = np.random.default_rng(0)
x = rng.uniform(-5, 5, (2200, 2, 10))  # For each task, ten points to learn from and ten to be judged on.
y = rng.uniform(0.1, 5, (2200, 1, 1)) * np.sin(x + rng.uniform(0, np.pi, (2200, 1, 1)))
train, test = (x[:2000], y[:2000]), (x[2000:], y[2000:])


def loss_fn(model, points):
    return jnp.mean((jax.vmap(model)(points[0]) - points[1]) ** 2)


def loss_after_learning(model, tasks):
    def one_task(x, y):
        return loss_fn(gradx.fit(loss_fn, model, gradx.sgd(0.01), (x[0], y[0]), 5).params, (x[1], y[1]))

    return jax.vmap(one_task)(*tasks).mean()


model = eqx.nn.MLP("scalar", "scalar", 40, 2, jnp.tanh, key=jax.random.key(0))
run = gradx.fit(loss_after_learning, model, gradx.adam(3e-3), train, 1000, 8)
before, after = (eqx.filter_jit(loss_after_learning)(start, test) for start in (model, run.params))
print(f"Error on new waves: {before:.2f} from random weights, {after:.2f} from learned ones")

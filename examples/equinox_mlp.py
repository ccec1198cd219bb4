"""Train an Equinox model in bfloat16, and evaluate its averaged weights."""

import equinox as eqx
import jax
import jax.numpy as jnp

import gradx

model = eqx.nn.MLP("scalar", "scalar", 32, 2, jnp.tanh, dtype=jnp.bfloat16, key=jax.random.key(0))
x = jnp.linspace(-2, 2, 128, dtype=jnp.bfloat16)

# gradx leaves alone whatever is not a float array, so the model needs no filtering.
tx = gradx.averaged(gradx.adamw(0.01, mask="*/weight"), average_decay=0.95)
state = tx.init(model)


def loss_fn(model):
    return gradx.squared_error(jax.vmap(model)(x), jnp.sin(2 * x)).mean()


@eqx.filter_jit
def train_step(model, state):
    updates, state = tx.update(eqx.filter_grad(loss_fn)(model), state, model)
    return eqx.apply_updates(model, updates), state


for _ in range(400):
    model, state = train_step(model, state)

loss = loss_fn(gradx.eval_params(tx, state, model))
print(f"loss of the last weights {loss_fn(model):.5f}, of the averaged weights {loss:.5f}")

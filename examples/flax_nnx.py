"""Fine-tune a Flax NNX model with a frozen first layer, a schedule and logged norms."""

import jax.numpy as jnp
from flax import nnx

import gradx

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(1, 64, bias_init=nnx.initializers.normal(1), rngs=rngs), nnx.tanh, nnx.Linear(64, 1, rngs=rngs)
)
x = jnp.linspace(-2, 2, 128)[:, None]
y = jnp.sin(2 * x)

rate = gradx.warmup_cosine_decay_schedule(0, 0.05, warmup_steps=20, decay_steps=400)
tx = gradx.with_norms(gradx.chain(gradx.clip_by_global_norm(1.0), gradx.adamw(rate, mask="*/kernel")))
optimizer = nnx.Optimizer(model, gradx.frozen(tx, "layers/0/*"), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer):
    loss, grads = nnx.value_and_grad(lambda model: gradx.squared_error(model(x), y).mean())(model)
    optimizer.update(model, grads)
    return loss


for step in range(400):
    loss = train_step(model, optimizer)
    if step % 100 == 99:
        print(f"step {step + 1}: loss {loss:.4f}, gradient norm {optimizer.opt_state.grad_norm[...]:.4f}")

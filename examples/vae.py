"""A variational autoencoder whose KL weight is annealed, and a sweep over how far and how fast.

With `has_step`, the loss gets the step. The loss changes from point to point, so it cannot rank them: they are ranked
by the evidence lower bound, which weighs the KL term fully.
"""

import jax
import jax.numpy as jnp
import numpy as np

import gradx

FEATURES, LATENTS, NOISE = 8, 2, 0.3

generator = np.random.default_rng(0)
causes, mixing = generator.normal(size=(768, LATENTS)), generator.normal(size=(LATENTS, FEATURES))
x = (causes @ mixing + NOISE * generator.normal(size=(768, FEATURES))).astype(np.float32)
train, validation = x[:512], x[512:]


def init(key):
    encoder_key, decoder_key = jax.random.split(key)
    return {
        "encoder": 0.1 * jax.random.normal(encoder_key, (FEATURES, LATENTS)),
        "log_deviation": jnp.zeros(LATENTS),
        "decoder": 0.1 * jax.random.normal(decoder_key, (LATENTS, FEATURES)),
    }


def loss_fn(params, batch, key, step, kl_weight, warmup_steps):
    mean, deviation = batch @ params["encoder"], jnp.exp(params["log_deviation"])
    latents = mean + deviation * jax.random.normal(key, mean.shape)
    error = jnp.sum((latents @ params["decoder"] - batch) ** 2, axis=1).mean() / (2 * NOISE**2)
    kl = jnp.sum((mean**2 + deviation**2 - 1) / 2 - params["log_deviation"], axis=1).mean()
    weight = kl_weight * jnp.minimum(1, step / warmup_steps)
    return error + weight * kl, {"elbo": -error - kl, "kl": kl, "weight": weight}


result = gradx.sweep(
    loss_fn,
    init,
    gradx.adam,
    train,
    gradx.grid(learning_rate=0.02, kl_weight=[0.1, 1.0, 10.0], warmup_steps=[100, 400]),
    steps=1000,
    batch_size=64,
    validation=validation,
    evaluate_every=100,
    monitor="elbo",
    maximize=True,
    loss_args=["kl_weight", "warmup_steps"],
    has_key=True,
    has_aux=True,
    has_step=True,
)
print(result)
print("The winner's KL term at each evaluation:", result.history["kl"][:, result.best.index, 0].round(2))

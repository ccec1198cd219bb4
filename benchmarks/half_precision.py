"""The character transformer in float16, with and without loss scaling, beside float32."""

import jax
import jax.numpy as jnp

import gradx
from benchmarks.timing import header, row
from examples import char_transformer as transformer

STEPS = 400


def in_float16(weight):
    """Float32 params, and float16 arithmetic up to the logits."""

    def loss(params, rows):
        logits = transformer.predict(gradx.tree.cast(params, jnp.float16), rows[:, :-1]).astype(jnp.float32)
        return weight * gradx.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    return loss


def main():
    alphabet, train, validation = transformer.windows(transformer.read_text())
    params = transformer.init(jax.random.key(0), len(alphabet))
    adamw = gradx.adamw(transformer.schedule(1e-2, STEPS), b2=0.99, eps=1e-12)
    # A mean over a million tokens has gradients as small as the second weight makes these.
    small = transformer.BATCH_SIZE * transformer.CONTEXT / 2**20
    runs = {
        "float32": (transformer.loss, adamw),
        "float16, loss_scaled": (in_float16(1), gradx.loss_scaled(adamw)),
        "float16, loss / 2,048": (in_float16(small), adamw),
        "float16, loss / 2,048, loss_scaled": (in_float16(small), gradx.loss_scaled(adamw)),
    }
    header(f"Validation loss after {STEPS} steps", "arithmetic", "loss", "over float32's")
    losses = {}
    for name, (loss, tx) in runs.items():
        run = gradx.fit(loss, params, tx, train, STEPS, transformer.BATCH_SIZE, progress=False)
        losses[name] = float(jax.jit(transformer.loss)(run.eval_params, validation))
        row(name, f"{losses[name]:.4f}", f"{losses[name] / losses['float32'] - 1:+.2%}")


if __name__ == "__main__":
    main()

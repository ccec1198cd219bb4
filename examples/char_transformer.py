"""Train a small character-level transformer on a text file, tuning each optimizer's rate first.

Run it as `python examples/char_transformer.py [FILE]`. Without a file it reads Python's own help topics.
"""

import argparse
import functools
import sys
import time
import unicodedata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import gradx

CONTEXT = 32
HEAD_SIZE = 16
BATCH_SIZE = 16
LEAST_CHARACTERS = 20 * (CONTEXT + 1)
LARGEST_ALPHABET = 20_000


def is_matrix(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


OPTIMIZERS = {
    "adamw": functools.partial(gradx.adamw, b2=0.99, weight_decay=0.01, mask=is_matrix),
    "adamw-8bit": lambda rate: gradx.quantized(OPTIMIZERS["adamw"](rate)),
    "muon": functools.partial(gradx.muon, weight_decay=0.01, matrices="hidden", consistent_rms=0.2),
    "normuon": functools.partial(gradx.normuon, weight_decay=0.01),
    "soap": gradx.soap,
    "shampoo": functools.partial(gradx.shampoo, b2=0.99, weight_decay=0.01),
    "kron": functools.partial(gradx.kron, weight_decay=0.01),
}


def read_text(path=None):
    """The text of a UTF-8 file, with any line endings and with or without a byte-order mark."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 ({error.reason} at byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is UTF-16 or not text. Save it as UTF-8.")
    return unicodedata.normalize("NFC", text)  # Or an accent might count as a character of its own.


def windows(text):
    """The alphabet, and the text in windows for training and for validation, which takes every tenth."""
    if len(text) < LEAST_CHARACTERS:
        raise ValueError(f"The text has {len(text)} characters, but at least {LEAST_CHARACTERS} are needed.")
    alphabet, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    if len(alphabet) > LARGEST_ALPHABET:
        raise ValueError(
            f"The text has {len(alphabet)} different characters; the limit is {LARGEST_ALPHABET}."
        )
    rows = tokens[: len(tokens) - len(tokens) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1).astype(np.int32)
    held_out = np.arange(len(rows)) % 10 == 9
    validation = rows[held_out]
    return "".join(map(chr, alphabet)), rows[~held_out], validation[:: -(-len(validation) // 512)]


def init(key, alphabet_size, width=64, layers=2):
    keys = iter(jax.random.split(key, 3 + 4 * layers))

    def dense(inputs, outputs, gain=1.0):
        return {"kernel": jax.random.normal(next(keys), (inputs, outputs)) * (gain / inputs**0.5)}

    def block():
        return {
            "norm_1": {"scale": jnp.ones(width)},
            "qkv": dense(width, 3 * width),
            "out": dense(width, width, 0.5),
            "norm_2": {"scale": jnp.ones(width)},
            "up": dense(width, 4 * width),
            "down": dense(4 * width, width, 0.5),
        }

    return {
        "embedding": 0.3 * jax.random.normal(next(keys), (alphabet_size, width)),
        "positions": 0.3 * jax.random.normal(next(keys), (CONTEXT, width)),
        "blocks": [block() for _ in range(layers)],
        "norm": {"scale": jnp.ones(width)},
        "head": dense(width, alphabet_size, 0.5),
    }


def normalized(x, norm):
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * norm["scale"]


def predict(params, tokens):
    """The logits of the character that follows each of `tokens`, which has shape (windows, CONTEXT)."""
    x = (params["embedding"][tokens] + params["positions"]).reshape(tokens.size, -1)
    for block in params["blocks"]:
        fused = (normalized(x, block["norm_1"]) @ block["qkv"]["kernel"]).reshape(
            *tokens.shape, 3, -1, HEAD_SIZE
        )
        mixed = jax.nn.dot_product_attention(*jnp.unstack(fused, axis=2), is_causal=True)
        x += mixed.reshape(x.shape) @ block["out"]["kernel"]
        x += jax.nn.relu(normalized(x, block["norm_2"]) @ block["up"]["kernel"]) @ block["down"]["kernel"]
    return (normalized(x, params["norm"]) @ params["head"]["kernel"]).reshape(*tokens.shape, -1)


def loss(params, rows):
    return gradx.softmax_cross_entropy_with_integer_labels(predict(params, rows[:, :-1]), rows[:, 1:]).mean()


def schedule(peak, steps):
    """Up for a tenth of the steps, then down to zero in a straight line."""
    warmup = steps // 10
    return gradx.join_schedules(
        [gradx.linear_schedule(0, peak, warmup), gradx.linear_schedule(peak, 0, steps - warmup)], [warmup]
    )


@functools.partial(jax.jit, static_argnums=3)
def continuation(params, window, key, length):
    def next_token(window, key):
        token = jax.random.categorical(key, predict(params, window[None])[0, -1] / 0.7)
        return jnp.append(window[1:], token), token

    return jax.lax.scan(next_token, window, jax.random.split(key, length))[1]


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=["adamw", "muon", "soap"])
    parser.add_argument("--rates", type=positive, default=4, help="learning rates to try for each optimizer")
    parser.add_argument("--steps", type=positive, default=400, help="steps in each trial")
    parser.add_argument("--final-steps", type=positive, default=2000, help="steps for the winner")
    parser.add_argument("--layers", type=positive, default=2)
    parser.add_argument("--heads", type=positive, default=4, help=f"the width is {HEAD_SIZE} times this")
    options = parser.parse_args(arguments)
    try:
        alphabet, train, validation = windows(read_text(options.file))
    except ValueError as error:
        parser.error(str(error))

    model = functools.partial(
        init, alphabet_size=len(alphabet), width=HEAD_SIZE * options.heads, layers=options.layers
    )
    evaluate = functools.partial(loss, rows=validation)
    space = gradx.grid(rate=np.geomspace(3e-3, 3e-2, options.rates))
    print(f"{train.size:,} characters to train on, of {len(alphabet)} kinds.\n")
    print("optimizer   best rate  validation loss  seconds")
    best = {}
    for name in options.optimizers:
        began = time.perf_counter()

        def optimizer(rate, name=name):
            return OPTIMIZERS[name](schedule(rate, options.steps))

        result = gradx.sweep(
            loss, model, optimizer, train, space, options.steps, BATCH_SIZE, evaluate=evaluate
        )
        best[name] = result.best
        print(
            f"{name:<10}{result.best.hyperparams['rate']:>11.3g}{result.best.score:>17.4f}"
            f"{time.perf_counter() - began:>9.1f}" + "  (at the edge of its range)" * bool(result.edges),
            flush=True,
        )

    winner, key = min(best, key=lambda name: best[name].score), jax.random.key(0)
    tx = OPTIMIZERS[winner](schedule(best[winner].hyperparams["rate"], options.final_steps))
    # With a patience, fit keeps the best weights, which matters when a short text is learnt by heart.
    checks = {"evaluate": evaluate, "evaluate_every": max(1, options.final_steps // 20), "patience": 20}
    run = gradx.fit(loss, model(key), tx, train, options.final_steps, BATCH_SIZE, **checks)
    score = float(jax.jit(evaluate)(run.eval_params))
    print(
        f"\nIn {options.final_steps} steps, {winner} reaches a validation loss of {score:.4f}. It writes:\n"
    )
    sample = "".join(
        alphabet[token] for token in continuation(run.eval_params, validation[0, 1:], key, 300).tolist()
    )
    print("".join(c if c.isprintable() or c in "\n\t" else "?" for c in sample))
    return score


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # A console may lack some of the text's characters.
    main()

"""Steps, matrix methods and drivers on one GPU, beside Optax and PyTorch's fused AdamW, within eight minutes."""

import argparse
import functools
import importlib.util
import os
import time
import types

# PyTorch and the child processes share the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradx
from benchmarks import sweep_contenders, sweep_fit, timing
from benchmarks.cases import CYCLE, RATE, clipped
from benchmarks.guards import with_master_weights
from benchmarks.matrix import filled
from benchmarks.sweep_tasks import TASKS
from benchmarks.trees import transformer

LAST_START = 420  # Seconds, after which no row is begun.
RECIPES = {
    "AdamW": lambda lib: lib.adamw(RATE),
    "clip + AdamW": clipped,
    "apply_if_finite of that": lambda lib: lib.apply_if_finite(clipped(lib), 5),
    "MultiSteps(8) of that": lambda lib: lib.MultiSteps(clipped(lib), CYCLE),
}


def language_loss(params, tokens):
    def normed(x, norm):
        return jax.nn.standardize(x) * norm["scale"] + norm["bias"]

    def linear(x, layer):
        return x @ layer["kernel"] + layer["bias"]

    x = params["tokens"][tokens[:, :-1]] + params["positions"]
    for layer in (params[name] for name in params if name.startswith("layer")):
        heads = linear(normed(x, layer["norm_1"]), layer["qkv"]).reshape(*x.shape[:2], 3, 4, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        x += linear(mixed.reshape(x.shape), layer["out"])
        x += linear(jax.nn.gelu(linear(normed(x, layer["norm_2"]), layer["up"])), layer["down"])
    logits = normed(x, params["norm"]) @ params["tokens"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


class Stepper:
    """Takes `steps` steps a call, from Python or in one compiled loop, with params and state donated."""

    def __init__(self, lib, tx, params, gradient, source, steps, looped=False):
        def step(carry, source):
            updates, state = tx.update(gradient(carry[0], source), carry[1], carry[0])
            return lib.apply_updates(carry[0], updates), state

        def loop(carry, source):
            # The barrier keeps XLA from computing anything of the gradient once for all steps.
            return jax.lax.fori_loop(
                0, steps, lambda _, c: step(*jax.lax.optimization_barrier((c, source))), carry
            )

        self.carry, self.source = jax.tree.map(jnp.copy, (params, tx.init(params))), source
        self.run = jax.jit(loop if looped else step, donate_argnums=0).lower(self.carry, source).compile()
        self.calls, self.megabytes = (
            1 if looped else steps,
            self.run.memory_analysis().temp_size_in_bytes / 1e6,
        )

    def __call__(self):
        for _ in range(self.calls):
            self.carry = self.run(self.carry, self.source)
        return self.carry[0]


def alone(lib, tx, shapes, steps=CYCLE, dtype=jnp.float32):
    params, grads = (jax.tree.map(lambda x: x.astype(dtype), filled(shapes, seed)) for seed in (0, 1))
    return Stepper(lib, tx, params, lambda _, grads: grads, grads, steps, looped=True)


def fused_adamw(shapes):
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    params, grads = (
        [torch.tensor(np.asarray(x), device=device) for x in jax.tree.leaves(filled(shapes, seed))]
        for seed in (0, 1)
    )
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer = torch.optim.AdamW(params, RATE, weight_decay=1e-4, fused=True)

    def run():
        for _ in range(CYCLE):
            optimizer.step()
        params[-1].sum().item()

    return run


def compared(theirs, ours, steps=CYCLE):
    times = timing.interleaved({"theirs": theirs, "ours": ours}, rounds=7, least=0.1)
    micros = (f"{1e6 * np.median(seconds) / steps:,.0f}" for seconds in times.values())
    sizes = (f"{run.megabytes:.0f}" if isinstance(run, Stepper) else "?" for run in (theirs, ours))
    return *micros, timing.ratio(*times.values()), " / ".join(sizes)


def step_rows(model, tree, context):
    tokens = jax.random.randint(jax.random.key(0), (8, context + 1), 0, model["tokens"][0])

    def whole(recipe):
        arguments = filled(model, 0), jax.grad(language_loss), tokens, CYCLE
        return compared(*(Stepper(lib, recipe(lib), *arguments) for lib in (optax, gradx)))

    def looped(recipe):
        return compared(*(alone(lib, recipe(lib), tree) for lib in (optax, gradx)))

    for name, recipe in RECIPES.items():
        yield f"{name}: a whole training step", "Optax", functools.partial(whole, recipe)
    for name in ("clip + AdamW", "MultiSteps(8) of that"):
        yield f"{name}: alone, in a loop", "Optax", functools.partial(looped, RECIPES[name])
    replacing = types.SimpleNamespace(apply_updates=lambda params, new: new)
    narrow = functools.partial(alone, shapes=tree, dtype=jnp.bfloat16)
    yield (
        "bfloat16 clip + AdamW",
        "Optax with master weights",
        lambda: compared(
            narrow(replacing, with_master_weights(clipped(optax))), narrow(gradx, clipped(gradx))
        ),
    )
    adamw = functools.cache(lambda: alone(gradx, gradx.adamw(RATE), tree))
    quantized = gradx.quantized(gradx.adamw(RATE))
    yield "8-bit AdamW", "gradx in float32", lambda: compared(adamw(), alone(gradx, quantized, tree))
    if importlib.util.find_spec("torch"):
        yield "AdamW", "PyTorch, fused", lambda: compared(fused_adamw(tree), adamw())
    else:
        yield "AdamW", "PyTorch, fused", lambda: ['it needs `pip install ".[peers]"`']


def hidden(layers, width):
    return [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)] * layers


def muon_error(width):
    """Against float64, on singular values over four decades."""
    u, _, vt = np.linalg.svd(np.random.default_rng(0).normal(size=(4 * width, width)), full_matrices=False)
    values = np.logspace(0, -4, width)
    matrix, tx = ((u * values) @ vt).astype(np.float32), gradx.orthogonalize()
    values = values / np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return np.linalg.norm(tx.update(matrix, tx.init(matrix))[0] - (u * values) @ vt) / np.linalg.norm(values)


def matrix_rows(sizes):
    def muon(shapes):
        return compared(
            alone(optax, optax.contrib.muon(RATE), shapes), alone(gradx, gradx.muon(RATE), shapes)
        )

    def beside_muon(name, shapes):
        makers = gradx.muon, getattr(gradx, name)
        return compared(*(alone(gradx, make(RATE, matrices="2d"), shapes, 10) for make in makers), 10)

    for layers, width in sizes:
        title = f"Muon, {layers} x {width}, with an error of {muon_error(width):.2%}"
        yield title, "Optax", functools.partial(muon, hidden(layers, width))
    for name in ("soap", "shampoo"):
        title = "{}, {} x {}".format(name, *sizes[0])
        yield title, "gradx's Muon", functools.partial(beside_muon, name, hidden(*sizes[0]))


def driver_rows(fit_steps, steps, few, many):
    def cells(ours, theirs):
        pairs = zip(ours, theirs, strict=True)
        return [cell for a, b in pairs for cell in (f"{b:.2f} / {a:.2f}", f"**{b / a:.2f}**")]

    def fit():
        pair = sweep_fit.contenders(TASKS["digits"](), fit_steps)["arrays"]
        return cells(*([sweep_fit.clock(run)[1] for _ in range(2)] for run in pair))

    @functools.cache
    def seconds(contender, trials):
        result = sweep_contenders.measure(contender, "digits", trials, steps, again=True)
        return result["seconds"], result["again"]

    def sweep(contender, trials):
        return cells(seconds(contender, trials), seconds("vmap", trials))

    yield f"fit, {fit_steps:,} steps", "scan", fit
    for contender, trials in [("exhaustive", few), ("exhaustive", many), ("halving", many)]:
        yield f"{trials:,} trials, {contender}", "one vmap", functools.partial(sweep, contender, trials)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script on any device")
    small, began = parser.parse_args().small, time.monotonic()
    if not small and jax.default_backend() != "gpu":
        parser.exit(
            1, 'JAX finds no GPU. Install its CUDA build into the environment: pip install "jax[cuda13]".\n'
        )
    if small:
        model = transformer(1, 16, 50, 8)
        steps, matrices, drivers = (
            step_rows(model, model, 8),
            matrix_rows([(1, 16)]),
            driver_rows(50, 27, 3, 9),
        )
    else:
        steps = step_rows(transformer(6, 512, 8192, 128), transformer(12, 768, 50257, 1024), 128)
        matrices, drivers = matrix_rows([(6, 128), (12, 768)]), driver_rows(10_000, 2025, 243, 6561)
    per_step = "peer, µs", "gradx, µs", "speed-up", "temporaries, MB"
    for title, columns, rows in [
        ("Steps", per_step, steps),
        ("Matrix methods", per_step, matrices),
        ("Drivers", ("first call, s", "speed-up", "again, s", "speed-up"), drivers),
    ]:
        timing.header(title, "case", "peer", *columns)
        for case, peer, measure in rows:
            timing.row(case, peer, *(measure() if time.monotonic() - began < LAST_START else ["out of time"]))


if __name__ == "__main__":
    main()

"""One step of the modern methods beside Optax, and their memory."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradx
import gradx.contrib
from benchmarks import timing
from benchmarks.trees import SHAPES, dense, transformer

RATE = 1e-3
CYCLE = 10  # Steps between decompositions, and so the steps in each timed call.
SMALL = transformer(6, 128, 100, 64)
UNFUSED = {name: dense(128, 128) for name in ("query", "key", "value")}
TREES = {
    "transformer, 6 x 128": SMALL,
    "the same, query, key and value apart": {
        name: {k: v for k, v in part.items() if k != "qkv"} | UNFUSED if name.startswith("layer") else part
        for name, part in SMALL.items()
    },
    "transformer, 1 x 512": transformer(1, 512, 1000, 128),
    "two squares of 512": [dense(512, 512)] * 2,
    **{name: SHAPES[name] for name in ("mlp", "small-300", "resnet-50")},
}
CONTRIB = {
    "ademamix": lambda lib: lib.contrib.ademamix(RATE),
    "adopt": lambda lib: lib.contrib.adopt(RATE),
    "prodigy": lambda lib: lib.contrib.prodigy(),
    "schedule_free_adamw": lambda lib: lib.contrib.schedule_free_adamw(RATE),
    "schedule_free_sgd": lambda lib: lib.contrib.schedule_free_sgd(RATE),
    "sam": lambda lib: lib.contrib.sam(lib.adam(RATE), lib.chain(lib.contrib.normalize(), lib.sgd(0.05))),
}


def filled(shapes, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: jnp.asarray(0.1 * rng.standard_normal(shape, np.float32)),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


class Run:
    """`calls` steps at a time, each `update` plus `apply_updates`, with params and state donated."""

    def __init__(self, lib, tx, shapes, calls=1):
        self.params, self.grads = filled(shapes, 0), [filled(shapes, 1 + call) for call in range(calls)]
        self.state = jax.tree.map(jnp.copy, tx.init(self.params))

        def step(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return lib.apply_updates(params, updates), state

        self.step = (
            jax.jit(step, donate_argnums=(0, 1)).lower(self.params, self.state, self.grads[0]).compile()
        )

    def __call__(self):
        for grads in self.grads:
            self.params, self.state = self.step(self.params, self.state, grads)
        return self.params

    def per_parameter(self, size):
        return f"{size / sum(leaf.size for leaf in jax.tree.leaves(self.params)):.2f}"


def beside_optax(label, make, shapes, calls=1):
    runs = {lib.__name__: Run(lib, make(lib), shapes, calls) for lib in (optax, gradx)}
    for ours, theirs in zip(*(jax.tree.leaves(run()) for run in runs.values()), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-6)
    times = timing.interleaved(runs, least=0.05)
    steps = [timing.milliseconds([time / calls for time in column]) for column in times.values()]
    timing.row(*label, *steps, timing.ratio(*times.values()))


def muon():
    timing.header("Muon at its defaults", "tree", "Optax, ms", "gradx, ms", "speed-up")
    for name, shapes in TREES.items():
        beside_optax([name], lambda lib: lib.contrib.muon(RATE), shapes)


def contrib():
    timing.header("The rest of optax.contrib", "method", "tree", "Optax, ms", "gradx, ms", "speed-up")
    for name, make in CONTRIB.items():
        for tree in ("mlp", "transformer, 1 x 512"):
            beside_optax([name, tree], make, TREES[tree], calls=2)


def costs():
    methods = {"adamw": gradx.adamw(RATE), "adamw, 8-bit": gradx.quantized(gradx.adamw(RATE))}
    methods["cautious adamw"] = gradx.cautious(gradx.adamw(RATE))
    methods["muon"] = gradx.muon(RATE, matrices="hidden")
    names = "normuon soap shampoo kron mars ademamix adopt adam_atan2 prodigy schedule_free_adamw"
    methods |= {name: getattr(gradx, name)(RATE) for name in names.split()}
    methods["kron, fitting one step in ten"] = gradx.kron(RATE, fit_share=1 / CYCLE)
    runs = {name: Run(gradx, tx, transformer(2, 128, 100, 64), CYCLE) for name, tx in methods.items()}
    times = timing.interleaved(runs, rounds=5)
    columns = "method", "state, bytes a parameter", "temporaries, the same", "ms a step", "times AdamW's"
    timing.header("Cost on a transformer of 2 layers, width 128", *columns)
    for name, run in runs.items():
        timing.row(
            name,
            run.per_parameter(sum(leaf.nbytes for leaf in jax.tree.leaves(run.state))),
            run.per_parameter(run.step.memory_analysis().temp_size_in_bytes),
            timing.milliseconds([time / CYCLE for time in times[name]]),
            timing.ratio(times[name], times["adamw"]),
        )


def main():
    muon()
    contrib()
    costs()


if __name__ == "__main__":
    main()

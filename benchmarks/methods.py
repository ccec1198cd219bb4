"""One step of DoG, GaLore, Sophia and the other less common methods, beside Optax, on a large tree and a small one."""

import argparse
import fnmatch

import jax
import jax.numpy as jnp
import optax

import gradx
from benchmarks import timing
from benchmarks.cases import CYCLES, EXTRAS, METHODS
from benchmarks.stepping import Run, check_same_numbers
from benchmarks.trees import SHAPES, random_tree


class Alternating(Run):
    """Gradients change sign at each call. Under a steady one, a method that finds its own rate would overflow."""

    def __init__(self, tx, apply_updates, params, grads, **options):
        super().__init__(tx, apply_updates, params, grads, **options)
        self.opposite = jax.tree.map(jnp.negative, grads)
        self.state = jax.tree.map(jnp.copy, self.state)  # Optax's slots may be the params, or one another.

    def __call__(self):
        self.grads, self.opposite = self.opposite, self.grads
        return super().__call__()


def inputs(case, tree):
    params, grads = random_tree(tree, 0), random_tree(tree, 1)
    if case == "split_real_and_imaginary":
        return jax.tree.map(jax.lax.complex, (params, grads), (grads, params))
    return params, grads


def start(lib, case, tree):
    calls, extra = CYCLES.get(case, 1), EXTRAS.get(case, {})
    return Alternating(METHODS[case](lib), lib.apply_updates, *inputs(case, tree), calls=calls, **extra)


def compare(case, tree):
    theirs, ours = (start(lib, case, tree) for lib in (optax, gradx))
    # As pairs of reals, if they are complex.
    check_same_numbers(case, *(jax.tree.map(lambda x: x.view(jnp.float32), run()) for run in (ours, theirs)))
    slow = timing.seconds(theirs) > 0.2
    ours()
    times = timing.interleaved({"gradx": ours, "optax": theirs}, rounds=5 if slow else 15)
    timing.row(
        case,
        *(timing.milliseconds([time / ours.calls for time in times[name]]) for name in ("optax", "gradx")),
        timing.ratio(times["optax"], times["gradx"]),
        f"{theirs.first_call:.2f} / {ours.first_call:.2f}",
        f"{theirs.temporary_bytes / 1e6:.2f} / {ours.temporary_bytes / 1e6:.2f}",
        f"{theirs.state_bytes / 1e6:.1f} / {ours.state_bytes / 1e6:.1f}",
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", choices=SHAPES, default=["recommender", "mlp"])
    parser.add_argument("--cases", nargs="+", default=["*"], help="globs over the cases' names")
    options = parser.parse_args(argv)
    for tree in options.trees:
        columns = "Optax, ms", "gradx, ms", "speed-up", "first call, s", "temporaries, MB", "state, MB"
        timing.header(f"Less common methods on {tree}", "case", *columns)
        for case in METHODS:
            if any(fnmatch.fnmatch(case, glob) for glob in options.cases):
                compare(case, tree)


if __name__ == "__main__":
    main()

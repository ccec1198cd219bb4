from functools import partial

import jax
import jax.numpy as jnp

import gradx
from tests.catalogue.entry import Entry


def floats(tree):
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)]


def with_objective(grads, params):
    """A bowl that has the given gradient at `params`."""
    known = {name: grad for name, grad in grads.items() if grad is not None and floats(grad)}

    def value_fn(point):
        total = jnp.float32(0)
        for name, grad in known.items():
            for g, x, origin in zip(*map(floats, (grad, point[name], params[name])), strict=True):
                move = jnp.asarray(x, jnp.complex64) - jnp.asarray(origin, jnp.complex64)
                total += jnp.sum(((jnp.asarray(g, jnp.complex64) + 2 * move).conj() * move).real)
        return total

    return {"value": jnp.float32(0), "grad": grads, "value_fn": value_fn}


def searching(search):
    return lambda **arguments: gradx.chain(gradx.sgd(1.0), search(**arguments))


LOOP = {"differentiation": "A search is a loop of unknown length, which reverse mode cannot go through."}
NOISE = dict.fromkeys(
    ["bfloat16", "float16"],
    "Curvature is learnt from differences, which are noise when the gradients come from no function.",
)
ROUNDED = dict.fromkeys(
    ["bfloat16", "float16"], "The objective sees 16-bit params, so the search rightly picks other steps."
) | {"magnitudes": "The objective itself overflows, and the search reports that as an infinite error."}
SEARCHES = {"extra": with_objective, "refuses": LOOP}
BACKTRACKING = {
    "max_backtracking_steps": 9,
    "slope_rtol": 0.1,
    "decrease_factor": 0.7,
    "increase_factor": 1.4,
}
ZOOM = {"max_linesearch_steps": 9, "max_learning_rate": 3.0, "slope_rtol": 0.01, "curv_rtol": 0.8}

ENTRIES = [
    Entry(
        "scale_by_backtracking_linesearch",
        searching(partial(gradx.scale_by_backtracking_linesearch, store_grad=True)),
        BACKTRACKING | {"max_learning_rate": 0.9, "atol": 0.0, "rtol": 0.0},
        exempt=ROUNDED,
        **SEARCHES,
    ),
    Entry("lbfgs", partial(gradx.lbfgs, memory_size=3), exempt=NOISE, **SEARCHES),
    Entry(
        "lbfgs:fixed",
        partial(gradx.lbfgs, memory_size=3, linesearch=None),
        {"learning_rate": 0.1},
        exempt=NOISE,
    ),
    Entry("bfgs", partial(gradx.bfgs, linesearch=None), {"learning_rate": 0.1}, exempt=NOISE),
    Entry(
        "conjugate_gradient",
        lambda **search: gradx.conjugate_gradient(linesearch=gradx.scale_by_zoom_linesearch(**search)),
        ZOOM | {"tol": 0.0, "increase_factor": 2.5, "approx_dec_rtol": 1e-6, "stepsize_precision": 1e-5},
        exempt=ROUNDED,
        **SEARCHES,
    ),
    Entry("barzilai_borwein", gradx.barzilai_borwein, {"initial_step": 0.1, "max_step": 0.9}, exempt=NOISE),
]

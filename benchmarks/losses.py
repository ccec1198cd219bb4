"""Losses and projections beside Optax's: compiled, compiled with the gradient, and called eagerly.

python -m benchmarks.losses [part of a name ...]
"""

import statistics
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradx
from benchmarks import timing

ROUNDS = 9
SECONDS_PER_SAMPLE = 0.004


def loss_cases(rows, classes, frames):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(rng.normal(size=shape), jnp.float32)

    x, y = normal(rows, classes), normal(rows, classes)
    indices = jnp.asarray(rng.integers(classes, size=rows))
    one_hot = jax.nn.one_hot(indices, classes)
    text = jnp.asarray(rng.integers(1, 30, size=(16, frames // 5)))
    speech = normal(16, frames, 30), jnp.zeros((16, frames)), text, jnp.zeros(text.shape)
    # As many entries as the others, in 8 images.
    pixels = x.reshape(8, -1, 4)
    regions = jax.nn.one_hot(jnp.asarray(rng.integers(4, size=pixels.shape[:2])), 4)
    arguments = {
        "softmax_cross_entropy": (x, one_hot),
        "softmax_cross_entropy_with_integer_labels": (x, indices),
        "kl_divergence": (jax.nn.log_softmax(x), jax.nn.softmax(y)),
        "smooth_labels": (one_hot, 0.1),
        "sigmoid_binary_cross_entropy": (x, one_hot),
        "sigmoid_focal_loss": (x, one_hot),
        "hinge_loss": (x, jnp.sign(y)),
        "squared_error": (x, y),
        "l2_loss": (x, y),
        "huber_loss": (x, y),
        "log_cosh": (x, y),
        "cosine_similarity": (x, y),
        "cosine_distance": (x, y),
        "ntxent": (normal(rows, min(classes, 128)), jnp.arange(rows) // 2),
        "ctc_loss": speech,
        "ctc_loss_with_forward_probs": speech,
        "safe_softmax_cross_entropy": (x, one_hot),
        "poly_loss_cross_entropy": (x, one_hot),
        "kl_divergence_with_log_targets": (jax.nn.log_softmax(x), jax.nn.log_softmax(y)),
        "generalized_kl_divergence": (x, jnp.exp(y)),
        "perceptron_loss": (x, jnp.sign(y)),
        "sparsemax_loss": (x, one_hot),
        "multiclass_hinge_loss": (x, indices),
        "multiclass_perceptron_loss": (x, indices),
        "multiclass_sparsemax_loss": (x, indices),
        "ranking_softmax_loss": (x, jnp.abs(y)),
        "triplet_margin_loss": (x, y, normal(rows, classes)),
        "dice_loss": (pixels, regions),
        "binary_dice_loss": (pixels, regions),
        "multiclass_generalized_dice_loss": (pixels, regions),
    }
    for name, args in arguments.items():
        yield name, getattr(gradx.losses, name), getattr(optax.losses, name), args
    made = (library.losses.make_fenchel_young_loss(jax.nn.logsumexp) for library in (gradx, optax))
    yield "make_fenchel_young_loss", *made, (x, one_hot)


def projection_cases(width):
    rng = np.random.default_rng(0)
    shapes = {"w": (width, width), "b": width}
    tree, normal = (
        {name: jnp.asarray(rng.normal(size=shape), jnp.float32) for name, shape in shapes.items()}
        for _ in "xa"
    )
    arguments = {
        "projection_box": (tree, {"w": -0.5, "b": -0.1}, {"w": 0.5, "b": 0.1}),
        "projection_hypercube": (tree["w"],),  # Optax's takes only one array.
        "projection_vector": (tree, normal),
        "projection_hyperplane": (tree, normal, 1.0),
        "projection_halfspace": (tree, normal, -1000.0),
    }
    for name in gradx.projections.__all__:
        theirs = getattr(optax.projections, name, projection_by_svd)
        yield name, getattr(gradx.projections, name), theirs, arguments.get(name, (tree,))


def projection_by_svd(tree):
    """Optax has no `projection_orthogonal`, so this is what a user would write."""
    u, _, vh = jnp.linalg.svd(tree["w"], full_matrices=False)
    return tree | {"w": jnp.matmul(u, vh, precision="highest")}


def with_gradient(fn):
    def total(*args):
        outputs = jax.tree.leaves(fn(*args))
        if fn.__name__.startswith("ctc"):  # The forward probabilities are not for training on.
            outputs = outputs[:1]
        if fn.__name__.startswith("projection"):  # The plain sum of a point on the simplex is constant.
            outputs = [output**3 for output in outputs]
        return sum(output.sum() for output in outputs)

    return jax.jit(jax.value_and_grad(total))


def seconds(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(call())
    return (time.perf_counter() - start) / repeats


def compare(ours, theirs):
    """Our time, and Optax's over ours: the median of interleaved rounds, with its quartiles."""
    for found, expected in zip(jax.tree.leaves(ours()), jax.tree.leaves(theirs()), strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3 * float(jnp.max(jnp.abs(expected))))
    once = [seconds(call, 1) for call in (ours, theirs)]
    repeats = [1 + int(SECONDS_PER_SAMPLE / taken) for taken in once]
    # Some of Optax's calls take a third of a second. Far from a tie, a few rounds tell as much.
    count = 3 if once[1] > max(0.02, 5 * once[0]) else ROUNDS
    rounds = [(seconds(ours, repeats[0]), seconds(theirs, repeats[1])) for _ in range(count)]
    low, median, high = statistics.quantiles([peer / own for own, peer in rounds])
    return (
        f"{1e6 * statistics.median(own for own, _ in rounds):,.0f} µs, {median:.2f}× ({low:.2f}–{high:.2f})"
    )


def main(only=()):
    sizes = {
        "Small: 32 × 10 inputs, 20 frames, a tree of 72 entries": [
            *loss_cases(32, 10, 20),
            *projection_cases(8),
        ],
        "Large: 512 × 2,000 inputs, 200 frames, a tree of 90,300 entries": [
            *loss_cases(512, 2000, 200),
            *projection_cases(300),
        ],
    }
    forms = {"jit": jax.jit, "jit, with gradient": with_gradient, "eager": lambda fn: fn}
    for title, cases in sizes.items():
        timing.header(title, "function", *forms)
        for name, ours, theirs, args in cases:
            if not only or any(part in name for part in only):
                calls = [
                    (partial(form(ours), *args), partial(form(theirs), *args)) for form in forms.values()
                ]
                timing.row(f"`{name}`", *(compare(*pair) for pair in calls))


if __name__ == "__main__":
    main(sys.argv[1:])

"""On ordinary inputs, every loss has Optax's signature, values and gradients."""

import inspect
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx

SHAPE = (3, 4, 5)
# These return more than losses, and have tests of their own.
OTHERS = "ctc_loss_with_forward_probs", "make_fenchel_young_loss"
LOSSES = [name for name in gradx.losses.__all__ if name not in OTHERS]

pytestmark = pytest.mark.filterwarnings("ignore:.*convex_kl_divergence")


def draw(name, rng):
    """The arrays for a loss, its continuous options, and its static options."""
    x, y = 2 * rng.normal(size=(2, *SHAPE)).astype(np.float32)
    chances = rng.uniform(0.05, 0.95, SHAPE).astype(np.float32)
    classes = rng.integers(4, size=3 * 5).reshape(3, 5)
    mask = (rng.uniform(size=SHAPE) < 0.7) | (np.arange(4)[:, None] == classes[:, None])
    number = rng.uniform(0.2, 0.8)
    along = {"axis": 1}
    frames, text = rng.integers([7, 0], [10, 4], size=(3, 2)).T[..., None]
    tversky = {"smooth": number, "alpha": 1 - number, "beta": 2 * number, "class_weights": chances[0, 0]}
    return {
        "squared_error": ((x, y), {}, {}),
        "l2_loss": ((x, y), {}, {}),
        "log_cosh": ((x, y), {}, {}),
        "huber_loss": ((x, y), {"delta": 3 * number}, {}),
        "hinge_loss": ((x, np.sign(y)), {}, {}),
        "sigmoid_binary_cross_entropy": ((x, chances), {}, {}),
        "sigmoid_focal_loss": ((x, chances), {"alpha": number, "gamma": 4 * number}, {}),
        "softmax_cross_entropy": ((x, chances), {}, {"axis": (0, 2), "where": mask}),
        "softmax_cross_entropy_with_integer_labels": ((x, classes[:, :4]), {}, {}),
        "kl_divergence": ((x, chances), {}, {**along, "where": mask}),
        "smooth_labels": ((chances, number), {}, along),
        "cosine_similarity": ((x, y), {"epsilon": 20 * number}, {**along, "where": mask}),
        "cosine_distance": ((x, y), {"epsilon": 400 * number}, {"axis": None}),
        "ntxent": ((x.reshape(15, 4), classes.ravel()), {"temperature": number}, {}),
        "ctc_loss": (
            (
                rng.normal(size=(3, 9, 5)).astype(np.float32),
                (np.arange(9) >= frames).astype(np.int32),
                rng.integers(1, 3, size=(3, 3)),
                (np.arange(3) >= text).astype(np.int32),
            ),
            {"log_epsilon": -1e4 * number},
            {"blank_id": 4},
        ),
        "perceptron_loss": ((x, np.sign(y)), {}, {}),
        "sparsemax_loss": ((x, y > 0), {}, {}),
        "safe_softmax_cross_entropy": ((x, chances), {}, {}),
        "poly_loss_cross_entropy": ((x, chances), {"epsilon": 4 * number - 1}, {**along, "where": mask}),
        "kl_divergence_with_log_targets": ((x, y / 2), {}, {**along, "where": mask}),
        "generalized_kl_divergence": ((x, chances), {}, {"axis": (0, 2), "where": mask}),
        "convex_kl_divergence": ((x, chances), {}, {}),
        "multiclass_hinge_loss": ((x, classes[:, :4]), {}, {}),
        "multiclass_perceptron_loss": ((x, classes[:, :4]), {}, {}),
        "multiclass_sparsemax_loss": ((x.reshape(15, 4) / 3, classes.ravel()), {}, {}),
        "ranking_softmax_loss": ((x, chances), {"weights": np.abs(y)}, {"where": mask, "reduce_fn": None}),
        "triplet_margin_loss": (
            (x, y, chances),
            {"margin": number, "eps": number},
            {**along, "norm_degree": 4},
        ),
        "dice_loss": ((x, chances), tversky, {"reduction": "sum", "ignore_background": True, "axis": (0, 1)}),
        "binary_dice_loss": ((x, chances), {"smooth": number}, {}),
        "multiclass_generalized_dice_loss": ((x, chances), {"smooth": number}, {"ignore_background": True}),
    }[name]


def value_and_gradients(loss, static):
    """Differentiates with respect to every float argument, under unequal weights on the losses."""

    def total(arrays, options):
        losses = loss(*arrays, **options, **static)
        weights = jnp.cos(jnp.arange(losses.size, dtype=losses.dtype)).reshape(losses.shape)
        return jnp.sum(weights * losses), losses

    def run(arrays, options):
        gradients, losses = jax.grad(total, (0, 1), has_aux=True, allow_int=True)(arrays, options)
        return [losses, *(leaf for leaf in jax.tree.leaves(gradients) if leaf.dtype != jax.float0)]

    return jax.jit(run)


@pytest.mark.parametrize("name", gradx.losses.__all__)
def test_signature(name):
    def described(fn):
        return [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]

    assert described(getattr(gradx.losses, name)) == described(getattr(optax.losses, name))
    assert pickle.loads(pickle.dumps(getattr(gradx, name))) is getattr(gradx.losses, name)


WITH_OPTIONS = [name for name in LOSSES if any(draw(name, np.random.default_rng(0))[1:])]


@pytest.mark.parametrize(
    ("name", "defaults"),
    [(name, True) for name in LOSSES] + [(name, False) for name in WITH_OPTIONS],
)
def test_values_and_gradients(name, defaults):
    static = draw(name, np.random.default_rng(0))[2]
    ours, theirs = (
        value_and_gradients(getattr(library, name), {} if defaults else static)
        for library in (gradx.losses, optax.losses)
    )
    for seed in range(5):
        arrays, options, _ = draw(name, np.random.default_rng(seed))
        arguments = arrays, {} if defaults else options
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            found = ours(*arguments)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            expected = theirs(*arguments)
        for a, b in zip(found, expected, strict=True):
            # With respect to a masked label, Optax's gradient is NaN.
            np.testing.assert_allclose(a, np.nan_to_num(b), rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize(
    ("axis", "label_shape", "mask_shape"), [(1, (3, 5), SHAPE), (0, (4, 5), (4, 5)), ((2, 0), (4,), SHAPE)]
)
def test_integer_labels_along_other_axes(axis, label_shape, mask_shape):
    rng = np.random.default_rng(1)
    logits, labels = rng.normal(size=SHAPE).astype(np.float32), rng.integers(3, size=label_shape)
    where = np.ones(mask_shape, bool)
    where[-1, -1, ...] = False
    labels[-1] = 0
    ours, theirs = (
        value_and_gradients(library.softmax_cross_entropy_with_integer_labels, {"axis": axis, "where": where})
        for library in (gradx, optax)
    )
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for a, b in zip(ours((logits, labels), {}), theirs((logits, labels), {}), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", LOSSES)
def test_16_bit_inputs_get_float32_arithmetic(name):
    loss = getattr(gradx, name)
    first, *rest = draw(name, np.random.default_rng(0))[0]
    for dtype in jnp.bfloat16, jnp.float16:
        narrow = first.astype(dtype)
        with jax.numpy_dtype_promotion("strict"):
            found = loss(narrow, *rest)
        np.testing.assert_allclose(found, loss(narrow.astype(np.float32), *rest), rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    "name",
    ["log_cosh", "sigmoid_focal_loss", "softmax_cross_entropy", "cosine_similarity"],
)
def test_float64_values_and_hessians(name):
    """These losses have derivative rules of their own, which must be differentiable in turn."""
    x, y = np.array([0.03, -1.5, 0.2]), np.array([0.01, 0.7, 0.29])

    def evaluate(loss):
        return jax.jit(
            lambda *args: (loss(*args), jax.hessian(lambda *args: loss(*args).sum(), (0, 1))(*args))
        )

    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        found, expected = (evaluate(getattr(library, name))(x, y) for library in (gradx, optax))
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-14, strict=True)


def test_forward_probabilities_of_ctc():
    arrays, options, static = draw("ctc_loss", np.random.default_rng(0))
    losses = (partial(lib.ctc_loss_with_forward_probs, **options, **static) for lib in (gradx, optax))
    found, expected = (jax.jit(loss)(*arrays) for loss in losses)
    for a, b in zip(found, expected, strict=True):
        # Below this lies what cannot be reached.
        np.testing.assert_allclose(np.maximum(a, -1e3), np.maximum(b, -1e3), rtol=1e-5, strict=True)


def test_fenchel_young_losses():
    arrays = draw("softmax_cross_entropy", np.random.default_rng(0))[0]
    ours, theirs = (
        value_and_gradients(lib.losses.make_fenchel_young_loss(jax.nn.logsumexp), {})
        for lib in (gradx, optax)
    )
    for a, b in zip(ours(arrays, {}), theirs(arrays, {}), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5, strict=True)

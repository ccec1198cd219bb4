"""The right values at the edges, from closed forms. docs/losses.md lists where Optax gives others."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan

import gradx

LOG2 = math.log(2)
integer_cross_entropy = gradx.softmax_cross_entropy_with_integer_labels


@pytest.fixture(autouse=True)
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def floats(values):
    return np.array(values, np.float32)


def evaluate(loss, first, *rest, **options):
    """The losses, and the gradient of their sum with respect to the first argument, all traced."""

    @jax.jit
    def run(first, rest):
        losses, pullback = jax.vjp(lambda first: loss(first, *rest, **options), first)
        return losses, pullback(jnp.ones_like(losses))[0]

    return run(floats(first), rest)


def check(found, losses, gradient):
    np.testing.assert_allclose(found[0], losses, rtol=5e-6)
    np.testing.assert_allclose(found[1], gradient, rtol=5e-6, atol=1e-37)


@pytest.mark.parametrize("one_hot", [False, True])
def test_softmax_with_infinite_and_huge_logits(one_hot):
    rows = [  # logits, loss for class 0, gradient
        ([0, 0, -inf], LOG2, [-0.5, 0.5, 0]),
        ([-inf, 0, 0], inf, [-1, 0.5, 0.5]),
        ([inf, 0, -inf], 0, [0, 0, 0]),
        ([0, inf, 0], inf, [-1, 1, 0]),
        ([inf, inf, 0], LOG2, [-0.5, 0.5, 0]),
        ([-inf, -inf, -inf], inf, [-1, 0, 0]),
        ([1e30, 1e30, 0], LOG2, [-0.5, 0.5, 0]),
        ([3e38, -3e38, 0], 0, [0, 0, 0]),
        ([-1e30, 0, 0], 1e30, [-1, 0.5, 0.5]),
        ([0, nan, 0], nan, [nan, nan, nan]),
    ]
    logits, losses, gradient = zip(*rows, strict=True)
    labels = np.zeros(len(rows), int)
    loss, labels = (
        (gradx.softmax_cross_entropy, np.eye(3)[labels]) if one_hot else (integer_cross_entropy, labels)
    )
    check(evaluate(loss, logits, labels), losses, gradient)


@pytest.mark.parametrize(
    "where", [[[True, True, False], [False] * 3], [True, False]], ids=["classes", "rows"]
)
def test_masked_entries_count_for_nothing_whatever_they_hold(where):
    where = np.array(where)
    logits = [[0, 0, nan if where.ndim == 2 else -inf], [nan, inf, 1]]
    expected = [LOG2, 0], [[-0.5, 0.5, 0], [0, 0, 0]]
    check(evaluate(integer_cross_entropy, logits, np.array([0, -100]), where=where), *expected)
    labels = floats([[1, 0, 0], [nan, 1, 0]])
    check(evaluate(gradx.softmax_cross_entropy, logits, labels, where=where), *expected)


def test_a_label_on_an_excluded_class_costs_infinity():
    assert integer_cross_entropy(floats([0, 9]), 1, where=np.array([True, False])) == inf


def test_labels_out_of_range():
    logits = np.zeros((3, 2), np.float32)
    for label in -1, 2:
        labels = np.array([0, label, 1])
        with pytest.raises(ValueError, match=f"`labels` holds {label}, but `logits` has classes 0 to 1"):
            integer_cross_entropy(logits, labels)
        with pytest.raises(ValueError, match=f"`labels` holds {label}"):
            jax.grad(lambda x, labels=labels: integer_cross_entropy(x, labels, where=labels != 0).sum())(
                logits
            )
        np.testing.assert_allclose(
            integer_cross_entropy(logits, labels, where=labels != label), [LOG2, 0, LOG2], rtol=1e-6
        )
    found = evaluate(integer_cross_entropy, logits, np.array([-1, 2, 1]))
    check(found, [nan, nan, LOG2], [[0, 0], [0, 0], [0.5, -0.5]])


def test_narrow_labels_with_many_classes():
    found = integer_cross_entropy(np.zeros((1, 256), np.float32), np.array([255], np.uint8))
    np.testing.assert_allclose(found, [8 * LOG2], rtol=1e-6)


def test_kl_divergence_with_zero_targets_and_masks():
    where = np.array([True, True, False])
    found = evaluate(gradx.kl_divergence, [-1, -inf, nan], floats([1, 0, nan]), where=where)
    check(found, 1, [-1, 0, 0])
    assert np.isfinite(jax.grad(gradx.kl_divergence, 1)(floats([-1, -2]), floats([1, 0]))).all()


def test_smoothing_spreads_over_the_included_classes_only():
    labels = floats([[1, 0, 0], [0, 1, 0]])
    found = gradx.smooth_labels(labels, 0.2, where=np.array([[True, True, False], [False] * 3]))
    np.testing.assert_allclose(found, [[0.9, 0.1, 0], [0, 1, 0]], rtol=1e-6)
    found = gradx.smooth_labels(labels, 0.3, where=np.array([[True], [False]]))
    np.testing.assert_allclose(found, [[0.8, 0.1, 0.1], [0, 1, 0]], rtol=1e-6)


def test_binary_losses_with_infinite_and_huge_logits():
    logits, labels = [inf, -inf, inf, -inf, 3e38, 200, 0], np.array([1, 0, 0, 1, 0, 1, 1], bool)
    losses, gradient = [0, 0, inf, inf, 3e38, 0], [0, 0, 1, -1, 1, 0]
    check(evaluate(gradx.sigmoid_binary_cross_entropy, logits, labels), [*losses, LOG2], [*gradient, -0.5])
    for gamma in 0.0, 0.5, 2.0:
        found = evaluate(gradx.sigmoid_focal_loss, logits, labels, gamma=gamma)
        check(found, [*losses, LOG2 / 2**gamma], [*gradient, -(1 + gamma * LOG2) / 2 ** (gamma + 1)])
    check(evaluate(gradx.sigmoid_focal_loss, [inf], floats([0]), alpha=1.0), [0], [0])


def test_binary_cross_entropy_in_its_tail_and_at_zero():
    check(evaluate(gradx.sigmoid_binary_cross_entropy, [50], floats([1])), [math.exp(-50)], [-math.exp(-50)])
    assert jax.hessian(gradx.sigmoid_binary_cross_entropy)(0.0, 1.0) == pytest.approx(0.25)


def test_log_cosh_is_accurate_at_every_size():
    errors = floats([0, *np.geomspace(1e-15, 80, 300), *np.linspace(-1, -0.2, 100)]).astype(float)
    check(evaluate(gradx.log_cosh, errors), np.log1p(2 * np.sinh(errors / 2) ** 2), np.tanh(errors))
    check(evaluate(gradx.log_cosh, [3e38, -inf]), [3e38, inf], [1, -1])


def test_huber_loss_at_infinity():
    check(evaluate(gradx.huber_loss, [inf, -3e38, 0]), [inf, 3e38, 0], [1, -1, 0])
    check(evaluate(gradx.huber_loss, [3, -4], delta=inf), [4.5, 8], [3, -4])


def test_float16_errors_do_not_overflow():
    errors = np.array([400], np.float16)
    assert gradx.squared_error(errors) == 160_000
    assert gradx.l2_loss(errors) == 80_000


def test_float32_stays_float32_in_x64_mode():
    with jax.enable_x64():
        assert gradx.huber_loss(floats([1]), 0.5, delta=0.3).dtype == np.float32
        assert integer_cross_entropy(floats([1, 2]), 1).dtype == np.float32


def test_cosine_of_vectors_of_any_length():
    sizes = floats([1, 1e-30, 1e-18, 1e18, 1e30])[:, None]
    found = evaluate(gradx.cosine_similarity, sizes * [3, 4], sizes[::-1] * floats([1, 0]))
    check(found, np.full(5, 0.6), [0.128, -0.096] / sizes)
    constants = jax.jit(lambda: gradx.cosine_similarity(floats([3e38, 3e38]), floats([1e-30, 0])))
    np.testing.assert_allclose(constants(), 0.5**0.5, rtol=1e-6)


def test_cosine_of_zero_vectors():
    vectors, others = [[0, 0], [3, 4], [0, 0]], floats([[3, 4], [0, 0], [0, 0]])
    check(evaluate(gradx.cosine_distance, vectors, others), [1, 1, 1], np.zeros((3, 2)))
    found = evaluate(gradx.cosine_similarity, vectors, others, epsilon=0.01)
    check(found, [0, 0, 0], [[6, 8], [0, 0], [0, 0]])
    check(evaluate(gradx.cosine_similarity, [nan, 1], floats([1, 1]), where=np.zeros(2, bool)), 0, [0, 0])


def test_ntxent_ignores_length_and_survives_degenerate_batches():
    embeddings, labels = floats([[1, 0], [1, 0], [0, 1], [0, 0]]), np.array([0, 0, 1, 2])
    run = jax.jit(jax.value_and_grad(gradx.ntxent))
    for size in 1e-30, 1e-5, 1, 1e30:
        loss, gradient = run(size * embeddings, labels, 1.0)
        np.testing.assert_allclose(loss, math.log(1 + 2 / math.e), rtol=1e-6)
        assert np.isfinite(gradient).all() and not gradient[3].any()
    for no_pairs_or_no_rivals in np.arange(4), np.zeros(4, int):
        check(run(embeddings, no_pairs_or_no_rivals, 1.0), 0, np.zeros((4, 2)))


def ctc_by_enumeration(logits, text):
    chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    paths = itertools.product(range(logits.shape[1]), repeat=len(logits))
    spelling = (path for path in paths if [c for c, _ in itertools.groupby(path) if c] == text)
    return -math.log(sum(chances[range(len(logits)), path].prod() for path in spelling))


def test_ctc_with_impossible_classes_and_junk_in_the_padding():
    logits = np.random.default_rng(0).normal(size=(5, 5, 4))
    logits[..., 3] = logits[:, 0, 2] = -inf
    logits[:, 2] = nan
    skipped = np.tile(np.arange(5) == 2, (5, 1))
    labels = np.array([[1, 1, -1], [1, -1, 2], [-1, -1, -1], [1, 2, 1], [1, 1, 1]])
    losses, gradient = evaluate(gradx.ctc_loss, logits, skipped, labels, labels < 0)
    expected = [ctc_by_enumeration(logits[i, ~skipped[i]], list(labels[i][labels[i] > 0])) for i in range(4)]
    np.testing.assert_allclose(losses[:4], expected, rtol=1e-5)
    assert losses[4] == pytest.approx(1e5, rel=1e-3)  # Three equal labels need five frames.
    assert np.isfinite(gradient).all() and not gradient[:, 2].any()


def test_ctc_with_no_labels_or_unusable_ones():
    logits, skipped = np.zeros((3, 2, 4), np.float32), np.zeros((3, 2))
    found = gradx.ctc_loss(logits, skipped, np.zeros((3, 0), int), np.zeros((3, 0)))
    np.testing.assert_allclose(found, np.full(3, 4 * LOG2), rtol=1e-6)
    labels, padded = np.array([[0], [4], [-1]]), np.zeros((3, 1))
    assert np.isnan(jax.jit(gradx.ctc_loss)(logits, skipped, labels, padded)).all()
    with pytest.raises(ValueError, match=r"`labels` holds 0, .* other than the blank"):
        gradx.ctc_loss(logits, skipped, labels, padded)


def test_options_can_be_mapped_over():
    errors, deltas = floats([0.5, 3]), floats([1, 2])
    found = jax.vmap(lambda delta: gradx.huber_loss(errors, delta=delta))(deltas)
    np.testing.assert_allclose(found, [[0.125, 2.5], [0.125, 4]])


@pytest.mark.parametrize(
    ("loss", "rows"),
    [  # scores, loss for class 0, gradient
        (
            gradx.multiclass_hinge_loss,
            [([2, 0, -inf], 0, [0, 0, 0]), ([1e30, 1e30, 0], 1, [-1, 1, 0]), ([inf, 0, 0], 0, [0, 0, 0])],
        ),
        (
            gradx.multiclass_perceptron_loss,
            [([0, 2, -inf], 2, [-1, 1, 0]), ([0, 0, -1], 0, [-0.5, 0.5, 0]), ([inf, 0, 0], 0, [0, 0, 0])],
        ),
        (
            gradx.multiclass_sparsemax_loss,
            [
                ([0, 0, -inf], 0.25, [-0.5, 0.5, 0]),
                ([1e30, 1e30, 0], 0.25, [-0.5, 0.5, 0]),
                ([inf, 0, 0], 0, [0, 0, 0]),
                ([0, 3, 0], 3, [-1, 1, 0]),
                ([-inf, 3, 0], inf, [-1, 1, 0]),
            ],
        ),
    ],
)
def test_margins_with_infinite_scores_and_unknown_labels(loss, rows):
    scores, losses, gradient = zip(*rows, ([1, 2, 3], nan, [0, 0, 0]), strict=True)
    labels = np.array([0] * len(rows) + [-1])
    check(evaluate(loss, scores, labels), losses, gradient)
    with pytest.raises(ValueError, match="`labels` holds -1"):
        loss(floats(scores), labels)


def test_the_sparsemax_losses_agree_on_two_classes(platform):
    """In value, slope and curvature."""

    def multiclass(x):
        return gradx.multiclass_sparsemax_loss(jnp.stack([0 * x, x]), np.int32(1))

    def orders(loss):
        return jax.vmap(lambda x: (loss(x), jax.grad(loss)(x), jax.hessian(loss)(x)))(
            floats([-3, -0.4, 0.7, 2])
        )

    found = jax.jit(lambda: [orders(multiclass), orders(lambda x: gradx.sparsemax_loss(x, True))])()
    np.testing.assert_allclose(*found, atol=1e-6)


def test_binary_sparsemax_at_its_corners_and_at_infinity():
    found = evaluate(gradx.sparsemax_loss, [-inf, -1, 1, inf], np.ones(4, bool))
    check(found, [inf, 1, 0, 0], [-1, -1, 0, 0])


@pytest.mark.parametrize(
    ("loss", "second", "value", "gradient"),
    [
        (gradx.kl_divergence_with_log_targets, [0, -inf, -inf], LOG2, [-1, 0, 0]),
        (gradx.generalized_kl_divergence, [1, 0, 0], LOG2, [-0.5, 0.5, 0]),
        (gradx.poly_loss_cross_entropy, [1, 0, 0], LOG2 + 1, [-1, 1, 0]),
        (gradx.ranking_softmax_loss, [2, 0, 0], 2 * LOG2, [-1, 1, 0]),
        (gradx.make_fenchel_young_loss(jax.nn.logsumexp), [1, 0, 0], LOG2, [-0.5, 0.5, 0]),
    ],
)
def test_an_impossible_class_without_a_label_adds_nothing(loss, second, value, gradient):
    check(evaluate(loss, [-LOG2, -LOG2, -inf], floats(second)), value, gradient)


@pytest.mark.parametrize(
    ("loss", "second"),
    [
        (gradx.softmax_cross_entropy, lambda hot: floats(hot)),
        (integer_cross_entropy, lambda hot: hot.argmax(-1)),
        (gradx.kl_divergence_with_log_targets, lambda hot: floats(np.where(hot, 0, -200))),
        (gradx.make_fenchel_young_loss(jnp.max), lambda hot: floats(hot)),
    ],
)
def test_large_inputs_give_what_their_rows_do(loss, second):
    """A CPU leaves the guards out for these, until some lane of a `vmap` needs them."""
    logits = floats(np.random.default_rng(0).normal(size=(2, 64, 256)))
    labels = second(np.broadcast_to(np.arange(256) == 3, logits.shape))

    @jax.jit
    def both_ways(logits, labels):
        ways = jax.vmap(loss), jax.vmap(jax.vmap(loss))
        change = jnp.cos(logits.clip(-9, 9))
        return [
            (way(logits, labels), jax.jvp(lambda x, way=way: way(x, labels), (logits,), (change,)))
            for way in ways
        ]

    for entry in (0, -inf):
        logits[1, 5, 7] = entry
        whole, by_row = map(jax.tree.leaves, both_ways(logits, labels))
        np.testing.assert_allclose(whole, by_row, atol=1e-5, equal_nan=False)


def test_fenchel_young_hands_on_its_arguments():
    loss = gradx.make_fenchel_young_loss(
        lambda row, heat, *, shift: heat * jax.nn.logsumexp(row / heat) + shift
    )
    found = jax.jit(loss)(np.zeros((1, 2), jnp.bfloat16), floats([[1, 0]]), 3.0, shift=1.0)
    np.testing.assert_allclose(found, floats([3 * LOG2 + 1]), rtol=1e-6, strict=True)


def test_ranking_leaves_out_masked_items_and_empty_lists():
    def loss(logits, where):
        return gradx.ranking_softmax_loss(
            logits, floats([[1, 0, nan]] * 2), where=where, weights=floats([2, 1, nan])
        )

    logits = [[0, 0, nan], [nan, 0, 0]]
    check(evaluate(loss, logits, np.array([[1, 1, 0], [0, 0, 0]], bool)), 2 * LOG2, [[-1, 1, 0], [0, 0, 0]])
    check(evaluate(loss, logits, np.zeros((2, 3), bool)), 0, np.zeros((2, 3)))


@pytest.mark.parametrize(("degree", "distance"), [(1, 7), (2, 5), (3, 91 ** (1 / 3))])
def test_triplet_distances_are_norms_with_a_finite_slope_at_zero(degree, distance):
    found = evaluate(
        gradx.triplet_margin_loss, [0, 0], floats([3, -4]), floats([0, 0]), norm_degree=degree, eps=0
    )
    check(found, distance + 1, np.array([-1, 1]) * (np.array([3, 4]) / distance) ** (degree - 1))


def test_dice_of_probabilities_and_of_empty_regions():
    masks = floats([[1, 0, 0], [0, 0, 0]])
    found = evaluate(gradx.binary_dice_loss, [[0.5, 0.5, 0], [0, 0, 0]], masks, smooth=0, apply_sigmoid=False)
    check(found, [0.5, 0], [[-0.75, 0.25, 0.25], [0, 0, 0]])
    sure = evaluate(gradx.dice_loss, [[[inf, 0], [-inf, 0]]], floats([np.eye(2)]))
    check(sure, [0], np.zeros((1, 2, 2)))


def test_an_absent_class_does_not_take_all_of_the_generalized_dice_weight():
    targets, wrong = floats([np.eye(3)[[0, 0, 1]]]), floats([np.eye(3)[[1, 1, 0]]])
    found = gradx.multiclass_generalized_dice_loss(wrong, targets, apply_softmax=False)
    # Both classes that are present lose 1.5 / 2.5, and the weights are as 1/4, 1 and 1.
    np.testing.assert_allclose(found, 0.6 * 1.25 / 2.25, rtol=1e-6)


def test_dice_of_large_images_is_that_of_each():
    logits, targets = floats(np.random.default_rng(0).uniform(size=(2, 4, 32, 48, 3)))
    each = jax.vmap(lambda *pair: gradx.dice_loss(*pair, axis=(0, 1), reduction="none"))
    np.testing.assert_allclose(
        gradx.dice_loss(logits, targets, reduction="none"), each(logits, targets), rtol=1e-5
    )

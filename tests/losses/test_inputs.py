"""Bad arguments are refused by name, and deliberate broadcasts are not."""

import numpy as np
import pytest

import gradx

ROWS, INDICES = np.ones((3, 3), np.float32), np.ones(3, int)
ELEMENTWISE = [
    "hinge_loss",
    "huber_loss",
    "l2_loss",
    "log_cosh",
    "perceptron_loss",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "sparsemax_loss",
    "squared_error",
]
OVER_CLASSES = ["cosine_distance", "cosine_similarity", "kl_divergence", "softmax_cross_entropy"]
OVER_CLASSES += ["generalized_kl_divergence", "poly_loss_cross_entropy", "ranking_softmax_loss"]


@pytest.mark.parametrize(
    ("names", "first", "second"),
    [
        (ELEMENTWISE, (3, 1), (3,)),
        (ELEMENTWISE, (3,), (3, 1)),
        (ELEMENTWISE, (3, 1), (1, 3)),
        (ELEMENTWISE, (3,), (4,)),
        (OVER_CLASSES, (3, 4), (3, 1)),
        (OVER_CLASSES, (3, 1, 4), (3, 4)),
        (OVER_CLASSES, (3, 4), ()),
    ],
)
def test_mismatched_shapes(names, first, second):
    for name in names:
        with pytest.raises(
            ValueError, match=rf"{name}: `\w+` has shape \(3,.*\), but `(targets|labels)` has"
        ):
            getattr(gradx, name)(np.ones(first), np.ones(second))


def test_deliberate_broadcasts():
    np.testing.assert_array_equal(gradx.huber_loss(np.ones((2, 3)), 3.0), np.full((2, 3), 1.5))
    np.testing.assert_allclose(gradx.cosine_similarity(np.eye(3), np.eye(3)[0]), [1, 0, 0], rtol=1e-6)
    every_pair = gradx.cosine_similarity(np.eye(3)[:, None], np.eye(3)[None])
    np.testing.assert_allclose(every_pair, np.eye(3), rtol=1e-6)


def ctc(labels=INDICES[:, None], frames=(3, 2), **options):
    return gradx.ctc_loss(np.ones((3, 2, 4)), np.zeros(frames), labels, np.zeros((3, 1)), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: gradx.softmax_cross_entropy(ROWS, INDICES),
            "use `softmax_cross_entropy_with_integer_labels`",
        ),
        (lambda: gradx.softmax_cross_entropy_with_integer_labels(ROWS, np.eye(3, dtype=int)), "For one-hot"),
        (
            lambda: gradx.softmax_cross_entropy_with_integer_labels(ROWS, ROWS[0]),
            "`labels` must hold integer",
        ),
        (lambda: gradx.softmax_cross_entropy(ROWS, ROWS, axis=2), "`axis`"),
        (lambda: gradx.softmax_cross_entropy(ROWS, ROWS, where=np.ones(4, bool)), "`where` has shape"),
        (lambda: gradx.softmax_cross_entropy(ROWS, ROWS, where=ROWS), "`where` must be boolean"),
        (lambda: gradx.squared_error(INDICES), "`predictions` must hold real floats"),
        (lambda: gradx.squared_error(ROWS, 1j * ROWS), "`targets` is complex"),
        (lambda: gradx.huber_loss(ROWS, delta=-1.0), "`delta` must be in"),
        (lambda: gradx.huber_loss(ROWS[0], delta=ROWS[:, :1]), "`delta` has shape"),
        (lambda: gradx.sigmoid_focal_loss(ROWS, ROWS, alpha=np.array([0.5, 0.5, 2])), "`alpha` must be in"),
        (lambda: gradx.sigmoid_focal_loss(ROWS, ROWS, gamma=np.nan), "`gamma` must be in"),
        (lambda: gradx.smooth_labels(ROWS, 10), "`alpha` must be in"),
        (lambda: gradx.cosine_distance(ROWS, ROWS, epsilon=-1), "`epsilon` must be in"),
        (lambda: gradx.ntxent(ROWS, INDICES, 0), "`temperature` must be in"),
        (lambda: gradx.ntxent(ROWS, INDICES[:, None]), r"`labels` shape \(n,\)"),
        (lambda: gradx.multiclass_hinge_loss(ROWS, np.eye(3, dtype=int)), "For one-hot"),
        (lambda: gradx.poly_loss_cross_entropy(ROWS, ROWS, epsilon=np.inf), "`epsilon` must be in"),
        (lambda: gradx.triplet_margin_loss(ROWS, ROWS, ROWS, norm_degree=0.5), "`norm_degree` must be in"),
        (lambda: gradx.triplet_margin_loss(ROWS, ROWS, ROWS[:, :1]), "`negatives` has shape"),
        (lambda: gradx.dice_loss(ROWS, INDICES), "Class indices need"),
        (lambda: gradx.dice_loss(ROWS, ROWS, reduction="max"), "`reduction` must be one of"),
        (lambda: gradx.dice_loss(ROWS, ROWS, axis=-1), "the last axis holds the classes"),
        (
            lambda: gradx.dice_loss(ROWS, ROWS, class_weights=[1, 2]),
            r"`class_weights` must have shape \(3,\)",
        ),
        (lambda: gradx.dice_loss(-ROWS, ROWS, apply_softmax=False), "no probability"),
        (lambda: gradx.binary_dice_loss(ROWS, ROWS, smooth=-1), "`smooth` must be in"),
        (lambda: ctc(blank_id=4), "`blank_id` must be in"),
        (lambda: ctc(log_epsilon=1e-5), "`log_epsilon` must be in"),
        (lambda: ctc(frames=(3, 1)), "`logit_paddings` must have shape"),
        (lambda: ctc(labels=INDICES), r"`labels` shape \(batch, length\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

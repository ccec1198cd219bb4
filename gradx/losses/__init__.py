"""Loss functions, with Optax's names and arguments.

Each gives one loss for each example, so take the mean yourself. `ntxent`, `ranking_softmax_loss` and
`multiclass_generalized_dice_loss` give a scalar. Arithmetic and results are float32, or float64 for float64 inputs.
"""

from typing import TYPE_CHECKING

from gradx.losses.binary import (
    hinge_loss,
    perceptron_loss,
    sigmoid_binary_cross_entropy,
    sigmoid_focal_loss,
    sparsemax_loss,
)
from gradx.losses.categorical import (
    poly_loss_cross_entropy,
    safe_softmax_cross_entropy,
    smooth_labels,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)
from gradx.losses.ctc import ctc_loss, ctc_loss_with_forward_probs
from gradx.losses.divergences import (
    convex_kl_divergence,
    generalized_kl_divergence,
    kl_divergence,
    kl_divergence_with_log_targets,
)
from gradx.losses.margins import (
    make_fenchel_young_loss,
    multiclass_hinge_loss,
    multiclass_perceptron_loss,
    multiclass_sparsemax_loss,
)
from gradx.losses.ranking import ranking_softmax_loss, triplet_margin_loss
from gradx.losses.regression import huber_loss, l2_loss, log_cosh, squared_error
from gradx.losses.segmentation import binary_dice_loss, dice_loss, multiclass_generalized_dice_loss
from gradx.losses.similarity import cosine_distance, cosine_similarity, ntxent
from gradx.vocabulary import explain_missing

__all__ = [
    "binary_dice_loss",
    "convex_kl_divergence",
    "cosine_distance",
    "cosine_similarity",
    "ctc_loss",
    "ctc_loss_with_forward_probs",
    "dice_loss",
    "generalized_kl_divergence",
    "hinge_loss",
    "huber_loss",
    "kl_divergence",
    "kl_divergence_with_log_targets",
    "l2_loss",
    "log_cosh",
    "make_fenchel_young_loss",
    "multiclass_generalized_dice_loss",
    "multiclass_hinge_loss",
    "multiclass_perceptron_loss",
    "multiclass_sparsemax_loss",
    "ntxent",
    "perceptron_loss",
    "poly_loss_cross_entropy",
    "ranking_softmax_loss",
    "safe_softmax_cross_entropy",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "smooth_labels",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "sparsemax_loss",
    "squared_error",
    "triplet_margin_loss",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)

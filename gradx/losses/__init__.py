"""Loss functions, with Optax's names and arguments.

Each gives one loss for each example, so take the mean yourself; `ntxent` alone gives a scalar. Arithmetic and
results are float32, or float64 for float64 inputs.
"""

from typing import TYPE_CHECKING

from gradx.losses.binary import hinge_loss, sigmoid_binary_cross_entropy, sigmoid_focal_loss
from gradx.losses.categorical import (
    kl_divergence,
    smooth_labels,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
)
from gradx.losses.ctc import ctc_loss
from gradx.losses.regression import huber_loss, l2_loss, log_cosh, squared_error
from gradx.losses.similarity import cosine_distance, cosine_similarity, ntxent
from gradx.vocabulary import explain_missing

__all__ = [
    "cosine_distance",
    "cosine_similarity",
    "ctc_loss",
    "hinge_loss",
    "huber_loss",
    "kl_divergence",
    "l2_loss",
    "log_cosh",
    "ntxent",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "smooth_labels",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "squared_error",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)

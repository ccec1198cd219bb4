"""The names that Optax keeps in `optax.contrib`. All of them are at the top level of gradx too."""

from typing import TYPE_CHECKING

from gradx.core import MuonDimensionNumbers
from gradx.optimizers import (
    ademamix,
    adopt,
    dpsgd,
    muon,
    prodigy,
    scale_by_ademamix,
    scale_by_adopt,
    schedule_free_adamw,
    schedule_free_sgd,
)
from gradx.rules import differentially_private_aggregate, reduce_on_plateau
from gradx.vocabulary import explain_missing
from gradx.wrappers import normalize, sam, schedule_free, schedule_free_eval_params

__all__ = [
    "MuonDimensionNumbers",
    "ademamix",
    "adopt",
    "differentially_private_aggregate",
    "dpsgd",
    "muon",
    "normalize",
    "prodigy",
    "reduce_on_plateau",
    "sam",
    "scale_by_ademamix",
    "scale_by_adopt",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)

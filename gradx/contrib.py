"""The names that Optax keeps in `optax.contrib`. All of them are at the top level of gradx too."""

from typing import TYPE_CHECKING

from gradx.core import GaLoreDimensionNumbers, MuonDimensionNumbers
from gradx.optimizers import (
    acprop,
    ademamix,
    adopt,
    cocob,
    dadapt_adamw,
    dog,
    dowg,
    dpsgd,
    galore,
    hutchinson_estimator_diag_hessian,
    madgrad,
    momo,
    momo_adam,
    muon,
    prodigy,
    scale_by_acprop,
    scale_by_ademamix,
    scale_by_adopt,
    scale_by_cocob,
    scale_by_galore,
    scale_by_madgrad,
    scale_by_muon,
    scale_by_simplified_ademamix,
    schedule_free_adamw,
    schedule_free_sgd,
    simplified_ademamix,
    sophia,
)
from gradx.rules import differentially_private_aggregate, reduce_on_plateau
from gradx.vocabulary import explain_missing
from gradx.wrappers import (
    mechanize,
    normalize,
    sam,
    schedule_free,
    schedule_free_eval_params,
    split_real_and_imaginary,
)

__all__ = [
    "GaLoreDimensionNumbers",
    "MuonDimensionNumbers",
    "acprop",
    "ademamix",
    "adopt",
    "cocob",
    "dadapt_adamw",
    "differentially_private_aggregate",
    "dog",
    "dowg",
    "dpsgd",
    "galore",
    "hutchinson_estimator_diag_hessian",
    "madgrad",
    "mechanize",
    "momo",
    "momo_adam",
    "muon",
    "normalize",
    "prodigy",
    "reduce_on_plateau",
    "sam",
    "scale_by_acprop",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_cocob",
    "scale_by_galore",
    "scale_by_madgrad",
    "scale_by_muon",
    "scale_by_simplified_ademamix",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "simplified_ademamix",
    "sophia",
    "split_real_and_imaginary",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)

"""Named optimizers, each a short chain of rules.

In their equations θ is a param, g its gradient and k = 1, 2, ... the step, and state starts at zero unless they
say otherwise. Sizes of state are for float32 params. A rate to start from is a first guess: tune it with `sweep`.
"""

from gradx.optimizers.acprop import acprop, scale_by_acprop
from gradx.optimizers.adam_atan2 import adam_atan2, scale_by_adam_atan2
from gradx.optimizers.adam_family import (
    adabelief,
    adamax,
    adamaxw,
    adan,
    amsgrad,
    optimistic_adam_v2,
    radam,
    yogi,
)
from gradx.optimizers.ademamix import ademamix, scale_by_ademamix
from gradx.optimizers.adopt import adopt, scale_by_adopt
from gradx.optimizers.classic import adadelta, adagrad, adam, adamw, nadam, nadamw, rmsprop, sgd
from gradx.optimizers.cocob import cocob, scale_by_cocob
from gradx.optimizers.dadapt import dadapt_adamw
from gradx.optimizers.descent import (
    lion,
    noisy_sgd,
    optimistic_gradient_descent,
    polyak_sgd,
    rprop,
    sign_sgd,
    signum,
)
from gradx.optimizers.dog import dog
from gradx.optimizers.dowg import dowg
from gradx.optimizers.dpsgd import dpsgd
from gradx.optimizers.galore import galore, scale_by_galore
from gradx.optimizers.hutchinson import hutchinson_estimator_diag_hessian
from gradx.optimizers.kron import kron, scale_by_kron
from gradx.optimizers.layerwise import adafactor, fromage, lamb, lars, novograd, sm3
from gradx.optimizers.madgrad import madgrad, scale_by_madgrad
from gradx.optimizers.mars import mars, scale_by_mars
from gradx.optimizers.momo import momo, momo_adam
from gradx.optimizers.muon import muon, orthogonalize, scale_by_muon
from gradx.optimizers.normuon import normuon, scale_by_neuron_rms
from gradx.optimizers.prodigy import prodigy
from gradx.optimizers.schedule_free import schedule_free_adamw, schedule_free_sgd
from gradx.optimizers.shampoo import scale_by_shampoo, shampoo
from gradx.optimizers.simplified_ademamix import scale_by_simplified_ademamix, simplified_ademamix
from gradx.optimizers.soap import scale_by_soap, soap
from gradx.optimizers.sophia import sophia

__all__ = [
    "acprop",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adam_atan2",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "ademamix",
    "adopt",
    "amsgrad",
    "cocob",
    "dadapt_adamw",
    "dog",
    "dowg",
    "dpsgd",
    "fromage",
    "galore",
    "hutchinson_estimator_diag_hessian",
    "kron",
    "lamb",
    "lars",
    "lion",
    "madgrad",
    "mars",
    "momo",
    "momo_adam",
    "muon",
    "nadam",
    "nadamw",
    "noisy_sgd",
    "normuon",
    "novograd",
    "optimistic_adam_v2",
    "optimistic_gradient_descent",
    "orthogonalize",
    "polyak_sgd",
    "prodigy",
    "radam",
    "rmsprop",
    "rprop",
    "scale_by_acprop",
    "scale_by_adam_atan2",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_cocob",
    "scale_by_galore",
    "scale_by_kron",
    "scale_by_madgrad",
    "scale_by_mars",
    "scale_by_muon",
    "scale_by_neuron_rms",
    "scale_by_shampoo",
    "scale_by_simplified_ademamix",
    "scale_by_soap",
    "schedule_free_adamw",
    "schedule_free_sgd",
    "sgd",
    "shampoo",
    "sign_sgd",
    "signum",
    "simplified_ademamix",
    "sm3",
    "soap",
    "sophia",
    "yogi",
]

"""Named optimizers, each a short chain of rules.

In their equations θ is a param, g its gradient and k = 1, 2, ... the step, and state starts at zero unless they
say otherwise. Sizes of state are for float32 params. A rate to start from is a first guess: tune it with `sweep`.
"""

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
from gradx.optimizers.classic import adadelta, adagrad, adam, adamw, nadam, nadamw, rmsprop, sgd
from gradx.optimizers.descent import (
    lion,
    noisy_sgd,
    optimistic_gradient_descent,
    polyak_sgd,
    rprop,
    sign_sgd,
    signum,
)
from gradx.optimizers.layerwise import adafactor, fromage, lamb, lars, novograd, sm3

__all__ = [
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "amsgrad",
    "fromage",
    "lamb",
    "lars",
    "lion",
    "nadam",
    "nadamw",
    "noisy_sgd",
    "novograd",
    "optimistic_adam_v2",
    "optimistic_gradient_descent",
    "polyak_sgd",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
    "sign_sgd",
    "signum",
    "sm3",
    "yogi",
]

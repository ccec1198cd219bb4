"""What to call an optimizer that was given no label. An optimizer is a chain of stages, so they are read back."""

import re
from typing import Any

from gradx.core import Stage

_DECAY = "add_decayed_weights"
_SYNONYMS = {
    "belief": "adabelief",
    "damped_trace": "momentum",
    "look_ahead": "nesterov",
    "rms": "rmsprop",
    "rss": "adagrad",
    "stddev": "rmsprop",
    "trace": "momentum",
    "velocity": "momentum",
}
_WITH_NESTEROV = {"adam": "nadam", "momentum": "nesterov"}
# Methods that are not named after one stage with a state. The first that fits is taken.
_METHODS = {
    ("adam", _DECAY, "trust_ratio"): "lamb",
    ("adam", "trust_ratio"): "lamb",
    ("adam", _DECAY): "adamw",
    ("nadam", _DECAY): "nadamw",
    ("adamax", _DECAY): "adamaxw",
    ("add_noise",): "noisy_sgd",
    ("ema", "kron"): "kron",
    ("ema", "sign"): "signum",
    ("factored_rms",): "adafactor",
    ("galore", "adam"): "galore",
    ("lbfgs", "zoom_linesearch"): "lbfgs",
    ("muon_momentum", "orthogonalize"): "muon",
    ("nesterov", "orthogonalize", "neuron_rms"): "normuon",
    ("polyak_step",): "polyak_sgd",
    ("schedule_free", "rmsprop"): "schedule_free_adamw",
    ("sign",): "sign_sgd",
    ("sophia", "hutchinson_estimator_diag_hessian"): "sophia",
    ("trust_ratio", "fromage_rate"): "fromage",
    ("trust_ratio", "momentum"): "lars",
}


def method_name(optimizer: Stage) -> str:
    """Such as "momentum" or "adamw". A chain of several methods is named like "rmsprop + momentum"."""
    stages = [stage for stage in optimizer.pipeline.descendants() if _matters(stage)]
    names = []
    while stages:
        name, length = _leading_method([_word(stage) for stage in stages])
        if length or stages[0].stateful:
            names.append(name)
        stages = stages[max(length, 1) :]
    return " + ".join(names) or "gradient descent"


def _leading_method(words: list[str]) -> tuple[str, int]:
    """The method that the words begin with, and how many of them it covers. Or else the first word, and 0."""
    for parts, name in _METHODS.items():
        if tuple(words[: len(parts)]) == parts:
            return name, len(parts)
    return words[0], 0


def _word(stage: Any) -> str:
    word = re.sub("^(scale_by|textbook|pytorch|keras)_|_from_zero$", "", stage.name)
    word = _SYNONYMS.get(word, word)
    return _WITH_NESTEROV.get(word, word) if getattr(stage, "nesterov", False) else word


def _matters(stage: Any) -> bool:
    """Not the step size, a momentum or a decay of zero, or the Adam that a matrix method gives its vectors."""
    word = _word(stage)
    if word in ("learning_rate", "negate") or stage.public_name("b1") == "adam_b1":
        return False
    if word in ("momentum", _DECAY):
        settings = {stage.public_name(field): value for field, value in stage.settings(None, None).items()}
        strength = settings.get("weight_decay", settings.get("momentum"))
        return not (isinstance(strength, int | float) and strength == 0)
    return True

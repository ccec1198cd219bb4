"""Every transformation that gradx offers. Each module here lists some in `ENTRIES`, and the contract tests run all."""

import importlib
import pkgutil

CATALOGUE = [
    entry
    for module in pkgutil.iter_modules(__path__)
    for entry in getattr(importlib.import_module(f"{__name__}.{module.name}"), "ENTRIES", ())
]
BY_NAME = {entry.name: entry for entry in CATALOGUE}

CLASSIC = [
    "sgd",
    "sgd:nesterov",
    "adagrad",
    "rmsprop",
    "adadelta",
    "adam",
    "adamw",
    "nadam",
    *(name for name in BY_NAME if name.startswith("conventions.textbook.")),
]
# The entries whose costly checks run by default: the classic methods, and one of each other kind of stage.
DEFAULT = [
    *CLASSIC,
    "conventions.pytorch.adam",
    "clip_by_global_norm",
    "lion",
    "lamb",
    "adafactor",
    "muon",
    "schedule_free_adamw",
    "partition",
    "MultiSteps",
    "scale_by_backtracking_linesearch",
]

"""Gradient transformations for JAX, with compiled training loops and sweeps."""

import importlib
from typing import Any

from gradx import contrib, conventions, losses, projections, schedules, tree, tree_utils, vocabulary
from gradx.core import *
from gradx.losses import *
from gradx.modern import *
from gradx.optimizers import *
from gradx.rules import *
from gradx.schedules import *
from gradx.solvers import *
from gradx.sweeps import *
from gradx.tracking import *
from gradx.training import *
from gradx.wrappers import *


def __getattr__(name: str) -> Any:
    if name in ("plot", "testing"):  # Imported on first use, to keep `import gradx` quick.
        return importlib.import_module(f"gradx.{name}")
    return vocabulary.explain_missing(__name__)(name)

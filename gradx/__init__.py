"""Gradient transformations for JAX, with compiled training loops and sweeps."""

from gradx import conventions, losses, projections, schedules, tree, tree_utils, vocabulary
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

__getattr__ = vocabulary.explain_missing(__name__)

"""Gradient transformations for JAX, with compiled training loops and sweeps."""

from gradx.losses import *
from gradx.solvers import *
from gradx.sweeps import *
from gradx.training import *

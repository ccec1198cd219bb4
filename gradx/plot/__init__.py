"""Pictures of optimizers at work. Drawing needs the `plot` extra."""

from gradx.plot import surfaces, sweeps
from gradx.plot.curves import convergence, schedules
from gradx.plot.landscapes import paths, race, surface
from gradx.plot.surfaces import Surface, beale, ravine, rosenbrock, saddle, several_minima
from gradx.plot.sweeps import *
from gradx.plot.tracks import Trajectory, trajectories

__all__ = [
    "Surface",
    "Trajectory",
    "beale",
    "convergence",
    "paths",
    "race",
    "ravine",
    "rosenbrock",
    "saddle",
    "schedules",
    "several_minima",
    "surface",
    "surfaces",
    "trajectories",
]
__all__ += sweeps.__all__

"""Pictures of optimizers at work. Drawing needs the `plot` extra."""

from gradx.plot import surfaces
from gradx.plot.curves import convergence, schedules
from gradx.plot.landscapes import paths, race, surface
from gradx.plot.starts import basins
from gradx.plot.stochastic import minibatches, noisy
from gradx.plot.surfaces import Surface, beale, ravine, rosenbrock, saddle, several_minima
from gradx.plot.tracks import Trajectory, trajectories
from gradx.plot.vectors import momentum_step
from gradx.sweeps.reports.curves import plot_curves, plot_schedule
from gradx.sweeps.reports.heatmap import plot_heatmap
from gradx.sweeps.reports.parallel import plot_parallel_coordinates
from gradx.sweeps.reports.scores import plot_scores
from gradx.sweeps.reports.sensitivity import plot_sensitivity
from gradx.training import RangeTest, Run

plot_run, plot_range_test = Run.plot, RangeTest.plot

__all__ = [
    "Surface",
    "Trajectory",
    "basins",
    "beale",
    "convergence",
    "minibatches",
    "momentum_step",
    "noisy",
    "paths",
    "plot_curves",
    "plot_heatmap",
    "plot_parallel_coordinates",
    "plot_range_test",
    "plot_run",
    "plot_schedule",
    "plot_scores",
    "plot_sensitivity",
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

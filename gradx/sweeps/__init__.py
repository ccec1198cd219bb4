"""Tuning in one call: search spaces, strategies, and the chunked execution of many trials."""

from gradx.sweeps.dimensions import choice, integer, log_uniform, uniform
from gradx.sweeps.mapping import map_trials
from gradx.sweeps.reporting import TrialReport
from gradx.sweeps.results import GroupWinner, Lead, NoWinnerError, Trial, Winner
from gradx.sweeps.searching import search
from gradx.sweeps.spaces import Space, grid, sample
from gradx.sweeps.strategies import halving, population
from gradx.sweeps.sweep_result import SweepResult
from gradx.sweeps.sweeping import sweep
from gradx.sweeps.tuning import tune

__all__ = [
    "GroupWinner",
    "Lead",
    "NoWinnerError",
    "Space",
    "SweepResult",
    "Trial",
    "TrialReport",
    "Winner",
    "choice",
    "grid",
    "halving",
    "integer",
    "log_uniform",
    "map_trials",
    "population",
    "sample",
    "search",
    "sweep",
    "tune",
    "uniform",
]

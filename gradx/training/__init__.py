"""Training one model: `fit`, and the parts of it that sweeps share."""

from gradx.checkpoint.folder import CheckpointError
from gradx.drivers.progress import Interrupted
from gradx.training.fitting import fit
from gradx.training.range_test import RangeTest, learning_rate_range_test
from gradx.training.run import FitState, Report, Run

__all__ = [
    "CheckpointError",
    "FitState",
    "Interrupted",
    "RangeTest",
    "Report",
    "Run",
    "fit",
    "learning_rate_range_test",
]

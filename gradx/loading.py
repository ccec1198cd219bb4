"""Reading what `fit` and `sweep` saved, without the functions that trained it."""

import os
import warnings
from typing import Any, Literal

from gradx.checkpoint.folder import read_snapshot
from gradx.checkpoint.template import Template
from gradx.core.ranges import check_choice
from gradx.sweeps import snapshots as sweep_snapshots
from gradx.training import snapshots as fit_snapshots

__all__ = ["load"]


def load(
    folder: str | os.PathLike[str],
    like: Any = None,
    *,
    which: Literal["last", "previous", "best"] = "last",
    model_state: Any = None,
) -> Any:
    """The `Run` that `fit` saved in a folder, or the `SweepResult` that `sweep` or `tune` did.

    It writes nothing and runs no code from the folder, so it can also look at a run that is still going.

    Args:
        folder: The `checkpoint_dir` of that call.
        like: Params or a model made as the trained one was, which lends its classes and settings. Its values are
            not used. Without it, the trained arrays come in plain containers.
        which: For `fit`, the "last" snapshot, the "previous" one, or the "best": by the evaluations if it made
            them as it went, and otherwise by the training loss.
        model_state: Like `like`, for a model state of a class of its own, such as Equinox's `State`.
    """
    check_choice(which, ("last", "previous", "best"), "load: which")
    template = Template(like, model_state)
    kind, snapshot = read_snapshot(folder, which, template.weights)
    if kind != "fit":
        return sweep_snapshots.as_result(snapshot, template)
    run = fit_snapshots.as_run(snapshot, template)
    if run.eval_params is None:
        warnings.warn(
            "This folder is older than format 3, and does not say which weights to use, so eval_params is None. "
            "Most optimizers' are run.params. The call of fit that wrote it, made once more, adds them.",
            RuntimeWarning,
            stacklevel=2,
        )
    return run

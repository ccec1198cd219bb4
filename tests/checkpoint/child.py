"""A study run as a script, for tests that need a process to kill: `child.py FOLDER KINDS [PORT INDEX]`."""

import contextlib
import functools
import sys
import time

import jax
import numpy as np

import gradx
from gradx.checkpoint.folder import Folder
from gradx.sweeps.trial_table import TrialTable
from tests.sweeps.problems import WIDE, sweep
from tests.training.problems import evaluate, fit

SEARCH = gradx.search(16, learning_rate=gradx.log_uniform(1e-4, 0.01), momentum=[0.0, 0.3, 0.6])
STUDIES = {
    "fit": functools.partial(fit, steps=120, evaluate=evaluate, evaluate_every=7),
    "halving": functools.partial(sweep, WIDE, seeds=2, strategy=gradx.halving(3), chunk_size=4, workers=2),
    "search": functools.partial(sweep, SEARCH, chunk_size=4),
    "halved_search": functools.partial(sweep, SEARCH, strategy=gradx.halving(), chunk_size=4),
    "population": functools.partial(sweep, WIDE, strategy=gradx.population(15), chunk_size=4, workers=1),
}


def summary(result):
    if isinstance(result, gradx.Run):
        return [result.losses, result.evaluations, *jax.tree.leaves((result.params, result.state))]
    return [
        result.evaluations,
        result.curves,
        *result.hyperparams.values(),
        *jax.tree.leaves(result.best.params),
    ]


def main(folder, kinds, port=None, index=None):
    if port:
        address = f"127.0.0.1:{port}"
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, 2, int(index), **options)
    saving, record, steps = Folder.saving, TrialTable.record, []

    @contextlib.contextmanager
    def announced(self):
        began = time.monotonic()
        with saving(self) as snapshots:
            yield snapshots
        print("saved", time.monotonic() - began, flush=True)

    def counted(self, job, outcome):
        steps.append((outcome.step - job.start) * len(job.points) * len(job.seeds))
        record(self, job, outcome)

    Folder.saving, TrialTable.record = announced, counted
    for kind in kinds.split(","):
        often = {"checkpoint_every": 10} if kind == "fit" else {"checkpoint_seconds": 0}
        result = STUDIES[kind](checkpoint_dir=f"{folder}/{kind}", **often)
        np.savez(f"{folder}/{kind}{index or ''}.npz", *summary(result))
        print(kind, "took", sum(steps), "steps", flush=True)
        steps.clear()
    # Orbax counts its operations in each process, so a save in one alone would hang the user's own next save.
    assert "orbax.checkpoint" not in sys.modules


if __name__ == "__main__":
    main(*sys.argv[1:])

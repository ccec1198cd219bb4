import contextlib
import itertools
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import gradx
from gradx.sweeps.chunk_runner import ChunkRunner
from gradx.sweeps.trial_table import TrialTable
from tests.checkpoint.child import STUDIES, summary
from tests.helpers import thorough_except
from tests.sweeps.problems import WIDE
from tests.training.problems import assert_close, assert_same, compilations, contents

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def unbroken():
    return {kind: summary(study()) for kind, study in STUDIES.items()}


@contextlib.contextmanager
def child(*arguments, devices=1):
    command = [sys.executable, "-m", "tests.checkpoint.child", *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_saves(process, count):
    """Returns how long the last save took."""
    saves = (line for line in process.stdout if line.startswith("saved"))
    return [float(next(saves).split()[1]) for _ in range(count)][-1]


@pytest.mark.parametrize("kind", thorough_except({"fit", "population"}, STUDIES))
def test_a_run_killed_at_a_random_moment_resumes_to_the_same_result(kind, unbroken, tmp_path):
    chance = random.Random(kind)
    with child(tmp_path, kind) as process:
        time.sleep(chance.uniform(0, 1.5) * wait_for_saves(process, chance.randint(2, 5)))
    assert not list(tmp_path.glob("*.npz"))
    assert_same(summary(STUDIES[kind](checkpoint_dir=tmp_path / kind)), unbroken[kind])


@pytest.mark.thorough
def test_two_unequal_processes_share_a_sweep_and_resume_it_after_one_is_killed(unbroken, tmp_path):
    @contextlib.contextmanager
    def pair(kinds):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        with child(tmp_path, kinds, port, 0) as first, child(tmp_path, kinds, port, 1, devices=2) as second:
            yield first, second

    with pair("halving") as (first, second):
        wait_for_saves(first, 2)
        second.kill()
    with pair("halving,population,search,halved_search") as processes:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    for index, kind in itertools.product([0, 1], ["halving", "population", "search", "halved_search"]):
        assert_close(list(np.load(tmp_path / f"{kind}{index}.npz").values()), unbroken[kind])
    # Each process did a part. Unbroken, halving trains 54 trials for 5 steps, 18 for 10 and 6 for 30.
    steps = [int(output.split("halving took ")[1].split()[0]) for output in outputs]
    assert 0 < min(steps) < sum(steps) < 54 * 5 + 18 * 10 + 6 * 30


def test_ctrl_c_saves_even_half_trained_trials_and_no_step_is_repeated(unbroken, tmp_path, monkeypatch):
    trained, run, record = [], ChunkRunner.run, TrialTable.record

    def halting(self, job, stop, table, halt, advanced):
        self._call_length = 3
        if len(trained) == 15:
            halt.set()
        return run(self, job, stop, table, halt, advanced)

    def counting(self, job, outcome):
        record(self, job, outcome)
        trained.append((outcome.step - job.start) * len(job.points) * len(job.seeds))
        if len(trained) == 16:
            assert outcome.costs is None
            raise KeyboardInterrupt

    monkeypatch.setattr(ChunkRunner, "run", halting)
    monkeypatch.setattr(TrialTable, "record", counting)
    with pytest.raises(gradx.Interrupted):
        STUDIES["halving"](checkpoint_dir=tmp_path, workers=1)
    assert_close(summary(STUDIES["halving"](checkpoint_dir=tmp_path, chunk_size=54)), unbroken["halving"])
    assert sum(trained) == 54 * 5 + 18 * 10 + 6 * 30
    with compilations() as names:
        assert_close(summary(STUDIES["halving"](checkpoint_dir=tmp_path)), unbroken["halving"])
    assert not [name for name in names if "advance" in name]


def test_a_different_sweep_is_refused(tmp_path):
    STUDIES["population"](checkpoint_dir=tmp_path)
    before = contents(tmp_path)
    other = dict(WIDE.columns, momentum=WIDE["momentum"][::-1])
    for start, message in [
        (lambda **where: STUDIES["halving"](**where), "strategy.*even with resume_anyway"),
        (lambda **where: STUDIES["population"](steps=9, **where), r"steps \(45 there, 9 here\)"),
        (
            lambda **where: STUDIES["population"].func(
                other, evaluate=None, strategy=gradx.population(15), **where
            ),
            "evaluate, space",
        ),
        (STUDIES["fit"], "a sweep, not a fit"),
    ]:
        with pytest.raises(gradx.CheckpointError, match=message):
            start(checkpoint_dir=tmp_path)
    assert contents(tmp_path) == before

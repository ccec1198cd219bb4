"""Sweeps and `fit` on four simulated devices, which need a process of their own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.sweeps.chunk_runner import ChunkRunner
from gradx.sweeps.machines import Machine
from gradx.sweeps.memory import Footprint
from tests.sweeps.problems import WIDE, numbers, sweep
from tests.training.problems import (
    DATA,
    PARAMS,
    VALIDATION,
    X,
    Y,
    assert_close,
    compilations,
    evaluate,
    fit,
    loss,
)


def check_sweeps():
    options = {"seeds": 2, "strategy": gradx.halving(3)}
    alone = sweep(WIDE, **options)
    with (
        compilations(cold=True) as names,
        mock.patch.object(ChunkRunner, "run", autospec=True, side_effect=ChunkRunner.run) as run,
    ):
        spread = sweep(WIDE, devices=None, **options)  # 27 points do not divide by 4.
    assert_close(numbers(spread), numbers(alone))
    assert len(names) == 3
    assert len(run.call_args.args[0].chunk.devices) == 4
    assert gradx.map_trials(lambda a: 2 * a, {"a": range(7)}).tolist() == list(range(0, 14, 2))


def check_fit():
    mesh, shardings = jax.make_mesh((4,), ("data",)), set()

    def watched(params, batch):
        jax.debug.inspect_array_sharding(
            batch[0], callback=lambda found: shardings.add(found.shard_shape((8, 3)))
        )
        return loss(params, batch)

    alone = fit(evaluate=evaluate)
    run = gradx.fit(watched, PARAMS, gradx.sgd(0.05, momentum=0.5), DATA, 20, 8, evaluate=evaluate, mesh=mesh)
    assert_close((run.params, run.losses, run.evaluations), (alone.params, alone.losses, alone.evaluations))
    assert shardings == {(2, 3)}
    assert len(run.params["w"].sharding.device_set) == 4
    with pytest.raises(ValueError, match=r"batch_size is 6.*such as 4 or 8"):
        fit(batch_size=6, mesh=mesh)
    ragged = [(X[:8], Y[:8]), (X[8:11], Y[8:11])]
    runs = [gradx.fit(loss, PARAMS, gradx.sgd(0.1), ragged, 6, mesh=where) for where in (mesh, None)]
    assert_close(runs[0].params, runs[1].params)


def check_jaxs_settings():
    alone, trained = sweep(), fit(evaluate=evaluate)
    for axis_type in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
        mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)
        with jax.set_mesh(mesh):
            validation, table = jax.tree.map(jnp.asarray, (VALIDATION, np.eye(3, dtype=np.float32)))

            def looking_up(params, batch, table=table):
                return loss(params, (batch[0] @ table, batch[1])), batch[1]

            def score(params, validation=validation):
                return loss(params, validation)

            for options in ({"devices": None, "evaluate": score}, {"devices": None}, {}):
                with tempfile.TemporaryDirectory() as folder:
                    result = sweep(**options, checkpoint_dir=folder if len(options) == 2 else None)
                assert_close((result.scores, evaluate(result.best.params)), (alone.scores, alone.best.score))
            assert gradx.map_trials(lambda a, t=table: a * t.sum(), {"a": range(7)}).tolist() == list(
                range(0, 21, 3)
            )
            tx, options = gradx.sgd(0.05, momentum=0.5), {"evaluate": score, "has_aux": True}
            for where in (mesh, None):
                run = gradx.fit(looking_up, PARAMS, tx, DATA, 20, 8, mesh=where, **options)
                assert_close((run.params, run.evaluations), (trained.params, trained.evaluations))
            with tempfile.TemporaryDirectory() as folder:
                for steps in (2, 4):
                    run = gradx.fit(
                        looking_up, PARAMS, tx, [DATA], steps, mesh=mesh, checkpoint_dir=folder, **options
                    )
                assert_close(run.params, fit(batch_size=None, steps=4).params)
            assert_close(fit(mesh=jax.make_mesh((4,), ("rows",))).params, trained.params)
    with (
        jax.default_device(jax.devices()[2]),
        mock.patch.object(ChunkRunner, "run", autospec=True, side_effect=ChunkRunner.run) as run,
    ):
        assert (
            sweep(devices=None).best.params["w"].devices()
            == fit().params["w"].devices()
            == {jax.devices()[2]}
        )
    assert run.call_args.args[0].chunk.devices == (jax.devices()[2],)


@pytest.mark.thorough
def test_four_devices_give_the_numbers_of_one():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.sweeps.test_devices"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_chunks_fit_the_cache_on_a_cpu_and_the_memory_on_an_accelerator():
    def trials_per_chunk(platform, trial_bytes):
        device = SimpleNamespace(platform=platform, memory_stats=lambda: {"bytes_limit": 10**9})
        footprint = Footprint(trial_bytes, 2 * trial_bytes)
        machine, most = Machine((device,), 1, None, 10**10).within_memory(footprint, 0, "")
        return machine.chunk(footprint, most, 1, [(10_000, 1000)]).points

    assert trials_per_chunk("cpu", 10**6) <= 2
    assert 1000 <= trials_per_chunk("cpu", 1000) <= 2100
    assert trials_per_chunk("gpu", 10**6) == 250
    with pytest.raises(MemoryError, match=r"One chunk of this study would need about 2\.0 GB"):
        trials_per_chunk("gpu", 10**9)


if __name__ == "__main__":
    check_sweeps()
    check_fit()
    check_jaxs_settings()

"""Swept values mean what they mean in Python, and a trial's result does not depend on how it is run."""

import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.sweeps import limits
from tests.training.problems import assert_close, compilations


@pytest.mark.parametrize(
    "fn",
    [
        lambda k, n: 10**k,
        lambda k, n: 2.0 + n * 1000,
        lambda k, n: float(1) * (n * n // 7),
        lambda k, n: 1.0 * (n + n + n) ** 2,
        lambda k, n: 1.0 * (1 << (40 + k)),
        lambda k, n: jax.lax.scan(lambda total, _: (total + 1.0 * (abs(n) * 1000), None), 0.0, length=2)[0],
    ],
)
def test_arithmetic_on_swept_integers_is_pythons(fn):
    space = gradx.grid(k=[-3, -2], n=[5, 3_000_000])
    np.testing.assert_allclose(gradx.map_trials(fn, space), [fn(**point) for point in space], rtol=1e-6)


def test_integers_that_stay_small_share_one_program():
    def fn(n, seed):
        return (2 * n + 1) // 3 + 0 * jax.random.key_data(jax.random.key(seed)).sum()

    with compilations(cold=True) as names:
        found = gradx.map_trials(fn, {"n": range(20), "seed": range(20)})
    assert (found.tolist(), len(names)) == ([(2 * n + 1) // 3 for n in range(20)], 1)


def test_a_rate_of_ten_to_a_swept_power():
    result = gradx.sweep(
        lambda x, _: x, lambda key: 0.0, lambda k: gradx.sgd(10**k), None, gradx.grid(k=[-3, -2]), 1
    )
    assert_close(result.scores.ravel(), np.array([-1e-3, -1e-2]))


def test_a_trial_with_an_rbg_key_equals_fit():
    def noisy(x, batch, key):
        return x * jax.random.uniform(key)

    options, space = {"key": jax.random.key(1, impl="rbg"), "has_key": True}, {"learning_rate": [1.0, 2.0]}
    result = gradx.sweep(
        noisy, jax.random.uniform, gradx.sgd, None, space, 5, seeds=2, chunk_size=4, **options
    )
    values, key = result.trial(1, 1)
    run = gradx.fit(noisy, jax.random.uniform(key), gradx.sgd(**values), None, 5, **options | {"key": key})
    assert_close(result.curves[1, 1], run.losses)


def test_jaxs_settings_reach_the_threads():
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="nan"):
        gradx.map_trials(lambda a: jnp.log(a), {"a": [1.0, -1.0]})
    seen = []

    def batches():
        seen.append((threading.current_thread().name[:14], jax.default_matmul_precision.value))
        yield 1.0

    with jax.default_matmul_precision("highest"):
        gradx.fit(jnp.multiply, 0.0, gradx.sgd(1.0), batches())
    assert seen == [("gradx-prefetch", "highest")]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/job_7/memory.max": "5000",
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/cpu.max": "500 1000",
            },
        ),
        (
            "4:memory:/slurm/job_7\n3:cpu,cpuacct:/slurm/job_7",
            {
                "memory/slurm/memory.limit_in_bytes": "5000",
                "cpu/slurm/job_7/cpu.cfs_quota_us": "1000",
                "cpu/slurm/job_7/cpu.cfs_period_us": "1000",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "1000",
            },
        ),
    ],
)
def test_the_limits_are_the_jobs_own(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    assert (limits.host_memory(), limits.host_cores()) == (5000, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gradx.grid(seed=range(10**12)),
        lambda: gradx.grid(seed=range(10**30)),
        lambda: gradx.grid(a=range(10**7), b=range(10**7)),
        lambda: gradx.grid(seed=itertools.count()),
        lambda: gradx.sample(4, seed=range(10**12)),
        lambda: gradx.map_trials(abs, {"seed": range(10**12)}),
        lambda: gradx.map_trials(abs, {"a": [1]}, seeds=2 * 10**9),
    ],
)
def test_a_space_too_large_is_refused_before_it_is_made(make):
    with pytest.raises((MemoryError, ValueError), match=r"would need about|may never end"):
        make()

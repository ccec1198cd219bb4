import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from tests.training.problems import compilations


def decay(rate, steps):
    final, _ = jax.lax.scan(lambda x, _: (x * (1 - rate), None), 1.0, length=steps)
    return {"final": final, "pair": jnp.stack([rate, 2 * rate])}


@pytest.mark.parametrize("chunk_size", [None, 1, 3])
def test_results_come_in_the_order_of_the_space(chunk_size):
    space = gradx.grid(rate=np.linspace(0, 0.5, 7), steps=[2, 5])
    with compilations(cold=True) as names:
        results = gradx.map_trials(decay, space, chunk_size=chunk_size)
    np.testing.assert_allclose(results["final"], (1 - space["rate"]) ** space["steps"], rtol=1e-6)
    np.testing.assert_allclose(results["pair"], space["rate"][:, None] * [1, 2], rtol=1e-6)
    assert len([name for name in names if "trials" in name]) == 2


def test_seeds_and_rows_of_vectors():
    def trial(key, start):
        return jax.random.key_data(key), start.sum()

    words, sums = gradx.map_trials(trial, {"start": np.arange(10.0).reshape(5, 2)}, seeds=3, key=7)
    assert sums.tolist() == [[total] * 3 for total in (1, 5, 9, 13, 17)]
    assert (words == words[0]).all()
    assert len(np.unique(words[0], axis=0)) == 3
    assert words[0, 0].tolist() == [0, 7]


def test_double_precision_reaches_the_workers():
    with jax.enable_x64():
        assert gradx.map_trials(lambda a: 1 + a, {"a": [1e-12, 2e-12]}).tolist() == [1 + 1e-12, 1 + 2e-12]


def test_a_python_branch_on_a_value_works_and_warns_when_it_is_costly():
    def branch(a):
        return a if a > 1 else -a

    assert gradx.map_trials(branch, {"a": [0.5, 2.0]}).tolist() == [-0.5, 2.0]
    with (
        pytest.warns(RuntimeWarning, match="concrete value of a, so 20 programs"),
        pytest.raises(MemoryError),
    ):
        gradx.map_trials(branch, {"a": np.linspace(0, 2, 20)}, memory_limit=1)


def test_errors_reach_the_caller():
    def fail(value):
        raise OSError("the simulator crashed")

    with pytest.raises(Exception, match="the simulator crashed"):
        gradx.map_trials(lambda a: jax.pure_callback(fail, a, a, vmap_method="sequential"), {"a": [1.0, 2.0]})
    with pytest.raises(ValueError, match="same shapes at every point"):
        gradx.map_trials(lambda n: jnp.zeros(n), {"n": [1, 2]})
    with pytest.raises(ZeroDivisionError):
        gradx.map_trials(lambda a, b: 1 / 0, {"a": [1, 2], "b": [0.1, 0.2]})


@pytest.mark.cpu_only
@pytest.mark.parametrize(("matrices", "chunk_size", "threads"), [(1, None, 3), (1, 4, 1), (4, None, 1)])
def test_large_batches_of_decompositions_never_run_side_by_side(matrices, chunk_size, threads, monkeypatch):
    def log_determinant(size):
        return (
            2 * jnp.log(jnp.linalg.cholesky(size * jnp.stack([jnp.eye(80)] * matrices))[0].diagonal()).sum()
        )

    seen, run_jobs = [], gradx.sweeps.mapping.run_jobs

    def spy(work, jobs, workers, **options):
        seen.append((jobs, workers))
        run_jobs(work, jobs, 1, **options)

    monkeypatch.setattr("gradx.core.lapack.CAN_HANG", True)
    monkeypatch.setattr("gradx.sweeps.mapping.run_jobs", spy)
    sizes = np.linspace(1, 2, 64)
    found = gradx.map_trials(log_determinant, {"size": sizes}, chunk_size=chunk_size, workers=3)
    np.testing.assert_allclose(found, 80 * np.log(sizes), atol=1e-3)
    assert (len(seen[-1][0][0].points), seen[-1][1]) == (chunk_size or 1, threads)

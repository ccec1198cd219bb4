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
    with compilations() as names:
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

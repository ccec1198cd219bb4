"""`tune`, on functions that JAX can trace and on plain Python."""

import functools
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

import gradx
from tests.training.problems import DATA, PARAMS, VALIDATION, assert_close, compilations, loss

GRID = gradx.grid(x=[-1.0, 0.5, 2.0], n=[1, 2])


def noisy(key, x, n):
    return {"loss": (x - 1) ** 2 * n + 0.01 * jax.random.uniform(key), "pair": jnp.array([x, n])}


def counted(function):
    """The function, and the points with which its body was run to the end on plain numbers."""
    calls = []

    def wrapper(*key, **point):
        result = function(*key, **point)
        calls.append(point)
        return result

    return wrapper, calls


def plain(x, n):
    assert (type(x), type(n), threading.current_thread()) == (float, int, threading.main_thread())
    return (x - 1) ** 2 * n + 1e-12


def test_a_traceable_function_runs_as_one_program_and_equals_map_trials():
    with compilations(cold=True) as names:
        result = gradx.tune(noisy, GRID, seeds=3, key=1)
    assert len([name for name in names if "trials" in name]) == 1
    assert_close(result.metrics, gradx.map_trials(noisy, GRID, seeds=3, key=1))
    assert (result.best.hyperparams, result.best.params) == ({"x": 0.5, "n": 1}, None)
    assert result.lead().is_clear and len(result.to_dataframe()) == 18
    assert result.to_optuna().best_params == result.best.hyperparams
    assert set(result.importance()) == {"x", "n"}
    assert repr(result).startswith("Tuning of 6 points x 3 seeds\n")
    values, key = result.trial(4, 2)
    assert_close(result.scores[4, 2], noisy(key, **values)["loss"])
    result.plot_heatmap(), result.plot_sensitivity(), result.plot_parallel_coordinates()
    with pytest.raises(ValueError, match="no steps"):
        result.plot_curves()


def test_a_plain_function_is_called_once_a_trial_on_plain_numbers():
    fn, calls = counted(plain)
    result = gradx.tune(fn, GRID, maximize=True)
    assert calls == list(GRID)
    assert result.scores.ravel().tolist() == [plain(**point) for point in GRID]
    assert result.best.hyperparams == {"x": -1.0, "n": 2}


def test_finding_out_keeps_the_result_of_a_costly_call():
    def tree(depth):
        return DecisionTreeRegressor(max_depth=depth, random_state=0).fit(*DATA).score(*VALIDATION)

    fn, calls = counted(tree)
    result = gradx.tune(fn, gradx.grid(depth=[1, 2, 3]))
    assert calls == [{"depth": 1}, {"depth": 2}, {"depth": 3}]
    assert result.scores.ravel().tolist() == [tree(1), tree(2), tree(3)]


@pytest.mark.parametrize("space", [{"alpha": [0.1, 10.0]}, {"alpha": [1, 10]}])
def test_a_function_that_catches_a_tracer_s_error_is_not_believed(space):
    def careful(alpha):
        try:
            return float(jnp.asarray(Ridge(alpha).fit(*DATA).score(*VALIDATION)) + 0)
        except Exception:
            return -1.0

    assert gradx.tune(careful, space).scores.ravel().tolist() == list(map(careful, space["alpha"]))


def test_it_may_call_fit_with_a_loader_or_under_a_trace():
    def train(key, rate, data):
        return gradx.fit(loss, PARAMS, gradx.sgd(rate), data, 4, validation=VALIDATION, key=key).evaluations[
            -1
        ]

    space = {"rate": [0.01, 0.1]}
    results = [gradx.tune(functools.partial(train, data=data), space, key=0) for data in ([DATA], DATA)]
    assert_close(results[0].scores, results[1].scores)
    with pytest.raises(TypeError, match=r"gradx\.tune"):
        gradx.sweep(loss, PARAMS, gradx.sgd, [DATA], space, 4)


def test_only_the_points_that_need_plain_python_get_it():
    def either(library, x):
        return jnp.sin(x) if library == "jax" else np.cos(x)

    fn, calls = counted(either)
    result = gradx.tune(fn, gradx.grid(library=["jax", "numpy"], x=[1.0, 2.0]))
    assert_close(result.scores.ravel(), np.r_[np.sin([1, 2]), np.cos([1, 2])])
    assert len(calls) == 3


def test_a_trial_that_raises_is_recorded_and_a_search_avoids_it(tmp_path):
    def cliff(x):
        if x > 0.6:
            raise ArithmeticError(f"too far: {x:.1f}")
        return (x - 0.3) ** 2

    seen, space = [], gradx.search(24, x=gradx.uniform(0, 1))
    result = gradx.tune(cliff, space, callback=seen.append, checkpoint_dir=tmp_path)
    failed = np.flatnonzero(result.space["x"] > 0.6).tolist()
    assert result.errors == {(i, 0): f"ArithmeticError: too far: {result.space['x'][i]:.1f}" for i in failed}
    assert 0 < len(failed) < 8 and result.best.score < 1e-3 and not result.diverged.any()
    assert [report.status for report in seen] == result.status.ravel().tolist()
    assert "raised ArithmeticError" in repr(result)
    assert result.to_dataframe()["error"].count() == len(failed)
    assert (
        gradx.load(tmp_path).errors
        == gradx.tune(cliff, space, checkpoint_dir=tmp_path).errors
        == result.errors
    )


@pytest.mark.parametrize("size", [2, 40])
def test_the_user_s_own_error_is_raised_if_the_first_trials_all_raise(size, tmp_path):
    files, calls = {}, []

    def reads(x):
        calls.append(x)
        return files["data"] * float(x)

    space = {"x": np.linspace(1, 2, size)}
    with pytest.raises(KeyError, match="data") as caught:
        gradx.tune(reads, space, checkpoint_dir=tmp_path)
    assert caught.traceback[-1].name == "reads" and len(calls) == 1 + min(size, 5)
    files["data"] = 1
    assert not gradx.tune(reads, space, checkpoint_dir=tmp_path).errors


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda x, n: None, {}, "fn must return a scalar"),
        (lambda x, n: {"a": x, "b": x}, {}, "Name the one to go by"),
        (lambda x: x, {}, "unexpected keyword argument 'n'"),
        (lambda x, n: 1.0, {"jit": True}, "cannot be compiled"),
        (plain, {"resume_anyway": True}, "without checkpoint_dir"),
    ],
)
def test_bad_input_is_named(fn, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gradx.tune(fn, GRID, **options)


def test_a_callback_stops_it_at_once():
    fn, calls = counted(plain)
    result = gradx.tune(fn, GRID, callback=lambda report: report.score < 1)
    assert (len(calls), result.finished, result.best.index) == (3, False, 2)


def test_a_folder_grows_and_knows_a_plain_function_by_its_source(tmp_path):
    calls = []

    def first(key, x, n):
        calls.append(x)
        return float(x) * n + int(key_sum(key))

    def second(key, x, n):
        return float(x) - n

    def key_sum(key):
        return jax.random.key_data(key).sum() % 7

    gradx.tune(first, GRID, seeds=1, checkpoint_dir=tmp_path)
    calls.clear()
    larger = gradx.grid(x=[3.0, -1.0, 0.5, 2.0], n=[1, 2])
    grown = gradx.tune(first, larger, seeds=2, checkpoint_dir=tmp_path)
    assert len(calls) == 10 and "6 read from the folder" in repr(grown)
    np.testing.assert_array_equal(grown.scores, gradx.tune(first, larger, seeds=2).scores)
    np.testing.assert_array_equal(grown.scores, gradx.load(tmp_path).scores)
    with pytest.raises(gradx.CheckpointError, match="differs in fn"):
        gradx.tune(second, larger, seeds=2, checkpoint_dir=tmp_path)
    assert gradx.tune(second, larger, seeds=2, checkpoint_dir=tmp_path, resume_anyway=True).from_folder == 16
    with pytest.raises(gradx.CheckpointError, match="a tune, not a sweep"):
        gradx.sweep(loss, PARAMS, gradx.sgd, DATA, {"learning_rate": [0.1]}, 1, checkpoint_dir=tmp_path)


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_folder_knows_a_traced_function_by_what_it_computes(is_hidden, tmp_path):
    def tune(shift, space=GRID):
        def shifted(x, n):
            if is_hidden:
                shape = jax.ShapeDtypeStruct((), np.float32)
                return n * jax.pure_callback(
                    lambda x: np.asarray(x) + shift, shape, x, vmap_method="broadcast_all"
                )
            return n * (x + shift)

        return gradx.tune(shifted, space, checkpoint_dir=tmp_path)

    tune(2.0)
    grown = tune(2.0, gradx.grid(x=[-1.0, 0.5, 2.0, 4.0], n=[1, 2]))
    assert (grown.from_folder, grown.scores[-1, 0], grown.best.score) == (6, 12, 1)
    with pytest.raises(gradx.CheckpointError, match="differs in fn"):
        tune(3.0, grown.space)


KILLED = """
import os, sys
import gradx

def fn(x):
    with open(sys.argv[1] + "/calls", "a") as file:
        print(x if isinstance(x, float) else "traced", file=file)
    if float(x) and os.path.getsize(sys.argv[1] + "/calls") > int(sys.argv[2]):
        os._exit(9)
    return (x - 0.3) ** 2

print(gradx.tune(fn, gradx.search(20, x=gradx.uniform(0, 1)), checkpoint_dir=sys.argv[1] + "/study").scores.tolist())
"""


def test_after_a_kill_only_the_trial_in_flight_is_called_again(tmp_path):
    (tmp_path / "script.py").write_text(KILLED)
    command = [sys.executable, tmp_path / "script.py", tmp_path]
    assert subprocess.run([*command, "200"], check=False).returncode == 9
    before = (tmp_path / "calls").read_text().split()
    printed = subprocess.run([*command, "9999"], check=True, capture_output=True, text=True).stdout
    calls = (tmp_path / "calls").read_text().split()
    assert 8 < len(before) < 20 and calls[len(before)] == before[-1] and len(calls) == 1 + 20 + 1
    unbroken = gradx.tune(lambda x: (x - 0.3) ** 2, gradx.search(20, x=gradx.uniform(0, 1)), jit=False)
    assert printed.strip() == str(unbroken.scores.tolist())

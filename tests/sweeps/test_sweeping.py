import functools
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.sweeps.chunk_runner import ChunkRunner
from gradx.sweeps.trial_table import TrialTable
from tests.sweeps.problems import SPACE, exhaustive, numbers, repeat, sweep
from tests.training.problems import DATA, X, Y, assert_close, compilations, descend, evaluate, init, loss


def test_each_trial_equals_fit_with_its_values_and_key():
    result = exhaustive()
    assert result.scores.shape == result.diverged.shape == (10, 3)
    for point, seed in np.ndindex(8, 3):
        run = repeat(result, point, seed)
        assert_close(
            (result.scores[point, seed], result.curves[point, seed]), (run.evaluations[0], run.losses)
        )
    assert len(set(result.scores[0].tolist())) == 3
    assert result.trial(0, 0).key == jax.random.key(4)


def test_the_best_mean_wins_and_a_diverged_trial_never_does():
    result = exhaustive()
    best = result.best
    assert result.diverged.tolist() == [[point >= 8] * 3 for point in range(10)]
    assert np.isposinf(result.scores[8:]).all()
    assert best.index == np.argmin(result.scores.mean(axis=1)) == result.ranking[0]
    assert best.hyperparams == SPACE[best.index]
    assert_close(best.score, result.scores[best.index].mean())
    assert_close(evaluate(best.params), result.scores[best.index].min())
    assert_close(best.params, repeat(result, best.index, best.seed).params)


@pytest.mark.parametrize(("chunk_size", "workers"), [(1, 3), (4, 1), (20, 2)])
def test_chunks_and_threads_change_nothing_and_compile_once(chunk_size, workers):
    expected = exhaustive()
    with compilations(cold=True) as names:
        result = sweep(seeds=3, key=4, chunk_size=chunk_size, workers=workers)
    assert_close(numbers(result)[:1] + numbers(result)[2:], numbers(expected)[:1] + numbers(expected)[2:])
    assert_close(result.curves[:8], expected.curves[:8])
    assert len(names) == 3


def test_long_runs_average_their_curves_and_default_to_the_training_loss():
    result = sweep({"learning_rate": [0.003, 0.01]}, optax.sgd, steps=2102, batch_size=None, evaluate=None)
    params, losses = descend(init(jax.random.key(0)), [DATA] * 2102, 0.003)
    assert result.curve_steps.tolist() == [*range(22, 2102, 22), 2102]
    assert_close(
        result.curves[0, 0], np.array([part.mean() for part in np.split(losses, result.curve_steps[:-1])])
    )
    assert_close(result.scores[0, 0], loss(params, DATA))


def test_values_reach_the_loss_and_the_initialiser_and_each_structure_compiles_once():
    def make(key, width, scale):
        return {"w": jnp.full((3, width), scale, jnp.float32), "b": jnp.zeros(())}

    def penalised(params, batch, penalty=0.0):
        return loss(params | {"w": params["w"].sum(axis=1)}, batch) + penalty * jnp.sum(params["w"] ** 2)

    def optimizer(method, warmup):
        return method(gradx.linear_schedule(0.0, 0.05, warmup))

    rows = [(gradx.sgd, 1, 4), (gradx.sgd, 2, 4), (gradx.adam, 2, None)] * 2
    space = dict(zip(["method", "width", "batch_size"], zip(*rows, strict=True), strict=True))
    space |= {"scale": np.linspace(0, 1, 6), "penalty": np.linspace(0.1, 0.6, 6), "warmup": range(1, 7)}
    score = functools.partial(penalised, batch=(X, Y))
    routes = {"loss_args": "penalty", "init_args": ("width", "scale")}
    with compilations(cold=True) as names:
        result = gradx.sweep(penalised, make, optimizer, DATA, space, 12, evaluate=score, **routes)
    assert len([name for name in names if "advance" in name]) == 3
    for point in (4, 5):
        values, key = result.trial(point)
        run = gradx.fit(
            functools.partial(penalised, penalty=values["penalty"]),
            make(key, values["width"], values["scale"]),
            optimizer(values["method"], values["warmup"]),
            DATA,
            12,
            values["batch_size"],
            key=key,
        )
        assert_close(result.scores[point, 0], score(run.params))


def test_rich_losses_and_odd_leaves_equal_fit():
    def make(key):
        params = {
            "half": jnp.ones(2, jnp.bfloat16),
            "z": 1j,
            "count": 5,
            "gap": None,
            "key": key,
            "act": jnp.abs,
        }
        return params, {"calls": 0}

    def rich(params, batch, key, state, weight):
        half = weight * params["half"]
        assert half.dtype == jnp.bfloat16
        noise = (jax.random.key_data(key)[0] % 5).astype(jnp.float32)
        value = half.astype(jnp.float32).sum() + params["act"](params["z"] - noise) ** 2
        return value, {"noise": noise}, {"calls": state["calls"] + 1}

    options = {
        "has_key": True,
        "has_aux": True,
        "evaluate": lambda params, state: params["half"][0] + state["calls"],
    }
    space = gradx.grid(learning_rate=[1e-3, 2e-3], weight=[1.0, 2.0])
    result = gradx.sweep(
        rich, make, gradx.sgd, None, space, 50, loss_args=["weight"], model_state=True, **options
    )
    params, state = make(result.trial(3).key)
    run = gradx.fit(
        functools.partial(rich, weight=2.0), params, gradx.sgd(2e-3), None, 50, model_state=state, **options
    )
    best = result.best
    assert (best.params["count"], best.params["gap"], best.params["act"]) == (5, None, jnp.abs)
    assert best.model_state == {"calls": 50}
    assert_close(result.curves[3, 0], run.losses)
    assert_close(best.params["half"].astype(float), np.full(2, 0.8), 3e-3)


def test_counters_stay_unbatched_unless_they_depend_on_the_trial():
    batched = set()

    def counting(name, learning_rate):
        @jax.custom_batching.custom_vmap
        def spy(count):
            return count

        @spy.def_vmap
        def _(size, is_batched, count):
            batched.add(name)
            return count, True

        def update(grads, count, params=None):
            step = 1 if name == "steady" else (learning_rate > 0.02).astype(jnp.int32)
            return jax.tree.map(lambda grad: -learning_rate * grad / (1 + count), grads), spy(count) + step

        return gradx.GradientTransformation(lambda params: jnp.int32(0), update)

    result = sweep(gradx.grid(name=["steady", "own"], learning_rate=[0.01, 0.1]), counting, chunk_size=2)
    assert batched == {"own"}
    assert_close(result.scores[1], result.scores[3])
    assert result.scores[2] < result.scores[0]


def test_when_all_trials_diverge_there_is_no_winner():
    result = sweep({"learning_rate": [1e6, 1e7]}, steps=4000, strategy=gradx.halving(2))
    assert result.diverged.all()
    assert not result.has_winner
    assert "all 2 trials diverged" in repr(result)
    with pytest.raises(gradx.NoWinnerError, match="all 2 trials diverged"):
        _ = result.best


def test_a_workers_exception_reaches_the_caller(monkeypatch):
    def run(self, job, *arguments):
        raise OSError(f"in {threading.current_thread().name}")

    monkeypatch.setattr(ChunkRunner, "builders", lambda self: [])
    monkeypatch.setattr(ChunkRunner, "run", run)
    with pytest.raises(OSError, match="in gradx-worker"):
        sweep()
    assert not [thread for thread in threading.enumerate() if "gradx" in thread.name]


def test_ctrl_c_leaves_the_finished_trials(monkeypatch, request):
    # A shell tells the jobs that it starts in the background to ignore this signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    expected, run = exhaustive(), ChunkRunner.run

    def interrupted(self, job, stop, table, halt, advanced):
        if job.points[0] == 4:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            halt.wait(20)
        return run(self, job, stop, table, halt, advanced)

    monkeypatch.setattr(ChunkRunner, "run", interrupted)
    with pytest.raises(gradx.Interrupted) as caught:
        sweep(seeds=3, key=4, chunk_size=2, workers=1)
    result = caught.value.result
    assert not result.finished
    assert not result.diverged.any()
    assert_close(result.scores[:4], expected.scores[:4])
    assert (result.steps[6:] == 0).all()
    assert result.best.index == np.argmin(expected.mean_scores[:4])
    assert "not run" in repr(result)


def test_only_the_states_that_the_strategy_needs_are_held(monkeypatch):
    held, record = [], TrialTable.record

    def counting(self, job, outcome):
        record(self, job, outcome)
        held.append(len(self.states) + len(self.candidates))

    monkeypatch.setattr(TrialTable, "record", counting)
    sweep({"learning_rate": np.geomspace(1e-4, 0.1, 300)}, strategy=gradx.halving(5), chunk_size=8)
    assert (max(held), held[-1]) == (60, 0)


def test_the_table_and_the_dataframe():
    result = exhaustive()
    lines = repr(result).splitlines()
    assert lines[0] == "Sweep of 10 points x 3 seeds, 45 steps; 6 diverged"
    assert lines[1].split() == ["point", "score", "std", "learning_rate", "momentum"]
    assert lines[2].split()[0] == str(result.best.index)
    assert "edge" not in lines[-1]
    frame = result.to_dataframe()
    assert frame.groupby("point")["score"].mean().idxmin() == result.best.index
    assert frame.loc[29].tolist() == [1e6, 0.6, 9, 2, np.inf, True, 45, 10]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"space": {"learning_rate": [0.1, -0.1, 0.2]}}, "learning_rate"),
        ({"space": {"learning_rate": [0.1], "dropout": [0.1]}}, "dropout(?s:.*)loss_args"),
        ({"space": {}}, "space is empty"),
        ({"space": SPACE, "optimizer": gradx.sgd(0.1)}, "optimizer must be a function"),
        ({"optimizer": lambda **values: None}, "must be an optimizer"),
        ({"init_fn": {"w": 0}}, "init_fn holds no floating-point array"),
        ({"data": (X, Y[:3])}, "one length"),
        ({"data": iter([DATA])}, "pytree of arrays"),
        ({"loss_fn": lambda params, batch: params["w"]}, "loss_fn must return a scalar"),
        ({"evaluate": lambda params: params["w"]}, "evaluate must return a scalar"),
        ({"loss_args": ("dropout",)}, "loss_args names 'dropout'"),
        ({"space": gradx.grid(learning_rate=0.1, batch_size=[4, 64])}, "batch_size is 64"),
        ({"seeds": 0}, "seeds must be at least 1"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"strategy": gradx.halving}, "strategy must be"),
        ({"strategy": gradx.halving(min_steps=99)}, "min_steps=99"),
        (
            {"strategy": gradx.population(), "optimizer": optax.inject_hyperparams(optax.sgd)},
            "inject_hyperparams",
        ),
        ({"devices": ["cpu"]}, "devices must be"),
        ({"memory_limit": 100}, "would need about"),
        (
            {
                "init_fn": lambda key: init(key) | {"table": jnp.zeros((10**6, 10**6))},
                "strategy": gradx.population(1),
            },
            r"need about [\d.]+ TB.*state of 10 trials",
        ),
    ],
)
def test_bad_input_is_named_before_anything_long_compiles(change, message):
    arguments = {
        "loss_fn": loss,
        "init_fn": init,
        "optimizer": gradx.sgd,
        "data": DATA,
        "space": SPACE,
        "steps": 5,
    }
    with compilations() as names, pytest.raises((ValueError, TypeError, MemoryError), match=message):
        gradx.sweep(**arguments | change)
    assert not [name for name in names if "advance" in name or "start" in name]


@pytest.mark.parametrize(("mask", "leaves"), [(None, 2), ("b*", 4)])
def test_packing_small_leaves_changes_nothing(mask, leaves, monkeypatch):
    def make(key):
        return init(key) | {"b2": jnp.ones((2, 1)), "large": jnp.ones(5000)}

    def packed_loss(params, batch):
        return loss(params, batch) * params["b2"].mean() ** 2 + params["large"].mean()

    def optimizer(learning_rate):
        return gradx.chain(
            gradx.clip_by_global_norm(1.0), gradx.adamw(learning_rate, weight_decay=0.5, mask=mask)
        )

    seen, lower = [], ChunkRunner.builders
    monkeypatch.setattr(
        ChunkRunner, "builders", lambda self: seen.append(self.trial.state.weights.params) or lower(self)
    )
    best = gradx.sweep(packed_loss, make, optimizer, DATA, {"learning_rate": [0.01, 0.02]}, 10).best
    run = gradx.fit(packed_loss, make(jax.random.key(0)), optimizer(**best.hyperparams), DATA, 10)
    assert_close(best.params, run.params)
    assert len(jax.tree.leaves(seen)) == leaves


def test_evaluation_uses_the_optimizers_own_point():
    def optimizer(learning_rate):
        return gradx.lookahead(gradx.sgd(learning_rate), 4, 0.5)

    result = gradx.sweep(lambda x, _: x, lambda key: 0.0, optimizer, None, {"learning_rate": [1.0, 2.0]}, 6)
    run = gradx.fit(lambda x, _: x, 0.0, optimizer(2.0), None, 6, evaluate=lambda x: x)
    assert (run.params, run.eval_params, run.evaluations[0]) == (-8, -4, -4)
    assert (result.best.params, result.scores.ravel().tolist()) == (-4, [-2, -4])

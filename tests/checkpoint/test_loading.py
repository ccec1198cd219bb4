"""`gradx.load` gives back what `fit` and `sweep` returned."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.training import saving
from tests.drivers.test_models import nnx_loss, nnx_model, numbers
from tests.sweeps.problems import CONDITIONAL, by_method, sweep
from tests.training.problems import DATA, PARAMS, VALIDATION, X, assert_same, contents, evaluate, fit


@pytest.mark.parametrize(
    "options",
    [
        {"tx": gradx.averaged(gradx.sgd(0.05)), "evaluate": evaluate},
        {"evaluate": lambda params: {"b": params["b"]}, "evaluate_every": 3, "maximize": True, "patience": 2},
    ],
)
def test_a_run_comes_back_whole(options, tmp_path):
    run = fit(checkpoint_dir=tmp_path, **options)
    before = contents(tmp_path)
    for like in (PARAMS, None, jax.eval_shape(lambda: PARAMS)):
        loaded = gradx.load(tmp_path, like=like)
        assert_same(loaded, run)
        assert repr(loaded) == repr(run)
    fit(checkpoint_dir=tmp_path, **options)
    assert contents(tmp_path) == before


def test_the_previous_and_the_best_are_the_runs_that_stopped_there(tmp_path):
    walk = functools.partial(
        gradx.fit, lambda x: x, tx=gradx.sgd(1.0, 0.0), evaluate=lambda x: abs(x + 6), evaluate_every=2
    )
    seen = []
    walk(0.0, steps=13, checkpoint_dir=tmp_path, checkpoint_every=5)
    walk(
        0.0,
        steps=23,
        checkpoint_dir=tmp_path,
        checkpoint_every=5,
        callback=lambda _: seen.append(gradx.load(tmp_path)),
    )
    assert (seen[-1].step, seen[-1].status) == (20, "interrupted")
    for which, steps in {"last": 23, "previous": 20, "best": 6}.items():
        loaded, run = gradx.load(tmp_path, 0.0, which=which), walk(0.0, steps=steps)
        assert_same(*((one.params, one.state, one.losses, one.evaluations) for one in (loaded, run)))
    assert len(list(tmp_path.glob("snapshot*"))) == 3


def test_a_large_state_is_saved_at_its_best_rather_than_held(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_HELD_BYTES", 0)
    seen = []
    options = {
        "evaluate": lambda x: abs(x + 6),
        "evaluate_every": 2,
        "checkpoint_every": 99,
    }
    options["callback"] = lambda report: (
        report.step > 8 and seen.append(gradx.load(tmp_path, which="best").params)
    )
    gradx.fit(lambda x: x, 0.0, gradx.sgd(1.0), steps=12, checkpoint_dir=tmp_path, **options)
    assert seen == [-6, -6]


def test_after_a_divergence_go_back_and_lower_the_rate(tmp_path):
    with pytest.warns(RuntimeWarning):
        tx = gradx.sgd(gradx.linear_schedule(0.0, 5.0, 400), 0.5)
        run = fit(tx, steps=400, checkpoint_dir=tmp_path, checkpoint_every=20)
    last, best = gradx.load(tmp_path, PARAMS), gradx.load(tmp_path, PARAMS, which="best")
    assert (last.status, last.diagnosis) == ("diverged", run.diagnosis)
    assert evaluate(best.params) < 0.5 < 1e20 < evaluate(last.params)
    assert evaluate(fit(params=best.params, state=best.state).params) < 0.05


def test_an_nnx_model_carries_on_from_the_disk(tmp_path):
    train = functools.partial(gradx.fit, nnx_loss, tx=gradx.adam(0.05), data=DATA, steps=4, batch_size=8)
    run = train(nnx_model(), checkpoint_dir=tmp_path)
    loaded = gradx.load(tmp_path, like=nnx_model(1))
    assert_same(loaded.eval_params(X), run.eval_params(X))
    assert_same(loaded.state, run.state)
    assert_same(*(numbers(train(one.params, state=one.state).params) for one in (loaded, run)))


def test_an_equinox_model_and_its_state(tmp_path):
    def loss_fn(model, batch, state):
        outputs, state = jax.vmap(model, (0, None), (0, None), axis_name="rows")(batch[0], state)
        return jnp.mean(outputs**3), state

    make = functools.partial(eqx.nn.make_with_state(eqx.nn.BatchNorm), 3, "rows", mode="batch")
    (model, state), (like, like_state) = make(), make()
    run = gradx.fit(loss_fn, model, gradx.sgd(0.1, 0.5), DATA, 3, model_state=state, checkpoint_dir=tmp_path)
    loaded = gradx.load(tmp_path, like, model_state=like_state)
    assert_same(*(one.eval_params(X[0], one.model_state)[0] for one in (loaded, run)))


@pytest.mark.parametrize(
    "options",
    [
        {"space": CONDITIONAL, "optimizer": by_method, "seeds": 2, "evaluate": None, "folds": 2},
        {"space": gradx.grid(learning_rate=[0.01, 0.1, 0.2, 1e9]), "strategy": gradx.population(4)},
    ],
)
def test_a_sweep_comes_back_whole(options, tmp_path):
    result = sweep(steps=12, checkpoint_dir=tmp_path, **options)
    loaded = gradx.load(tmp_path, like=PARAMS)
    assert repr(loaded) == repr(result) and list(loaded.space) == list(result.space)
    assert (loaded.lineage, loaded.best.schedule, loaded.trial(1)) == (
        result.lineage,
        result.best.schedule,
        result.trial(1),
    )
    assert loaded.to_dataframe().equals(result.to_dataframe())
    assert_same(loaded.best.params, result.best.params)
    for name, value in vars(result).items():
        if name not in ("space", "lineage", "goal", "_ended", "_seeds", "_folds", "_winner", "_repeat"):
            assert_same(getattr(loaded, name), value)
    with pytest.raises(gradx.CheckpointError, match="no 'best' snapshot"):
        gradx.load(tmp_path, which="best")


def test_values_that_are_data_are_kept_and_functions_become_their_names(tmp_path):
    space = gradx.grid(method=[gradx.sgd], learning_rate=[0.1], note=[(1, "$a"), None, {"b": [2.5]}])
    sweep(
        space,
        lambda method, learning_rate, note: method(learning_rate),
        steps=2,
        validation=VALIDATION,
        checkpoint_dir=tmp_path,
    )
    assert list(gradx.load(tmp_path).space) == [point | {"method": "sgd"} for point in space]


def test_mistakes_are_named_and_make_no_folder(tmp_path):
    fit(checkpoint_dir=tmp_path / "run")
    for arguments, message in [
        (("missing",), "is not a folder"),
        (("",), "has no gradx.json"),
        (
            ("run", PARAMS | {"w": np.zeros(4)}),
            r"'params/w', the folder has float32\[3\] and like has float32\[4\]",
        ),
        (("run", {"w": np.zeros(3)}), "'params/b', .* like has nothing"),
    ]:
        with pytest.raises(gradx.CheckpointError, match=message):
            gradx.load(tmp_path / arguments[0], *arguments[1:])
    assert [path.name for path in tmp_path.iterdir()] == ["run"]

import functools
import itertools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.drivers.test_models import nnx_loss, nnx_model, numbers
from tests.training.problems import DATA, PARAMS, X, Y, assert_same, contents, evaluate, fit, loss

OPTIONS = {"evaluate": evaluate, "evaluate_every": 4, "patience": 50}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit") / "a run é"
    fit(steps=10, checkpoint_dir=folder, **OPTIONS)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def test_a_run_resumes_and_can_be_made_longer(folder):
    reports = []
    run = fit(checkpoint_dir=folder, callback=reports.append, checkpoint_every=8, **OPTIONS)
    assert [report.step for report in reports] == [12, 16, 20]
    assert_same(vars(run), vars(fit(**OPTIONS)))
    manifest = json.loads((folder / "gradx.json").read_text())
    kept = {f"snapshot-{one['number']}.npz" for one in (manifest["snapshot"], *manifest["kept"].values())}
    assert {path.name for path in folder.iterdir()} == {".gradx.lock", "gradx.json", "history-1.log", *kept}


def test_a_fresh_iterator_is_wound_forward_and_odd_leaves_come_back(tmp_path):
    params = PARAMS | {
        "w": jnp.zeros(3, jnp.bfloat16),
        "key": jax.random.key(2),
        "none": np.zeros(0, np.float32),
    }

    def train(steps, **options):
        batches = itertools.cycle([(X[start : start + 8], Y[start : start + 8]) for start in range(0, 40, 8)])
        return gradx.fit(loss, params, gradx.sgd(0.1), batches, steps, **options)

    train(7, checkpoint_dir=tmp_path)
    run, whole = train(12, checkpoint_dir=tmp_path), train(12)
    assert run.params.pop("key") == whole.params.pop("key")
    assert_same((run.params, run.state, run.losses), (whole.params, whole.state, whole.losses))


def refused(folder, message, **change):
    before = contents(folder)
    arguments = {"loss_fn": loss, "params": PARAMS, "tx": gradx.sgd(0.05, momentum=0.5), "data": DATA}
    arguments |= {"steps": 20, "batch_size": 8} | OPTIONS | change
    with pytest.raises(gradx.CheckpointError, match=message):
        gradx.fit(**arguments, checkpoint_dir=folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tx": gradx.sgd(0.05001, momentum=0.5)}, "differs in the optimizer"),
        ({"data": (DATA[0], DATA[1] + 1), "key": 1}, "differs in .*data, key"),
        ({"loss_fn": lambda params, batch: 1.0001 * loss(params, batch)}, "differs in loss_fn"),
        ({"params": PARAMS | {"b": 1.0}, "batch_size": 4}, r"first params, batch_size \(8 there, 4 here\)"),
        ({"maximize": True}, r"maximize \(False there, True here\)"),
        ({"validation": DATA}, "differs in validation"),
        ({"evaluate": lambda params: 2 * evaluate(params)}, "differs in evaluate on the saved weights"),
        ({"evaluate_at": [3]}, "differs in evaluate_at"),
        ({"batch_weight": lambda batch: batch[1].size}, "differs in batch_weight"),
        ({"steps": 5}, "a run of 10 steps"),
    ],
)
def test_a_different_study_is_refused(folder, change, message):
    refused(folder, message, **change)


def test_a_rate_hidden_in_a_closure_counts_too(tmp_path):
    fit(optax.sgd(0.1), checkpoint_dir=tmp_path, **OPTIONS)
    refused(tmp_path, "differs in the optimizer", tx=optax.sgd(0.11))


def test_damage_is_refused(folder):
    manifest = folder / "gradx.json"
    text = manifest.read_text()
    for damaged, message in [
        (text[:50], "cannot be read"),
        (text.replace('"batch_size": 8', '"batch_size": 9'), "does not match its checksum"),
        (json.dumps(json.loads(text) | {"version": 5}), "format version 5"),
    ]:
        manifest.write_text(damaged)
        refused(folder, message)
    manifest.write_text(text)
    history = folder / "history-1.log"
    history.write_bytes(history.read_bytes()[:-1] + b"?")
    refused(folder, "is damaged: history-1.log")
    manifest.unlink()
    refused(folder, "no gradx.json")


def test_a_damaged_last_snapshot_names_the_previous_one_which_opens(folder):
    fit(checkpoint_dir=folder, checkpoint_every=8, **OPTIONS)
    number = json.loads((folder / "gradx.json").read_text())["snapshot"]["number"]
    snapshot = folder / f"snapshot-{number}.npz"
    snapshot.write_bytes(snapshot.read_bytes()[:-200])
    refused(folder, "is damaged.*which='previous'")
    with pytest.raises(gradx.CheckpointError, match="which='previous'"):
        gradx.load(folder)
    assert_same(gradx.load(folder, which="previous").params, fit(steps=16).params)


def test_a_plateau_inside_an_accumulation_runs_with_a_folder(tmp_path):
    tx = gradx.MultiSteps(gradx.chain(gradx.adam(0.1), gradx.reduce_on_plateau(patience=1)), 2)
    options = {"validation": (X[32:], -Y[32:]), "evaluate_every": 2}
    fit(tx, steps=10, checkpoint_dir=tmp_path, **options)
    assert_same(fit(tx, checkpoint_dir=tmp_path, **options), fit(tx, **options))


def test_a_statistic_of_eight_bits_comes_back(tmp_path):
    def loss_fn(params, batch, state):
        return loss(params, batch), (2 * state.astype(float)).astype(state.dtype)

    options = {"model_state": jnp.ones(2, jnp.float8_e5m2), "checkpoint_dir": tmp_path}
    for steps in (2, 5):
        run = gradx.fit(loss_fn, PARAMS, gradx.sgd(0.1), DATA, steps, **options)
    assert run.model_state.dtype == jnp.float8_e5m2 and run.model_state.tolist() == [32, 32]


def test_a_folder_in_use_is_refused(folder):
    fit(
        checkpoint_dir=folder, callback=lambda report: refused(folder, "in use"), callback_every=20, **OPTIONS
    )
    assert json.loads((folder / "gradx.json").read_text())["snapshot"]["step"] == 20


def test_a_model_with_statistics_and_random_streams_resumes_in_fit_and_in_sweep(tmp_path):
    options = {"data": DATA, "batch_size": 8, "validation": (X[32:], Y[32:]), "evaluate_every": 2}
    train = functools.partial(gradx.fit, nnx_loss, nnx_model(), gradx.sgd(0.05), patience=9, **options)
    train(steps=5, checkpoint_dir=tmp_path / "fit")
    resumed, whole = train(steps=8, checkpoint_dir=tmp_path / "fit"), train(steps=8)
    assert_same(*((one.losses, one.evaluations, numbers(one.params)) for one in (resumed, whole)))

    options |= {"space": {"learning_rate": [0.01, 0.05]}, "steps": 10, "strategy": gradx.halving(2)}
    sweep = functools.partial(gradx.sweep, nnx_loss, lambda key: nnx_model(), gradx.sgd, **options)
    assert not sweep(checkpoint_dir=tmp_path / "sweep", callback=lambda report: True).finished
    assert_same(sweep(checkpoint_dir=tmp_path / "sweep").evaluations, sweep().evaluations)


def test_a_run_that_continues_a_state_resumes_from_that_state_alone(tmp_path):
    first = fit(steps=4, **OPTIONS)
    carry_on = functools.partial(fit, params=first.params, **OPTIONS)
    carry_on(steps=6, state=first.state, checkpoint_dir=tmp_path)
    assert_same(carry_on(state=first.state, checkpoint_dir=tmp_path), carry_on(state=first.state))
    other = first.state._replace(opt_state=jax.tree.map(jnp.zeros_like, first.state.opt_state))
    with pytest.raises(gradx.CheckpointError, match="differs in state"):
        carry_on(state=other, checkpoint_dir=tmp_path)

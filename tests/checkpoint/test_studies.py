"""A folder resumes its own study, and no other unless it is told to."""

import contextlib
import functools
import itertools
import json
import random
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.drivers import tracing
from tests.helpers import thorough_except
from tests.training.problems import (
    DATA,
    PARAMS,
    VALIDATION,
    X,
    Y,
    assert_close,
    assert_same,
    contents,
    evaluate,
    fit,
    loss,
)

BIG = np.random.default_rng(1).normal(size=(400, 3)).astype(np.float32)
FILLED = np.where(np.arange(32) % 8, DATA[1], 1e9).astype(np.float32)
FIRST = {
    "power": 2,
    "penalty": 0.01,
    "margin": 30.0,
    "anchor": BIG,
    "targets": FILLED,
    "callback": np.abs,
    "side": "left",
    "root": jnp.sin,
    "labels": BIG[:, 0] > 0,
    "mask": "w",
    "schedule": lambda count: jnp.minimum(count + 1, 50) / 500,
    "stage": optax.MultiSteps(optax.trace(0.9), 2),
    "params": {"w": np.float32([0, 0, 0]), "b": np.float32(0)},
}


def changed_entry(array, chance):
    array = array.copy()
    place = chance.randrange(array.size) | 1
    array.flat[place] = np.nextafter(array.flat[place], np.float32(9))
    return array


def ending_at(end):
    return lambda count: FIRST["schedule"](count) * (count < end)


CHANGES = {
    "power": lambda chance: chance.choice([1, 4]),
    "callback": lambda chance: np.square,
    "penalty": lambda chance: 0.01 * chance.uniform(1.0001, 1.001),
    "margin": lambda chance: chance.uniform(40, 50),  # No weight comes near it.
    "labels": lambda chance: BIG[:, chance.choice([1, 2])] > 0,
    "anchor": lambda chance: changed_entry(BIG, chance),
    "targets": lambda chance: np.where(FILLED < 1e9, -FILLED, FILLED),
    "side": lambda chance: "right",
    "root": lambda chance: jnp.cos,
    "mask": lambda chance: chance.choice(["b", "*"]),
    "schedule": lambda chance: ending_at(chance.randint(100, 10**5)),
    "stage": lambda chance: optax.MultiSteps(optax.trace(0.9, nesterov=True), 2),
    "params": lambda chance: {"w": changed_entry(FIRST["params"]["w"] + 1, chance) - 1, "b": np.float32(0)},
}


def run(driver, folder, study, **options):
    def loss_fn(params, batch):
        weights, (x, y) = params["w"], batch
        error = jnp.where(y < 1e9, x @ weights + params["b"] - y, 0)
        size = jax.pure_callback(study["callback"], jax.ShapeDtypeStruct((3,), np.float32),
                                 jax.lax.stop_gradient(weights), vmap_method="expand_dims")  # fmt: skip
        rank = jnp.searchsorted(jnp.arange(3.0), 2.0, side=study["side"])
        root = jax.lax.custom_root(
            lambda z: z - study["root"](params["b"]),
            jnp.zeros(()),
            lambda f, z: z - f(z),
            lambda g, y: y / g(1.0),
        )
        penalties = jnp.mean((weights - study["anchor"]) ** 2) + size @ weights + rank * root
        outside = jnp.sum(jax.nn.relu(jnp.abs(weights) - study["margin"]))
        return jnp.mean(jnp.abs(error) ** study["power"]) + study["penalty"] * penalties + outside

    def optimizer(rate):
        decay = gradx.add_decayed_weights(1e-3, study["mask"])
        rates = gradx.scale_by_learning_rate(study["schedule"]), gradx.scale(rate)
        return gradx.chain(study["stage"], decay, *rates)

    def missed(params):
        """Plain NumPy. At the first weights it is the same for any labels."""
        return 1 - np.mean((BIG @ np.asarray(params["w"]) > 0)[study["labels"]])

    data, options = (DATA[0], study["targets"]), {"evaluate": missed, "checkpoint_dir": folder} | options
    if driver == "fit":
        result = gradx.fit(loss_fn, study["params"], optimizer(5.0), data, 8, 8, evaluate_every=4, **options)
        return result.evaluations, result.params
    result = gradx.sweep(loss_fn, study["params"], optimizer, data, {"rate": [3.0, 5.0]}, 8, 8, **options)
    return result.scores, result.best.params


@contextlib.contextmanager
def upgraded():
    """As after an upgrade that changes the traced operations of every function."""
    operations = tracing._operations
    with (
        mock.patch("jax.__version__", "9.9"),
        mock.patch.object(tracing, "_operations", lambda *arguments: ("new", operations(*arguments))),
    ):
        yield


@pytest.fixture(scope="module", params=["fit", "sweep"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return request.param, folder, run(request.param, folder, FIRST)


@pytest.mark.parametrize(
    "name", thorough_except({"callback", "margin", "labels", "targets", "side"}, CHANGES)
)
def test_one_change_to_a_study_is_refused_before_and_after_an_upgrade(saved, name):
    driver, folder, _ = saved
    study, before = FIRST | {name: CHANGES[name](random.Random(driver + name))}, contents(folder)
    for versions in (contextlib.nullcontext, upgraded):
        with versions(), pytest.raises(gradx.CheckpointError, match=r"a different study.*resume_anyway=True"):
            run(driver, folder, study)
    assert contents(folder) == before


@pytest.mark.parametrize("versions", [contextlib.nullcontext, upgraded])
def test_the_same_study_resumes(saved, versions):
    driver, folder, result = saved
    before = contents(folder)
    with versions():
        assert_same(run(driver, folder, FIRST), result)
    assert contents(folder) == before


def test_a_refusal_that_is_overruled_is_recorded_and_the_folder_is_then_the_new_studys(saved, tmp_path):
    driver, folder, (_, params) = saved
    folder, study = shutil.copytree(folder, tmp_path / "copy"), FIRST | {"penalty": 0.02}
    assert_same(run(driver, folder, study, resume_anyway=True)[1], params)
    (record,) = json.loads((folder / "gradx.json").read_text())["overruled"]
    assert record["differences"][0].startswith("loss_fn (it has 0.01 only there, 0.02 only here")
    assert_same(run(driver, folder, study)[1], params)
    with pytest.raises(gradx.CheckpointError, match="differs in loss_fn"):
        run(driver, folder, FIRST)


@pytest.mark.parametrize("first", [{}, {"b": "b"}])
def test_other_metrics_can_be_logged_from_now_on(first, tmp_path):
    def train(steps, names, **options):
        def loss_fn(params, batch):
            return loss(params, batch), {name: params[leaf].sum() for name, leaf in names.items()}

        options |= {"has_aux": True, "validation": VALIDATION, "evaluate_every": 4, "patience": 9}
        return gradx.fit(loss_fn, PARAMS, gradx.sgd(0.05), DATA, steps, 8, **options)

    second = first | {"sum": "w"}
    train(10, first, checkpoint_dir=tmp_path)
    with pytest.raises(gradx.CheckpointError, match="the names of the metrics"):
        train(20, second, checkpoint_dir=tmp_path)
    resumed, whole = train(20, second, checkpoint_dir=tmp_path, resume_anyway=True), train(20, second)
    whole.metrics["sum"][:10] = whole.evaluations["sum"][:2] = np.nan
    for ours in (resumed, gradx.load(tmp_path, PARAMS), train(20, second, checkpoint_dir=tmp_path)):
        assert_same(ours, whole)
    assert gradx.load(tmp_path, which="previous").step == 10


def test_after_overruling_the_best_weights_are_judged_by_the_new_evaluate(tmp_path):
    walk = functools.partial(gradx.fit, lambda x: x, 0.0, gradx.sgd(1.0), evaluate_every=2, patience=9)
    walk(steps=8, evaluate=lambda x: abs(x + 4), checkpoint_dir=tmp_path)
    run = walk(steps=14, evaluate=lambda x: 5 + abs(x + 12), checkpoint_dir=tmp_path, resume_anyway=True)
    assert (run.best_step, run.best_evaluation) == (12, 5)
    assert gradx.load(tmp_path, which="best").step == 12


def test_arrays_that_do_not_fit_cannot_be_overruled(tmp_path):
    fit(checkpoint_dir=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(gradx.CheckpointError, match="even with resume_anyway"):
        fit(gradx.adam(0.05), checkpoint_dir=tmp_path, resume_anyway=True)
    assert contents(tmp_path) == before


def test_more_patience_carries_a_stopped_run_on_and_less_is_refused(tmp_path):
    train = functools.partial(fit, evaluate=lambda params: abs(params["w"][1] + 1), evaluate_every=1)
    assert train(patience=2, checkpoint_dir=tmp_path).status == "stopped early"
    assert_same(train(patience=5, checkpoint_dir=tmp_path), train(patience=5))
    with pytest.raises(gradx.CheckpointError, match=r"patience \(5 there, 3 here\)"):
        train(patience=3, checkpoint_dir=tmp_path)


@pytest.mark.parametrize("tx", [gradx.adam(0.1), optax.adam(0.1)])
def test_a_mesh_may_be_added_and_removed(tx, tmp_path):
    mesh = jax.make_mesh((1,), ("data",), devices=jax.local_devices()[:1])
    train = functools.partial(fit, tx, validation=VALIDATION, evaluate_every=2, checkpoint_dir=tmp_path)
    train(steps=4)
    train(steps=8, mesh=mesh)
    with jax.set_mesh(mesh):
        train(steps=12)
    assert_close(train().params, fit(tx).params)


def test_what_is_evaluated_only_at_the_end_may_change_and_load_keeps_up(tmp_path):
    fit(validation=VALIDATION, checkpoint_dir=tmp_path)
    other = X[:8], -Y[:8]
    run = fit(validation=other, checkpoint_dir=tmp_path)
    assert_close(run.evaluations, np.array([loss(run.params, other)]))
    assert_same(gradx.load(tmp_path, PARAMS), run)


def test_a_public_key_does_not_pass_for_a_secret_one_whose_files_are_private(tmp_path):
    def train(folder, steps=2, **key):
        return fit(gradx.contrib.dpsgd(0.1, 1.0, 1.0, **key), steps=steps, checkpoint_dir=tmp_path / folder)

    train("public", key=0)
    for key in ({}, {"key": 1}):
        with pytest.raises(gradx.CheckpointError, match="the optimizer's key"):
            train("public", **key)
    assert_same(train("secret").losses, train("secret", steps=4).losses[:2])
    assert gradx.load(tmp_path / "secret").sampling_rate == 0.25
    # Two continuations of one folder must not share their noise.
    shutil.copytree(tmp_path / "secret", tmp_path / "copy")
    assert train("secret", steps=5).params["b"] != train("copy", steps=5).params["b"]
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "secret").glob("[!.]*")} == {0}


def test_a_loss_that_is_all_rounding_resumes_where_rounding_differs(tmp_path):
    def train(order):
        def total(terms):
            return np.cumsum(np.asarray(terms)[order], dtype=np.float32)[-1]

        return gradx.fit(
            lambda w: jnp.sum((w - BIG[:50, 0]) ** 2),
            np.zeros(50, np.float32),
            gradx.sgd(0.4),
            steps=40,
            evaluate=lambda w: abs(total(w * BIG[:50, 1]) - BIG[:50, 0].astype(float) @ BIG[:50, 1]),
            evaluate_every=40,
            checkpoint_dir=tmp_path,
        )

    first = train(np.arange(50))
    assert_same(train(np.argsort(BIG[:50, 0] * BIG[:50, 1]).reshape(2, -1).T.ravel()), first)


def test_an_evaluation_that_is_random_cannot_be_checked(tmp_path):
    chance = random.Random(0)
    options = {"evaluate": lambda params: chance.random(), "evaluate_every": 5, "checkpoint_dir": tmp_path}
    first = fit(steps=10, **options)
    with pytest.raises(gradx.CheckpointError, match="another result each time"):
        fit(**options)
    assert_same(fit(**options, resume_anyway=True).evaluations[:2], first.evaluations)


def test_a_factory_that_differs_only_at_some_points_is_refused(tmp_path):
    def sweep(optimizer):
        gradx.sweep(loss, PARAMS, optimizer, DATA, {"a": [0.0, 0.1]}, 2, checkpoint_dir=tmp_path)

    sweep(lambda a: gradx.sgd(0.1 + a))
    with pytest.raises(gradx.CheckpointError, match="differs in the optimizer"):
        sweep(lambda a: gradx.sgd(0.1 + a**2))


class Loader:
    def __init__(self, size=8, sign=1, seed=None, has_length=True):
        self.batches = [
            (X[start : start + size], sign * Y[start : start + size]) for start in range(0, 40, size)
        ]
        self.chance, self.length = seed and random.Random(seed), len(self.batches) * has_length

    def __length_hint__(self):
        return self.length

    def __iter__(self):
        return iter(self.chance.sample(self.batches, len(self.batches)) if self.chance else self.batches)


def on_batches(data, folder, loss_fn=loss, **options):
    return gradx.fit(loss_fn, PARAMS, gradx.sgd(0.1), data, checkpoint_dir=folder, **options or {"epochs": 2})


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (Loader(), Loader(sign=-1), "repeated its order"),
        (Loader(seed=1), Loader(16, seed=1), r"the length of data \(5 there, 3 here\)"),
        (Loader(has_length=False), Loader(16, has_length=False), "the shapes of data's batches"),
        (Loader().batches, [*Loader().batches[:4], (X[32:], -Y[32:])], "differs in data"),
    ],
)
def test_other_batches_are_refused(first, second, message, tmp_path):
    run = on_batches(first, tmp_path)
    with pytest.raises(gradx.CheckpointError, match=message):
        on_batches(second, tmp_path)
    assert_same(on_batches(first, tmp_path).params, run.params)


def test_a_loader_may_shuffle_and_its_loss_is_checked_on_a_recorded_batch(tmp_path):
    def with_callback(function):
        shape = jax.ShapeDtypeStruct((), np.float32)
        return lambda params, batch: loss(params, batch) * jax.pure_callback(function, shape, batch[1][0])

    first = on_batches(Loader(seed=1), tmp_path, with_callback(np.abs))
    assert_same(first.params, on_batches(Loader(seed=1), None, with_callback(np.abs)).params)
    assert_same(on_batches(Loader(seed=2), tmp_path, with_callback(np.abs)).params, first.params)
    with pytest.raises(gradx.CheckpointError, match="loss_fn on the saved weights"):
        on_batches(Loader(seed=2), tmp_path, with_callback(np.square))


def test_batches_of_many_lengths_may_begin_with_another(tmp_path):
    def ragged(*lengths):
        return itertools.cycle((X[:length], Y[:length]) for length in lengths)

    options = {"steps": 4, "evaluate": evaluate}
    first = on_batches(ragged(2, 3, 4), tmp_path, **options)
    assert_same(on_batches(ragged(5), tmp_path, **options), first)

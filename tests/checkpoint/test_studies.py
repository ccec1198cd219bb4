"""A folder resumes its own study, and no other."""

import contextlib
import itertools
import random
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.drivers import fingerprints
from gradx.drivers.sketches import rounding, sketch, sketches_agree
from tests.training.problems import DATA, PARAMS, X, Y, assert_close, assert_same, contents, fit, loss

BIG = np.random.default_rng(1).normal(size=(400, 3)).astype(np.float32)
FIRST = {
    "power": 2,
    "penalty": 0.01,
    "anchor": BIG,
    "data": DATA,
    "validation": (BIG, BIG[:, 0]),
    "mask": "w",
    "schedule": lambda count: jnp.minimum(count + 1, 50) / 500,
    "stage": optax.MultiSteps(optax.scale_by_adam(), 2),
    "params": {"w": np.float32([1, 2, 3]), "b": np.float32(0)},
}


def changed_entry(array, chance):
    array = array.copy()
    array.flat[chance.randrange(array.size)] += chance.choice([-1, 1]) * chance.uniform(0.3, 1)
    return array


def ending_at(end):
    return lambda count: FIRST["schedule"](count) * (count < end)


CHANGES = {
    "power": lambda chance: chance.choice([1, 4]),
    "penalty": lambda chance: 0.01 * chance.uniform(2, 5),
    "anchor": lambda chance: changed_entry(BIG, chance),
    "data": lambda chance: (DATA[0], changed_entry(DATA[1], chance)),
    "validation": lambda chance: (changed_entry(BIG, chance), BIG[:, 0]),
    "mask": lambda chance: chance.choice(["b", "*"]),
    "schedule": lambda chance: ending_at(chance.randint(100, 10**5)),
    "stage": lambda chance: optax.MultiSteps(
        *chance.choice([(optax.scale_by_adam(b2=0.9), 2), (optax.scale_by_adam(), 16)])
    ),
    "params": lambda chance: {"w": FIRST["params"]["w"] * chance.choice([-1, 1.001]), "b": np.float32(0)},
}


def run(driver, folder, power, penalty, anchor, data, validation, mask, schedule, stage, params):
    def loss_fn(params, batch):
        error = batch[0] @ params["w"] + params["b"] - batch[1]
        return jnp.mean(jnp.abs(error) ** power) + penalty * jnp.sum((params["w"] - anchor) ** 2)

    def optimizer(rate):
        decay = gradx.add_decayed_weights(1e-3, mask)
        return gradx.chain(stage, decay, gradx.scale_by_learning_rate(schedule), gradx.scale(rate))

    options = {"evaluate": lambda params: loss(params, validation), "checkpoint_dir": folder}
    if driver == "fit":
        return gradx.fit(loss_fn, params, optimizer(1.0), data, 8, 8, evaluate_every=4, **options).evaluations
    return gradx.sweep(
        loss_fn, lambda key: params, optimizer, data, {"rate": [1.0, 2.0]}, 8, 8, **options
    ).scores


@contextlib.contextmanager
def upgraded():
    """As after an upgrade that changes the traced operations of every function."""
    written_out = fingerprints._written_out

    def other(traced):
        text, reads = written_out(traced)
        return f"new {text}", reads

    with mock.patch("jax.__version__", "9.9"), mock.patch.object(fingerprints, "_written_out", other):
        yield


@pytest.fixture(scope="module", params=["fit", "sweep"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return request.param, folder, run(request.param, folder, **FIRST)


@pytest.mark.parametrize("name", CHANGES)
def test_one_change_to_a_study_is_refused_before_and_after_an_upgrade(saved, name):
    driver, folder, _ = saved
    study, before = FIRST | {name: CHANGES[name](random.Random(driver + name))}, contents(folder)
    for versions in (contextlib.nullcontext, upgraded):
        with versions(), pytest.raises(gradx.CheckpointError, match="a different study"):
            run(driver, folder, **study)
    assert contents(folder) == before


@pytest.mark.parametrize("versions", [contextlib.nullcontext, upgraded])
def test_the_same_study_resumes_from_arrays_that_were_rounded_another_way(saved, versions):
    driver, folder, result = saved
    arrays = {name: FIRST[name] for name in ("anchor", "data", "validation", "params")}
    with versions():
        assert_same(run(driver, folder, **FIRST | fingerprints.displaced(arrays, relative=2e-7)), result)


def test_a_change_too_small_to_show_in_any_result_is_refused(saved):
    with pytest.raises(gradx.CheckpointError, match="differs in loss_fn"):
        run(*saved[:2], **FIRST | {"penalty": 0.0100001})


def test_soap_resumes_although_rounding_changes_its_steps(tmp_path):
    def train(scale, rate=0.01):
        # Scaling the gradients changes only their rounding, as another BLAS would.
        tx = gradx.chain(lambda_stage(scale), gradx.soap(rate))
        return gradx.fit(lambda w, _: jnp.sum(w**2), np.ones((6, 3)), tx, None, 2, checkpoint_dir=tmp_path)

    def lambda_stage(scale):
        return gradx.stateless_with_tree_map(lambda grad, _: grad * scale / scale)

    first = train(3.0)
    with upgraded():
        assert_same(train(7.0).params, first.params)
        with pytest.raises(gradx.CheckpointError, match="the optimizer"):
            train(3.0, rate=0.0101)


def test_a_factory_that_differs_only_at_later_points_is_refused(tmp_path):
    def sweep(optimizer):
        gradx.sweep(loss, lambda key: PARAMS, optimizer, DATA, {"a": [0.0, 0.1]}, 2, checkpoint_dir=tmp_path)

    sweep(lambda a: gradx.sgd(0.1 + a))
    for versions in (contextlib.nullcontext, upgraded):
        with versions(), pytest.raises(gradx.CheckpointError, match="differs in the optimizer"):
            sweep(lambda a: gradx.sgd(0.1 + a**2))


def test_a_list_of_batches_is_compared_and_a_loader_may_shuffle(tmp_path):
    batches = [(X[:16], Y[:16]), (X[16:32], Y[16:32]), (X[32:], Y[32:])]

    def train(data, folder, loss_fn=loss):
        return gradx.fit(loss_fn, PARAMS, gradx.sgd(0.1), data, 6, checkpoint_dir=tmp_path / folder)

    first = train(batches, "list")
    with pytest.raises(gradx.CheckpointError, match="differs in data"):
        train([*batches[:2], (X[32:], -Y[32:])], "list")
    train(itertools.cycle(batches), "loader")
    assert_same(train(itertools.cycle(batches[::-1]), "loader").params, first.params)
    with pytest.raises(gradx.CheckpointError, match="differs in loss_fn"):
        train(itertools.cycle(batches[::-1]), "loader", lambda params, batch: 2 * loss(params, batch))


def test_an_evaluation_that_is_random_does_not_stop_a_run_from_resuming(tmp_path):
    options = {"evaluate": lambda params: chance.random(), "evaluate_every": 5, "checkpoint_dir": tmp_path}
    chance = random.Random(0)
    first = fit(steps=10, **options)
    assert_close(fit(**options).evaluations[:2], first.evaluations)


@pytest.mark.parametrize("seed", range(12))
def test_a_sketch_tells_one_entry_or_an_order_from_rounding(seed):
    generator = np.random.default_rng(seed)
    shape = [(70_000,), (3000, 20), (50, 8, 200)][seed % 3]
    scales = 10.0 ** generator.uniform(-6, 6, shape[-1]) if len(shape) == 2 else np.ones(shape[-1])
    array = (generator.normal(size=shape) * scales).astype(np.float32)
    changed, place = array.copy(), tuple(generator.integers(shape))
    changed[place] += 0.05 * scales[place[-1]]

    def is_same(other):
        return sketches_agree(*(sketch(one, rounding(one.dtype)) for one in (array, other)))

    assert is_same(array * np.float32(1 + 3e-7 * generator.normal(size=shape)))
    assert not any(
        map(is_same, [changed, -array, array[::-1], array * np.float32(1.0001), array.T.ravel()[1:]])
    )

"""The PyTorch and Keras presets follow the real libraries, as record.py recorded them."""

import inspect
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.conventions import keras, pytorch
from gradx.core.module import BaseSchedule
from tests.conventions.problem import COMPLEX_START, KEPT_STEPS, START, STEPS, gradient, rate_factor
from tests.helpers import scan

# Arguments that choose an implementation, or that are wrappers in gradx.
NOT_OFFERED = {"foreach", "fused", "capturable", "differentiable", "name", "loss_scale_factor"}
NOT_OFFERED |= {"use_ema", "ema_momentum", "ema_overwrite_frequency", "gradient_accumulation_steps"}


def recorded(library):
    path = Path(__file__).with_name(f"{library.__name__.rpartition('.')[2]}.json")
    optimizers = json.loads(path.read_text(encoding="utf-8"))["optimizers"]
    return [
        pytest.param(getattr(library, name), optimizers[name], id=f"{path.stem}.{name}")
        for name in library.__all__
    ]


every_preset = pytest.mark.parametrize(("preset", "recording"), recorded(pytorch) + recorded(keras))


@jax.jit
def trajectory(tx, start):
    def step(carry, count):
        params, state = carry
        updates, state = tx.update(gradient(*params, count), state, params)
        params = gradx.apply_updates(params, updates)
        return (params, state), jnp.concatenate(params)

    params = tuple(map(jnp.array, start))
    return jax.lax.scan(step, (params, tx.init(params)), jnp.arange(STEPS))[1]


@every_preset
def test_arguments_and_defaults(preset, recording):
    ours = [[p.name, p.default] for p in inspect.signature(preset).parameters.values()]
    theirs = [[name, value] for name, value in recording["defaults"].items() if name not in NOT_OFFERED]
    assert json.loads(json.dumps(ours)) == theirs


class Changing(BaseSchedule):
    """A pytree, so that runs which differ only in their numbers share a compilation."""

    rate: float = gradx.hyper()

    def __call__(self, count):
        return self.rate * rate_factor(jnp.asarray(count, float))


@every_preset
def test_trajectories(preset, recording, x64):
    name, default = next(iter(recording["defaults"].items()))
    for run in recording["runs"]:
        tx = preset(**run["arguments"] | {name: Changing(run["arguments"].get(name, default))})
        found = np.asarray(trajectory(tx, list(START.values())))[np.array(KEPT_STEPS) - 1]
        np.testing.assert_allclose(
            found, run["params"], rtol=1e-10, atol=1e-12, err_msg=str(run["arguments"])
        )


@pytest.mark.parametrize(("preset", "recording"), recorded(pytorch))
def test_pytorch_treats_the_parts_of_a_complex_entry_apart(preset, recording, x64):
    for run in recording["complex"]:
        tx = preset(**run["arguments"] | {"lr": Changing(run["arguments"]["lr"])})
        found = np.asarray(trajectory(tx, list(COMPLEX_START.values())))[9]
        np.testing.assert_allclose([found.real, found.imag], run["params"], rtol=1e-10, atol=1e-12)


def test_a_stored_state_with_one_second_moment_for_both_parts_carries_on():
    tx, param = pytorch.adam(1.0), np.complex64(0)
    update, state = tx.update(np.complex64(3 + 4j), tx.init(param)._replace(nu=np.float32(0)), param)
    assert update == pytest.approx(-0.6 - 0.8j) and state.nu.dtype == np.float32


PARAMS, LATE = {"a": np.float32(1), "b": np.float32(1)}, {"a": np.float32(1), "b": None}


@pytest.mark.parametrize("params", [PARAMS, None])
@pytest.mark.parametrize(
    "tx",
    [
        pytorch.adam(),
        pytorch.nadam(),
        pytorch.adagrad(lr_decay=0.1),
        gradx.replace(pytorch.sgd(momentum=0.9), dampening=0.5),
        gradx.MultiSteps(pytorch.adam(), 2),
    ],
)
def test_a_missing_gradient_is_refused_where_pytorch_would_count_steps_by_leaf(tx, params):
    with pytest.raises(ValueError, match=r"at 'b' is None.*gradx\.frozen"):
        tx.update(LATE, jax.tree.map(np.asarray, tx.init(PARAMS)), params)


@pytest.mark.parametrize(
    "tx", [pytorch.sgd(momentum=0.9), pytorch.adagrad(), gradx.frozen(pytorch.adamw(amsgrad=True), "b")]
)
def test_other_missing_gradients_and_odd_leaves_are_left_alone(tx):
    odd = {"empty": np.ones((0, 3), np.float32), "integer": np.int32(5), "none": None}
    updates, _ = tx.update(LATE | odd | {"integer": None}, tx.init(PARAMS | odd), PARAMS | odd)
    assert updates["a"] < 0 == updates["b"] == updates["integer"]


def test_the_remedy_for_a_late_leaf_takes_pytorch_s_first_step():
    late = gradx.conditionally_mask(pytorch.adam(0.1), lambda step: step >= 2000)
    tx = gradx.partition({"early": pytorch.adam(0.1), "late": late}, {"a": "early", "b": "late"})
    updates = scan(tx, PARAMS, dict.fromkeys(PARAMS, np.ones(2001, np.float32)))[2]["b"]
    assert updates[-2:].tolist() == pytest.approx([0, -0.1])

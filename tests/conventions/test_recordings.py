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
from tests.conventions.problem import KEPT_STEPS, START, STEPS, gradient, rate_factor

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
def trajectory(tx):
    def step(carry, count):
        params, state = carry
        updates, state = tx.update(gradient(*params, count), state, params)
        params = gradx.apply_updates(params, updates)
        return (params, state), jnp.concatenate(params)

    params = tuple(map(jnp.array, START.values()))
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
        found = np.asarray(trajectory(tx))[np.array(KEPT_STEPS) - 1]
        np.testing.assert_allclose(
            found, run["params"], rtol=1e-10, atol=1e-12, err_msg=str(run["arguments"])
        )

"""Each hyperparameter reaches the functions that name it, as the value that the user wrote."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from tests.helpers import import_nnx
from tests.training.problems import DATA, PARAMS, VALIDATION, assert_close, loss


def test_a_function_that_names_a_hyperparameter_gets_it():
    def init(key, width=16):
        return jnp.zeros(width)

    def optimizer(learning_rate, width=16):
        return gradx.sgd(learning_rate / width)

    def evaluate(x, width=16, target=0.0):
        return x.sum() / width + target

    def descend(x, batch, target=5.0):
        return jnp.sum((x - target) ** 2) / 2

    space = gradx.grid(learning_rate=1.0, width=[2, 4], target=3.0)
    result = gradx.sweep(descend, init, optimizer, None, space, 1, evaluate=evaluate, init_args=["width"])
    assert_close(result.scores.ravel(), np.array([3 / 2, 3 / 4]))


def test_a_ready_made_optimizer_gets_no_name_that_is_sent_elsewhere():
    def penalised(params, batch, weight_decay):
        return loss(params, batch) + weight_decay * jnp.sum(params["w"] ** 2)

    space = gradx.grid(learning_rate=0.1, weight_decay=0.5)
    result = gradx.sweep(penalised, PARAMS, gradx.adamw, DATA, space, 5, loss_args=["weight_decay"])
    run = gradx.fit(functools.partial(penalised, weight_decay=0.5), PARAMS, gradx.adamw(0.1), DATA, 5)
    assert_close(result.best.params, run.params)


def test_a_penalty_does_not_judge_itself():
    def penalised(params, batch, weight=0.0):
        return loss(params, batch) + weight * jnp.sum(params["w"] ** 2)

    with pytest.raises(ValueError, match="loss_fn changes with weight"):
        gradx.sweep(penalised, PARAMS, gradx.sgd, DATA, gradx.grid(learning_rate=0.1, weight=[0.1, 1.0]), 5)


@pytest.mark.parametrize("make", [gradx.grid, lambda **values: values, functools.partial(gradx.sample, 2)])
def test_integers_among_floats_stay_integers(make):
    space = make(size=[0.5, 3])
    assert sorted(repr(point["size"]) for point in gradx.sweeps.spaces.as_space(space)) == ["0.5", "3"]
    kinds = gradx.map_trials(lambda size: isinstance(size, int), space, static="size")
    assert sorted(kinds.tolist()) == [False, True]


class Scaled(eqx.Module):
    w: jax.Array
    dropout: eqx.nn.Dropout
    scale: float
    offset: float = eqx.field(static=True)
    unread: float = eqx.field(static=True)


def scaled_loss(model, batch, key):
    return jnp.mean((model.dropout(batch[0], key=key) @ model.w * model.scale + model.offset - batch[1]) ** 2)


@pytest.mark.parametrize("name", ["p", "scale", "offset", "unread"])
def test_a_setting_that_an_equinox_model_stores_keeps_its_value(name):
    def init(key, p=0.1, scale=1.0, offset=0.0, unread=0.0):
        return Scaled(jnp.zeros(3), eqx.nn.Dropout(p), scale, offset, unread)

    space = gradx.grid(learning_rate=0.05, weight_decay=0.5, **{name: [0.5, 0.25]})
    options = {"has_key": True, "validation": VALIDATION}
    result = gradx.sweep(scaled_loss, init, gradx.adamw, DATA, space, 20, init_args=[name], **options)
    best, value = result.best.params, result.best.hyperparams[name]
    assert (best.dropout.p if name == "p" else getattr(best, name)) == value
    run = gradx.fit(
        scaled_loss, init(None, **{name: value}), gradx.adamw(0.05, weight_decay=0.5), DATA, 20, **options
    )
    assert_close((best.w, result.best.score), (run.params.w, run.evaluations[-1]))


@pytest.mark.parametrize("name", ["momentum", "scale"])
def test_a_setting_that_an_nnx_model_stores_keeps_its_value(name):
    nnx = import_nnx()

    class Net(nnx.Module):
        def __init__(self, key, momentum=0.9, scale=1.0):
            self.norm, self.scale = nnx.BatchNorm(3, momentum=momentum, rngs=nnx.Rngs(key)), scale

    def net_loss(model, batch):
        return jnp.mean((model.scale * model.norm(batch[0]).sum(axis=1) - batch[1]) ** 2)

    space = gradx.grid(learning_rate=0.05, **{name: [0.5, 0.25]})
    result = gradx.sweep(net_loss, Net, gradx.adam, DATA, space, 10, init_args=[name], validation=VALIDATION)
    for point, value in enumerate([0.5, 0.25]):
        run = gradx.fit(net_loss, Net(0, **{name: value}), gradx.adam(0.05), DATA, 10, validation=VALIDATION)
        assert_close(result.scores[point, 0], run.evaluations[-1])

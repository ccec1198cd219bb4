"""No cache keeps a value that a user's code has read."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.core.opacity import opaque_parts

PARAMS = {"a": np.float32(1), "b": np.float32(1)}
CURRENT = {"gain": 1.0}


def gain(*_):
    return CURRENT["gain"]


def held(params):
    return {"a": False, "b": gain() == 0}


def labels(params):
    return {"a": "on", "b": "on" if gain() else "off"}


@functools.wraps(gradx.scale)
def factory(step_size):
    return gradx.scale(step_size * gain())


class holds_a_function(gradx.Elementwise):
    function: Callable

    def emit(self, grad, slots, at):
        return grad * self.function()


class reads_a_global(gradx.PerLeaf):
    def emit(self, grad, slots, at):
        return grad * gain()


class Loss(eqx.Module):
    def __call__(self, params):
        return gain() * params["b"]


# Each makes an update of 1 or 0 for "b", as the gain is.
MAKERS = {
    "mask": lambda: gradx.masked(gradx.set_to_zero(), held),
    "partial": lambda: gradx.freeze(jax.tree_util.Partial(held)),
    "frozen": lambda: gradx.frozen(gradx.identity(), held),
    "decay": lambda: gradx.add_decayed_weights(-1.0, held),
    "labels": lambda: gradx.partition({"on": gradx.identity(), "off": gradx.set_to_zero()}, labels),
    "nested": lambda: gradx.with_norms(gradx.named_chain(("first", gradx.freeze(held)))),
    "factory": lambda: gradx.inject_hyperparams(factory)(1.0),
    "argument": lambda: gradx.inject_hyperparams(gradx.add_decayed_weights)(-1.0, held),
    "schedule": lambda: gradx.scale_by_schedule(gradx.join_schedules([gain, gain], [5])),
    "field": lambda: holds_a_function(gain),
    "method": reads_a_global,
    "keyword": lambda: gradx.sam(gradx.identity(), gradx.identity(), opaque_mode=True),
}


@pytest.mark.parametrize("name", MAKERS)
def test_updates_follow_what_a_function_reads_now(name, monkeypatch):
    first = MAKERS[name]()
    state = first.init(PARAMS)

    def update(tx):
        return tx.update(PARAMS, state, PARAMS, **{"value_fn": Loss()} if name == "keyword" else {})[0]["b"]

    assert update(first) == jax.jit(lambda: update(first))() == 1
    monkeypatch.setitem(CURRENT, "gain", 0.0)
    assert update(first) == update(MAKERS[name]()) == jax.jit(lambda: update(first))() == 0


def test_a_factory_is_called_again_for_init():
    rules = [gradx.identity()]
    tx = gradx.inject_hyperparams(lambda: rules[-1])()
    rules.append(gradx.trace(0.5))
    assert set(tx.init(PARAMS).inner_state.stages) == {"trace"}


@pytest.mark.parametrize(
    "tx",
    [
        gradx.adamw(gradx.cosine_decay_schedule(1, 9), mask="a", mu_dtype=jnp.bfloat16),
        gradx.inject_hyperparams(gradx.nadamw)(1.0, mu_dtype=jnp.bfloat16),
        gradx.partition({0: gradx.muon(1), 1: gradx.lamb(1)}, gradx.by_path({"a": 0}, 1)),
        gradx.MultiSteps(gradx.sgd(1), 2, should_skip_update_fn=gradx.skip_not_finite),
    ],
)
def test_gradx_s_own_code_stays_compiled(tx):
    assert opaque_parts(tx) == []


def test_a_mask_function_is_asked_at_each_step_which_compiles_once(caplog):
    def step():
        tx = gradx.apply_if_finite(gradx.adamw(1, mask=lambda params: {"a": True, "b": False}), 3)
        return tx.update(PARAMS, state, PARAMS)

    state = gradx.apply_if_finite(gradx.adam(1), 3).init(PARAMS)
    with jax.log_compiles():
        step()
        assert "_compiled_update" in caplog.text
        caplog.clear()
        step()
    assert not caplog.text


def test_a_step_skipped_eagerly_still_spares_frozen_leaves():
    inner = gradx.frozen(gradx.stateless(lambda updates, params: updates), "b")
    tx = gradx.chain(gradx.MultiSteps(inner, 2), gradx.add_decayed_weights(0.5))
    first, state = tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    assert [first, tx.update(PARAMS, state, PARAMS)[0]] == [{"a": 0.5, "b": 0}, {"a": 1.5, "b": 0}]

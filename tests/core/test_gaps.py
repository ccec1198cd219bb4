"""Accumulating gradients of which some are `None`."""

import jax
import numpy as np
import pytest

import gradx
from tests.helpers import assert_close

PARAMS = {"a": np.float32([1, -2]), "b": np.float32([3, 1]), "c": np.float32([2, 2])}
G, H = np.float32([1, 3]), np.float32([-2, 1])
# Two microbatches to a step. "c" never has a gradient; "b" has only zeros in the second step, and none in the third.
MICROBATCHES = [{"a": G, "b": H}, {}, {"b": 0 * G}, {"a": H}, {"a": G}, {}, {}, {"b": G}]
MEANS = [{"a": G / 2, "b": H / 2}, {"a": H / 2, "b": 0 * G}, {"a": G / 2}, {"b": G / 2}]


def train(tx, batches):
    def run(batches):
        params, state = PARAMS, tx.init(PARAMS)
        for batch in batches:
            updates, state = tx.update(dict.fromkeys(PARAMS) | batch, state, params)
            params = gradx.apply_updates(params, updates)
        return params, gradx.eval_params(tx, state, params)

    return jax.jit(run)(batches)


@pytest.mark.parametrize(
    "inner",
    [
        gradx.chain(gradx.add_decayed_weights(0.5), gradx.clip_by_global_norm(1), gradx.sgd(0.1, 0.9)),
        gradx.averaged(gradx.lookahead(gradx.sgd(0.1), 3, 0.5), 0.5),
    ],
)
def test_steps_are_those_of_the_large_batches(inner):
    found = train(gradx.MultiSteps(inner, 2), MICROBATCHES)
    assert_close(found, train(inner, MEANS))
    assert found[0]["c"].tolist() == [2, 2]


@pytest.mark.parametrize(
    "tx",
    [
        gradx.apply_if_finite(gradx.MultiSteps(gradx.MultiSteps(gradx.sgd(4), 2), 2), 3),
        gradx.chain(gradx.apply_every(4), gradx.sgd(1)),
    ],
)
def test_an_early_gradient_is_kept_through_any_nesting(tx):
    found, _ = train(tx, [{"a": G}, {}, {"b": H}, {}])
    assert_close(found, {"a": PARAMS["a"] - G, "b": PARAMS["b"] - H, "c": PARAMS["c"]})


def test_a_finished_sum_is_not_released_again_and_later_stages_spare_idle_leaves():
    tx = gradx.chain(gradx.apply_every(2), gradx.sgd(1), gradx.add_decayed_weights(-0.5, "c"))
    found, _ = train(tx, [{}, {"a": G}, {}, {"a": H}, {}, {}])
    assert_close(found, PARAMS | {"a": PARAMS["a"] - G - H})


def test_eagerly_without_params_and_with_none_for_a_subtree():
    tx, one = gradx.MultiSteps(gradx.sgd(1), 2), np.float32(1)
    _, state = tx.update({"a": {"w": one}, "b": None}, tx.init({"a": {"w": one}, "b": one}))
    assert tx.update({"a": None, "b": one}, state)[0] == {"a": {"w": -0.5}, "b": -0.5}


@pytest.mark.parametrize(
    "tx",
    [
        gradx.MultiSteps(gradx.sgd(1), 2),
        gradx.apply_every(2),
        gradx.prodigy(),
        gradx.lookahead(gradx.sgd(1), 2, 0.5),
        gradx.averaged(gradx.sgd(1)),
        gradx.schedule_free_sgd(),
        gradx.sam(gradx.sgd(1), gradx.sgd(1)),
    ],
)
def test_a_leaf_that_was_frozen_at_init_is_refused(tx):
    state = jax.eval_shape(gradx.frozen(tx, "b").init, PARAMS)
    with pytest.raises(ValueError, match="at 'b' has no state"):
        jax.eval_shape(tx.update, PARAMS, state, PARAMS)


@pytest.mark.parametrize(
    "tx", [gradx.packed(gradx.MultiSteps(gradx.sgd(1), 2)), gradx.MultiSteps(gradx.packed(gradx.adam(1)), 2)]
)
def test_packed_refuses_gaps(tx):
    with pytest.raises(ValueError, match="packed cannot accumulate"):
        train(tx, [{}])

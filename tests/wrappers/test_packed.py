import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.helpers import SHAPES, assert_close, random_tree, scan

SHAPES = SHAPES | {"large": (130, 130), "other_bias": (3,)}
PARAMS = random_tree(0, SHAPES) | {"narrow": np.ones(2, jnp.bfloat16), "whole": np.int32(3)}
GRADS = random_tree(1, SHAPES | {"narrow": (2,), "whole": ()}, steps=6)
ADAM = gradx.adam(0.1)
LABELS = gradx.by_path({"*bias": "a"}, default="b")


@pytest.mark.parametrize(
    "tx",
    [
        gradx.chain(gradx.clip_by_global_norm(1), gradx.adamw(0.1, weight_decay=0.5, mask="*bias")),
        gradx.frozen(gradx.MultiSteps(gradx.lamb(0.1), 2), "kernel"),
        gradx.partition({"a": ADAM, "b": ADAM}, LABELS),
        gradx.chain(
            gradx.masked(ADAM, "*bias"), gradx.frozen(ADAM, "conv"), gradx.layerwise_decay(0.5, ["heads"])
        ),
        gradx.averaged(gradx.lookahead(gradx.conventions.textbook.nesterov(0.1), 2, 0.5), 0.5),
        gradx.apply_if_finite(gradx.chain(optax.scale_by_adam(), gradx.adafactor(0.1, 2)), 1),
        gradx.inject_hyperparams(gradx.lars)(0.1, trust_ratio_mask="kernel"),
    ],
)
@pytest.mark.thorough
def test_results_stay_the_same(tx):
    def run(tx):
        params, state, _ = scan(tx, PARAMS, GRADS)
        return gradx.tree.cast((params, gradx.eval_params(tx, state, params)), jnp.float32)

    assert_close(*jax.jit(lambda: (run(gradx.packed(tx)), run(tx)))())


def test_small_leaves_share_one_buffer():
    buffers = gradx.tree.get(gradx.packed(ADAM).init(PARAMS), "mu")
    assert [buffer.shape for buffer in buffers] == [(79,), (130, 130)]


def test_a_missing_gradient_is_refused():
    tx = gradx.packed(ADAM)
    with pytest.raises(ValueError, match=r"'gain' has no gradient.*frozen"):
        tx.update(PARAMS | {"gain": None}, tx.init(PARAMS), PARAMS)

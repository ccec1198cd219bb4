import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx

ONE = np.float32(1)
PARAMS = {
    "encoder": {"first": {"w": ONE, "bias": ONE}, "last": {"w": ONE, "bias": ONE}},
    "head": {"bias": ONE},
}


def changed(tx):
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    paths = jax.tree.leaves_with_path(updates)
    return " ".join(
        jax.tree_util.keystr(path, simple=True, separator="/") for path, leaf in paths if leaf != 1
    )


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("*bias", "encoder/first/bias encoder/last/bias head/bias"),
        ("encoder/*/w", "encoder/first/w encoder/last/w"),
        (["head/*", "*first/w"], "encoder/first/w head/bias"),
        ({"encoder": False, "head": jnp.array(True)}, "head/bias"),
        ({"encoder": "last/w", "head": True}, "encoder/last/w head/bias"),
        (lambda params: {"encoder": False, "head": "bias" in params["head"]}, "head/bias"),
        (lambda params: "head/*", "head/bias"),
        (gradx.by_path({"encoder/*": False}, default=True), "head/bias"),
        (False, ""),
    ],
)
def test_ways_to_write_a_mask(mask, expected):
    assert changed(gradx.masked(gradx.scale(2), mask)) == expected
    assert changed(gradx.add_decayed_weights(1, mask)) == expected


def test_the_first_glob_wins():
    labels = gradx.by_path({"*/last/*": "a", "*bias": "b"}, default="c")
    assert jax.tree.leaves(labels(PARAMS)) == ["b", "c", "a", "a", "b"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gradx.adamw(1, mask="bias"), "'bias' matches no leaf.*encoder/first/bias"),
        (lambda: gradx.frozen(gradx.sgd(1), ["head/*", "decoder/*"]), r"'decoder/\*' matches no leaf"),
        (lambda: gradx.adamw(1, mask={"encoder": True}), "nothing for 'head/bias'"),
        (lambda: gradx.adamw(1, mask={"encoder": True, "head": True, "tail": True}), "'tail'"),
        (lambda: gradx.partition({"a": gradx.sgd(1)}, gradx.by_path({"head/*": "a"})), "no glob matches"),
        (
            lambda: gradx.partition({"a": gradx.sgd(1)}, {"encoder": "a", "head": "b"}),
            "'head/bias' has the label 'b'",
        ),
        (
            lambda: gradx.partition({"a": gradx.sgd(1), "b": gradx.clip(1)}, {"encoder": "a", "head": "b"}),
            "uphill",
        ),
        (lambda: gradx.chain(optax.clip(1), gradx.masked(gradx.sgd(1), "head/*")), "uphill"),
        (lambda: gradx.MultiSteps(gradx.masked(gradx.scale(-1), "head/*"), 2), "uphill"),
        (lambda: gradx.masked(gradx.scale_by_schedule(lambda count: -0.1 * count), "head/*"), "uphill"),
    ],
)
def test_errors_at_init(make, message):
    with pytest.raises(ValueError, match=message):
        make().init(PARAMS)


@pytest.mark.parametrize("rest", [gradx.sgd(2), optax.sgd(2), gradx.set_to_zero()])
def test_masked_optimizers_that_cover_every_leaf_chain(rest):
    tx = gradx.chain(gradx.masked(gradx.sgd(1), "head/*"), gradx.masked(rest, "encoder/*"))
    assert len(changed(tx).split()) == 5


def test_to_optax_trusts_the_rest_of_the_chain():
    assert changed(gradx.to_optax(gradx.masked(gradx.sgd(1), "head/*"))) == "head/bias"


def test_frozen_leaves_hold_no_state_and_keep_every_bit():
    params = {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.array([-0.0, 3], jnp.bfloat16)}
    tx = gradx.frozen(gradx.lookahead(gradx.adamw(0.5), 1, 0.5), "b")
    state = tx.init(params)
    assert [
        path for path, _ in jax.tree.leaves_with_path(state) if path[-1] == jax.tree_util.DictKey("b")
    ] == []
    updates, _ = tx.update({"a": params["a"], "b": params["b"] * jnp.nan}, state, params)
    moved = gradx.apply_updates(params, updates)
    assert moved["b"].tobytes() == params["b"].tobytes() and moved["a"][0] == 0.75


def test_extra_keywords_can_be_masked_too():
    add = gradx.GradientTransformationExtraArgs(
        gradx.init_empty_state, lambda updates, state, params, other: (gradx.tree.add(updates, other), state)
    )
    tx = gradx.masked(add, "head/*", mask_compatible_extra_args=True)
    assert jax.tree.leaves(tx.update(PARAMS, tx.init(PARAMS), other=PARAMS)[0]) == [1, 1, 1, 1, 2]

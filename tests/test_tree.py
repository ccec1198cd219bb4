import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.helpers import assert_close, random_tree, scan

X, Y = (jax.tree.map(jnp.asarray, random_tree(seed, {"a": (), "b": (3, 2)})) for seed in (0, 1))
COMPLEX = jax.tree.map(jax.lax.complex, X, Y)
CALLS = {
    "add": (X, Y, X), "sub": (X, Y), "mul": (X, Y), "div": (X, Y), "scale": (3, X), "add_scale": (X, 3, Y),
    "where": (False, X, Y), "clip": (X, -0.1, 0.2), "conj": (COMPLEX,), "real": (COMPLEX,), "size": (X,),
    "sum": (X,), "max": (X,), "min": (X,), "vdot": (COMPLEX, COMPLEX), "norm": (COMPLEX,), "allclose": (X, Y),
    "zeros_like": (X,), "ones_like": (X,), "full_like": (X, 3), "cast": (X, jnp.int32), "cast_like": (X, COMPLEX),
    "random_like": (jax.random.key(0), X), "split_key_like": (jax.random.PRNGKey(0), X),
    "bias_correction": (X, 0.9, 3), "update_moment": (X, Y, 0.9, 2),
    "update_moment_per_elem_norm": (COMPLEX, Y, 0.9, 2),
}  # fmt: skip


@pytest.mark.parametrize("name", CALLS)
def test_same_as_optax(name):
    assert_close(
        getattr(gradx.tree_utils, f"tree_{name}")(*CALLS[name]), getattr(optax.tree, name)(*CALLS[name])
    )


@pytest.mark.parametrize("order", [1, 2, "inf"])
def test_norm_orders(order):
    assert_close(gradx.tree.norm(X, order, squared=True), optax.tree.norm(X, order, squared=True))


@pytest.mark.parametrize(
    "call",
    [
        lambda lib: lib.incremental_update(X, Y, 0.1),
        lambda lib: [lib.periodic_update(X, Y, jnp.int32(step), 3) for step in (3, 4)],
        lambda lib: jax.value_and_grad(lambda x: lib.tree.vdot(lib.scale_gradient(x, -0.5), Y))(X),
        lambda lib: [lib.safe_increment(jnp.int32(count)) for count in (3, 2**31 - 1)],
    ],
)
def test_helpers_match_optax(call):
    assert_close(call(gradx), call(optax))


def test_sums_of_16_bit_values_do_not_stall():
    ones = [jnp.ones((), jnp.bfloat16)] * 300
    assert gradx.tree.sum(ones) == gradx.tree.vdot(ones, ones) == 300


def test_get_finds_slots_and_not_params_of_the_same_name():
    params = {"mu": jnp.ones(()), "count": jnp.ones(()), "trace": jnp.ones(())}
    tx = gradx.apply_if_finite(gradx.chain(gradx.trace(0.5), gradx.adam(0.1)), 3)
    state = scan(tx, params, jax.tree.map(lambda _: np.array([np.nan, 1], np.float32), params))[1]
    assert_close(gradx.tree.get(state, "mu"), gradx.tree.full_like(params, 0.1))
    assert gradx.tree.get(state, "trace") == params
    assert gradx.tree.get(state, "count") == 2
    assert gradx.tree.get(state, "absent", default=7) == 7


def test_get_and_set_with_several_matches():
    state = gradx.partition({"a": gradx.adam(1), "b": gradx.adam(1)}, {"a": "a", "b": "b"}).init(X)

    def in_b(path, value):
        return "['b']" in jax.tree_util.keystr(path)

    with pytest.raises(KeyError, match="several places"):
        gradx.tree.get(state, "mu")
    changed = gradx.tree.set(state, in_b, mu="new")
    assert [value == "new" for _, value in gradx.tree.get_all_with_path(changed, "mu")] == [False, True]
    assert gradx.tree.get(changed, "mu", filtering=in_b) == "new"
    with pytest.raises(KeyError, match="replace"):
        gradx.tree.set(state, learning_rate=0.1)


def test_map_params_reaches_every_slot_and_the_carry():
    tx, params = (
        gradx.frozen(gradx.MultiSteps(gradx.adamw(0.1, mask="b"), 2), "a"),
        gradx.tree.cast(X, jnp.bfloat16),
    )
    labels = gradx.tree.map_params(
        tx,
        lambda _, name: name,
        tx.init(params),
        {"a": "A", "b": "B"},
        transform_non_params=lambda _: "other",
    )
    assert sorted(jax.tree.leaves(labels)) == ["B"] * 4 + ["other"] * 5


@pytest.mark.parametrize("other", [None, 5.0, {"inner": 5.0}])
def test_none_in_the_first_tree_stays_none(other):
    first, second = {"a": jnp.float32(-2), "b": None}, {"a": 6.0, "b": other}
    assert gradx.tree.add_scale(first, 0.5, second) == {"a": 1, "b": None}
    assert gradx.update_moment(first, second, 0.5, 1) == {"a": 2, "b": None}
    assert gradx.update_moment_per_elem_norm(first, second, 0.5, 1) == {"a": 4, "b": None}


def test_integer_leaves_are_not_truncated():
    grads = [np.array([[3, 0], [0, 0]]), np.array([4, 0]), np.array([False, True])]
    (first, second, third), clipped = gradx.per_example_global_norm_clip(grads, 1.0)
    np.testing.assert_allclose([*first, second, third, clipped], [0.6, 0, 0.8, 1, 1], rtol=1e-6)
    assert gradx.bias_correction(jnp.int32(3), 0.5, 1) == pytest.approx(6)

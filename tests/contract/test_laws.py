"""Laws that hold for any drawn gradients. Each program compiles once, and Hypothesis draws its inputs."""

import functools
import itertools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import gradx
from gradx.testing import check_transformation
from tests.helpers import assert_close, scan

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)
entries = st.integers(-1000, 1000).map(lambda n: n / 64)
sequences = st.fixed_dictionaries(
    {"a": arrays(np.float32, (12, 2), elements=entries), "b": arrays(np.float32, (12, 3), elements=entries)}
)
rates = st.floats(2**-10, 1, width=32)
PARAMS = {"a": np.array([1, -2], np.float32), "b": np.array([-0.0, 0.5, 3], np.float32)}
run = jax.jit(lambda tx, grads, params=PARAMS, state=None: scan(tx, params, grads, state))

STAGES = [gradx.trace(0.5), gradx.clip_by_global_norm(2), gradx.adam(gradx.linear_schedule(1, 0, 20))]


@seeded
@given(st.permutations([*STAGES, STAGES[0]]), sequences)
def test_chain_is_associative(stages, grads):
    a, b, *rest = stages
    left, right = gradx.chain(gradx.chain(a, b), *rest), gradx.chain(a, gradx.chain(b, *rest))
    # The same program on the same state is a stronger claim than close numbers, and needs no compiling.
    (first, ours), (second, theirs) = (
        jax.make_jaxpr(functools.partial(scan, tx), return_shape=True)(PARAMS, grads) for tx in (left, right)
    )
    assert str(first) == str(second) and ours == theirs


def family(rate, decay, k):
    return gradx.MultiSteps(
        gradx.chain(STAGES[1], gradx.adamw(gradx.cosine_decay_schedule(rate, 3 * k), decay)), k
    )


batched = jax.jit(jax.vmap(lambda point, grads: scan(family(*point), PARAMS, grads), (0, None)))


@seeded
@given(
    st.lists(st.tuples(rates, st.floats(0, 0.875, width=32), st.integers(1, 5)), min_size=3, max_size=3),
    sequences,
)
def test_vmap_equals_a_loop(points, grads):
    together = batched(tuple(map(np.array, zip(*points, strict=True))), grads)
    for lane, point in enumerate(points):
        assert_close(jax.tree.map(lambda leaf: leaf[lane], together), run(family(*point), grads), 1e-4, 1e-5)  # noqa: B023


@seeded
@given(st.sampled_from([2, 3, 4, 6]), rates, sequences)
def test_accumulating_k_microbatches_equals_one_large_batch(k, rate, grads):
    inner = gradx.chain(STAGES[1], gradx.adamw(gradx.linear_schedule(rate, 0, 8), eps=0.01))
    large = jax.tree.map(lambda steps: steps.reshape(-1, k, steps.shape[1]).mean(1), grads)
    assert_close(run(gradx.MultiSteps(inner, k), grads)[0], run(inner, large)[0], 1e-4, 1e-4)


@seeded
@given(st.integers(1, 11), st.integers(1, 4), sequences)
def test_a_resumed_run_equals_an_unbroken_one(pause, k, grads):
    def steps(tx, params, state, indices):
        for index in indices:
            updates, state = tx.update(jax.tree.map(lambda leaf: leaf[index], grads), state, params)  # noqa: B023
            params = gradx.apply_updates(params, updates)
        return tx, params, state

    tx, params = gradx.lookahead(family(0.1, 0.9, k), 5, 0.5), gradx.tree.cast(PARAMS, jnp.bfloat16)
    stored = pickle.dumps(steps(tx, params, tx.init(params), range(pause)))
    chex.assert_trees_all_equal(
        steps(*pickle.loads(stored), range(pause, 12)), steps(tx, params, tx.init(params), range(12))
    )


@seeded
@given(rates, sequences, arrays(np.float32, (12, 3)))
def test_frozen_leaves_never_change_and_never_matter(rate, grads, anything):
    tx = gradx.frozen(gradx.apply_if_finite(family(rate, 0.9, 2), 1), "b")
    calm, wild = run(tx, grads)[0], run(tx, grads | {"b": anything})[0]
    assert wild["b"].tobytes() == PARAMS["b"].tobytes()
    chex.assert_trees_all_equal(calm, wild)


@pytest.mark.parametrize("name", ["adamw", "rmsprop", "lion", "adadelta"])
@seeded
@given(order=st.permutations(range(5)), grads=sequences)
def test_the_layout_does_not_matter_to_an_elementwise_rule(name, order, grads):
    def flat(tree):
        return np.concatenate([tree["a"], tree["b"]], axis=-1)[..., order]

    tx = getattr(gradx, name)(0.1)
    assert_close(run(tx, flat(grads), flat(PARAMS))[0], flat(run(tx, grads)[0]))


# What each wrapper does to a literal optimizer, which is a function from a gradient and a param to a step.
def accumulating(step):
    held = []

    def accumulate(grad, param):
        held.append(grad)
        return step((held.pop() + held.pop()) / 2, param) if len(held) == 2 else 0 * param

    return accumulate


def finite_only(step):
    return lambda grad, param: step(grad, param) if np.isfinite(grad).all() else 0 * param


def but_every_third(step):
    calls = itertools.count()
    return lambda grad, param: step(grad, param) if next(calls) % 3 else 0 * param


def looking_ahead(step):
    calls, slow = itertools.count(1), PARAMS["b"].copy()

    def look(grad, param):
        fast = param + step(grad, param)
        if next(calls) % 3 == 0:
            slow[:] = fast = (slow + fast) / 2
        return fast - param

    return look


def literal_momentum():
    calls, velocity = itertools.count(), np.zeros(3)

    def step(grad, param):
        velocity[:] = 0.5 * velocity + grad
        return -(1 - next(calls) / 64) * velocity

    return step


def unchanged(step):
    return step


WRAPPERS = {
    "MultiSteps": (lambda tx: gradx.MultiSteps(tx, 2), accumulating),
    "apply_if_finite": (lambda tx: gradx.apply_if_finite(tx, 99), finite_only),
    "conditionally_mask": (
        lambda tx: gradx.conditionally_mask(tx, lambda count: count % 3 > 0),
        but_every_third,
    ),
    "lookahead": (lambda tx: gradx.lookahead(tx, 3, 0.5), looking_ahead),
    "frozen": (lambda tx: gradx.frozen(tx, "a"), unchanged),
    "partition": (lambda tx: gradx.partition({"a": gradx.sgd(0), "b": tx}, {"a": "a", "b": "b"}), unchanged),
    "averaged": (gradx.averaged, unchanged),
    "with_norms": (gradx.with_norms, unchanged),
    "inject_hyperparams": (
        lambda tx: gradx.inject_hyperparams(lambda k: gradx.chain(gradx.scale(k), tx))(1),
        unchanged,
    ),
}


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(WRAPPERS, repeat=2)))
def test_wrappers_nest_in_both_orders(outer, inner):
    grads = np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32)
    if "apply_if_finite" in (outer, inner):
        grads[4, 1] = np.nan
    (wrap_outer, literal_outer), (wrap_inner, literal_inner) = WRAPPERS[outer], WRAPPERS[inner]
    tx = wrap_outer(wrap_inner(gradx.sgd(gradx.linear_schedule(1, 0, 64), 0.5)))
    params, state, updates = scan(tx, PARAMS, {"a": np.zeros((24, 2), np.float32), "b": grads})
    literal, param = literal_outer(literal_inner(literal_momentum())), PARAMS["b"]
    for grad, update in zip(grads, np.asarray(updates["b"]), strict=True):
        expected = literal(grad, param)
        assert_close(update, expected, 1e-4, 1e-5)
        param = param + expected
    assert np.isfinite(gradx.eval_params(tx, state, params)["b"]).all()


@pytest.mark.thorough
def test_a_deep_nest_keeps_the_whole_contract():
    tx = gradx.adam(0.01)
    for name in ("lookahead", "MultiSteps", "averaged", "apply_if_finite"):
        tx = WRAPPERS[name][0](tx)
    check_transformation(tx)

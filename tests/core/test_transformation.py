"""A transformation as a value: a pair, a pytree, and something to inspect and change."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.helpers import assert_close, random_tree, scan

PARAMS = {"encoder": {"kernel": jnp.ones((3, 2)), "bias": jnp.ones(3)}, "head": jnp.ones(2)}
GROUPS = gradx.partition(
    {"body": gradx.adam(0.1), "top": gradx.sgd(0.2, 0.9)}, gradx.by_path({"head": "top"}, default="body")
)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_first_adam_step(self):
        init, update = gradx.chain(gradx.clip_by_global_norm(1.0), gradx.scale_by_adam(), gradx.scale(-0.25))
        updates, _ = self.variant(update)(PARAMS, self.variant(init)(PARAMS), PARAMS)
        assert_close(self.variant(gradx.apply_updates)(PARAMS, updates), gradx.tree.full_like(PARAMS, 0.75))


def test_leaves_are_the_hyperparameters_as_python_numbers():
    tx = gradx.sgd(jnp.float32(0.5), np.float64(0.25))
    assert [(type(leaf), leaf) for leaf in jax.tree.leaves(tx)] == [(float, 0.25), (float, 0.5)]
    assert isinstance(tx, gradx.GradientTransformationExtraArgs)


def test_one_compilation_for_all_values():
    traces = []

    @jax.jit
    def step(tx):
        traces.append(None)
        return tx.update(1.0, tx.init(1.0), 1.0)[0]

    rates = [1, 0.5, np.float32(0.25), jnp.array(2.0)]
    assert [step(gradx.sgd(gradx.linear_schedule(rate, 0, 5 * rate))) for rate in rates] == [
        -1,
        -0.5,
        -0.25,
        -2,
    ]
    assert len(traces) == 1


def test_a_batch_of_values_is_vmapped_over_and_compared():
    batch = gradx.sgd(jnp.array([0.5, 2.0]))
    assert jax.vmap(lambda tx: tx.update(1.0, tx.init(1.0))[0])(batch).tolist() == [-0.5, -2]
    assert batch == pickle.loads(pickle.dumps(batch)) != gradx.sgd(jnp.array([0.5, 3.0]))
    assert len({batch, gradx.sgd(jnp.array([0.5, 2.0])), gradx.sgd(0.5)}) == 2
    with pytest.raises(ValueError, match=r"learning_rate has shape \(2,\).*vmap"):
        batch.update(jnp.ones(2), batch.init(jnp.ones(2)))


@pytest.mark.parametrize("b2", [0.999, 0.999999, 1 - 1e-9])
def test_a_decay_near_one_keeps_its_digits_eagerly_and_compiled(b2):
    tx = gradx.scale_by_rms(b2, eps=0)
    state, grad = tx.init(1.0), jnp.float32(1)
    passed_in = jax.jit(lambda tx: tx.update(grad, state))(tx.as_argument())
    for update, _ in (tx.update(grad, state), jax.jit(tx.update)(grad, state), passed_in):
        assert update == pytest.approx((1 - b2) ** -0.5, rel=1e-6)
    assert jax.jit(lambda tx: tx.update(grad, tx.init(grad))[0])(gradx.adam(1, b2=b2)) == pytest.approx(-1)


def test_a_python_schedule_is_not_cached_by_eager_calls():
    rates = [0.5]
    tx = gradx.sgd(lambda count: rates[-1] if count < 5 else 0.0)
    state = tx.init(1.0)
    assert tx.update(1.0, state)[0] == -0.5
    rates.append(0.25)
    assert tx.update(1.0, state)[0] == -0.25


@pytest.mark.parametrize("state", [None, gradx.EmptyState(), optax.EmptyState(), ((), None)])
@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.clip_by_global_norm(1.0),
        lambda lib: lib.add_decayed_weights(0.5),
        lambda lib: lib.stateless(lambda updates, params: jax.tree.map(jnp.sin, updates)),
    ],
)
def test_a_stateless_stage_needs_no_state(make, state):
    updates, after = make(gradx).update(PARAMS, state, PARAMS)
    assert after is state
    assert_close(updates, make(optax).update(PARAMS, optax.EmptyState(), PARAMS)[0])


@pytest.mark.parametrize("tx", [gradx.adam(1), gradx.sgd(gradx.linear_schedule(1, 0, 9)), gradx.sgd(jnp.exp)])
def test_slots_and_schedules_do_need_the_state(tx):
    with pytest.raises(TypeError, match="must come from this optimizer's init"):
        tx.update(PARAMS, None, PARAMS)


def test_a_users_pair_chains_and_gets_extras_only_if_it_asks():
    def update(updates, state, params=None, *, gain, **_):
        return gradx.tree.scale(gain, updates), state + 1

    counted = gradx.GradientTransformationExtraArgs(lambda params: jnp.int32(0), update)
    plain = gradx.GradientTransformation(
        gradx.init_empty_state, lambda updates, state, params: (updates, state)
    )
    tx = gradx.chain(counted, plain, counted, gradx.sgd(1))
    updates, state = tx.update(1.0, tx.init(1.0), gain=3.0, unused="text")
    assert updates == -9 and list(state.stages.values()) == [1, 1]


def test_state_is_keyed_by_the_stateful_stages():
    tx = gradx.chain(
        optax.clip(1), gradx.trace(0.5), gradx.chain(gradx.adamw(0.1, mask="*bias"), gradx.trace(0.1))
    )
    state = tx.init(PARAMS)
    assert set(state.stages) == {"trace", "scale_by_adam", "trace_2"}
    assert jax.tree.structure(state.mu) == jax.tree.structure(PARAMS)
    with pytest.raises(TypeError, match=r"tree\.get"):
        state[0]
    with pytest.raises(AttributeError, match="2 of this state's stages"):
        state.trace  # noqa: B018


def test_replace_carries_on_from_the_same_state():
    params, grads = random_tree(0), random_tree(1, steps=4)
    first = gradx.sgd(0.1, 0.9)
    middle, state, _ = scan(first, params, grads)
    second = gradx.replace(first, learning_rate=0.01, momentum=0.5)
    jump = gradx.piecewise_constant_schedule
    whole = gradx.sgd(jump(0.1, {4: 0.1}), jump(0.9, {4: 0.5 / 0.9}))
    twice = jax.tree.map(lambda steps: np.concatenate([steps, steps]), grads)
    assert_close(scan(second, middle, grads, state)[0], scan(whole, params, twice)[0])
    assert gradx.hyperparams(first, state) == {"momentum": 0.9, "learning_rate": 0.1}


def test_shared_names_are_prefixed():
    state = GROUPS.init(PARAMS)
    values = jax.jit(gradx.hyperparams)(gradx.replace(GROUPS, **{"top/learning_rate": 0.5}), state)
    assert (values["body/learning_rate"], values["top/learning_rate"], values["top/momentum"]) == (
        0.1,
        0.5,
        0.9,
    )
    with pytest.raises(KeyError, match=r"ambiguous.*body/learning_rate.*top/learning_rate"):
        values["learning_rate"]
    with pytest.raises(ValueError, match="ambiguous"):
        gradx.replace(GROUPS, learning_rate=0.1)
    with pytest.raises(ValueError, match=r"no hyperparameter 'lr'.*b1"):
        gradx.replace(GROUPS, lr=0.1)


def test_one_optimizer_in_two_groups_is_changed_in_one():
    shared = gradx.sgd(0.1)
    tx = gradx.replace(gradx.partition({"a": shared, "b": shared}, ["a", "b"]), **{"a/learning_rate": 1})
    assert jax.tree.leaves(tx) == [1, 0.1]


def test_repr_shows_the_chain_and_its_values():
    assert (
        repr(gradx.chain(gradx.clip(2), gradx.scale(-0.5)))
        == "chain(clip(max_delta=2), scale(step_size=-0.5))"
    )
    assert "'top': chain(" in repr(GROUPS) and "momentum=0.9" in repr(GROUPS)


def step(tx, grads=PARAMS, params=PARAMS, state=None):
    return tx.update(grads, tx.init(PARAMS) if state is None else state, params)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gradx.sgd(0.1, momentum=1.5), ValueError, r"momentum must be in \[0, 1\], but is 1.5"),
        (lambda: gradx.adamw(0.1, weight_decay=-1), ValueError, "weight_decay must be in"),
        (lambda: gradx.adam(np.array([0.1, -0.2])), ValueError, "but is -0.2"),
        (lambda: gradx.replace(gradx.sgd(0.1, 0.5), momentum=2), ValueError, "momentum must be in"),
        (lambda: gradx.replace(gradx.sgd(0.1), learning_rate=-2), ValueError, "learning_rate must be in"),
        (lambda: gradx.MultiSteps(gradx.sgd(1), 2.5), ValueError, "whole number"),
        (lambda: gradx.adam("1e-3"), TypeError, "learning_rate must be a real number"),
        (lambda: gradx.adam(None), TypeError, "learning_rate must be a number"),
        (lambda: gradx.rprop(lambda count: 0.1), TypeError, "cannot be a schedule"),
        (lambda: gradx.chain(gradx.adam), TypeError, "Call it to make one"),
        (lambda: gradx.chain([gradx.adam(1), gradx.clip(1)]), TypeError, "its own argument"),
        (lambda: step(gradx.adam(1), {"encoder": PARAMS["encoder"]}), ValueError, "nothing for 'head'"),
        (lambda: step(gradx.adam(1), PARAMS | {"tail": 1.0}), ValueError, "'tail', which the params lack"),
        (lambda: step(gradx.adam(1), PARAMS | {"encoder": 1.0}), ValueError, "encoder/bias"),
        (
            lambda: step(gradx.adam(1), PARAMS | {"head": jnp.ones((2, 1))}, None),
            ValueError,
            r"'head' has shape \(2, 1\)",
        ),
        (lambda: step(gradx.adam(1), PARAMS | {"head": jnp.ones(2) * 1j}), ValueError, "'head' is complex"),
        (lambda: step(gradx.adam(1), {"head": jnp.ones(2)}, None), ValueError, "another structure"),
        (lambda: step(gradx.adamw(1), params=None), ValueError, "add_decayed_weights needs the params"),
        (lambda: step(gradx.adam(1), state=PARAMS), TypeError, r"update\(grads, state, params\)"),
        (lambda: step(gradx.adam(1), state=gradx.yogi(1).init(PARAMS)), ValueError, "scale_by_yogi"),
        (lambda: step(gradx.polyak_sgd()), TypeError, "needs 'value'"),
        (
            lambda: gradx.apply_updates(PARAMS, PARAMS | {"head": jnp.ones((2, 1))}),
            ValueError,
            "update at 'head'",
        ),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_one_of_the_two_functions_can_be_replaced():
    tx = gradx.sgd(0.5, momentum=0.9)
    doubled = tx._replace(update=lambda grads, state, params=None: tx.update(2 * grads, state, params))
    assert doubled.update(jnp.ones(()), doubled.init(1.0))[0] == -1
    assert (doubled[0], tx[-1]) == (tx.init, tx.update)

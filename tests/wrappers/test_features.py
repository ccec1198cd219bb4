"""What the wrappers offer beyond Optax's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.helpers import OPTAX_OPTIMIZERS, assert_close, random_tree, scan, updates_for

ONE = np.float32(1)
MODEL = {"embed": ONE, "blocks": [{"w": ONE, "bias": ONE}, {"w": ONE, "bias": ONE}], "head": ONE}


def one_update(tx, params=MODEL):
    return tx.update(params, tx.init(params), params)[0]


def test_weights_give_the_true_mean_of_unequal_microbatches():
    examples, tx = np.arange(6, dtype=np.float32), gradx.MultiSteps(gradx.sgd(1), 3)
    state = tx.init(ONE)
    # An empty microbatch has a NaN mean, and no weight.
    for mean, weight in [(examples[:5].mean(), 5), (np.float32("nan"), 0), (examples[5], 1)]:
        assert not tx.has_updated(state)
        updates, state = tx.update(mean, state, ONE, weight=weight)
    assert tx.has_updated(state) and updates == pytest.approx(-examples.mean())
    with pytest.raises(ValueError, match="weight must be in"):
        tx.update(ONE, state, ONE, weight=-1)


def test_nested_accumulators_keep_the_weights():
    tx = gradx.MultiSteps(gradx.MultiSteps(gradx.sgd(1), 2), 2)
    state = tx.init(ONE)
    for grad, weight in [(1.0, 1), (2.0, 1), (3.0, 5), (4.0, 3)]:
        updates, state = tx.update(grad, state, ONE, weight=weight)
    assert updates == pytest.approx(-3.0)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: gradx.apply_if_finite(gradx.with_norms(tx), 3),
        lambda tx: gradx.partition({"all": tx}, "all"),
        lambda tx: gradx.inject_hyperparams(lambda: tx)(),
    ],
)
def test_a_nested_accumulator_checks_its_weight(wrap):
    tx = wrap(gradx.MultiSteps(gradx.sgd(1), 2))
    with pytest.raises(ValueError, match="weight must be in"):
        tx.update(ONE, tx.init(ONE), ONE, weight=-1.0)


def test_lowering_k_in_mid_cycle_steps_at_the_next_call():
    tx = gradx.MultiSteps(gradx.sgd(1), 8)
    state = scan(tx, ONE, jnp.ones(5))[1]
    assert gradx.replace(tx, every_k_schedule=2).update(ONE, state, ONE)[0] == pytest.approx(-1)


def test_apply_every_recovers_from_a_nan():
    assert_close(updates_for(gradx.apply_every(2), [np.nan, 1, 1, 1])[[0, 2, 3]], np.array([0, 0, 2]))


def test_each_clock_counts_its_own_steps():
    tx = gradx.MultiSteps(gradx.sgd(gradx.linear_schedule(1, 0, 10)), 3)
    state = scan(tx, ONE, jnp.ones(7))[1]
    assert (gradx.tree.get(state, "count"), state.inner_opt_state.count, state.gradient_step) == (7, 2, 2)
    assert gradx.hyperparams(tx, state)["learning_rate"] == pytest.approx(0.8)


def test_group_rates():
    tx = gradx.chain(gradx.sgd(1), gradx.scale_by_path({"*/bias": 2, "blocks/*": 0.5}))
    assert one_update(tx) == {"embed": -1, "blocks": [{"w": -0.5, "bias": -2}] * 2, "head": -1}
    assert one_update(gradx.replace(tx, **{"blocks/*": 0.25}))["blocks"][0]["w"] == -0.25


def test_layerwise_decay():
    tx = gradx.chain(gradx.sgd(1), gradx.layerwise_decay(0.5, ["embed", "blocks/0/*", "blocks/1/*"]))
    blocks = [{"w": -0.25, "bias": -0.25}, {"w": -0.5, "bias": -0.5}]
    assert_close(one_update(tx), {"embed": -0.125, "blocks": blocks, "head": -1})


@pytest.mark.cpu_only
def test_norms_for_logging_share_the_clips_pass():
    params, tx = random_tree(0), gradx.with_norms(gradx.chain(gradx.clip_by_global_norm(2), gradx.sgd(0.25)))
    _, state = tx.update(params, tx.init(params))
    assert_close((state.grad_norm, state.update_norm), (optax.tree.norm(params), 0.5))
    program = jax.jit(tx.update).lower(params, state).compile().as_text()
    assert program.count(" while(") == 2


@pytest.mark.parametrize(("decay", "start"), [(0.5, 0), (1.0, 0), (1.0, 2), (0.0, 0)])
def test_averaged_weights(decay, start):
    tx = gradx.averaged(gradx.sgd(1), decay, start)
    params, state, updates = scan(tx, ONE, jnp.arange(5.0))
    path, weights = 1 + np.cumsum(updates)[start:], decay ** np.arange(5 - start)[::-1]
    assert params == -9
    assert_close(gradx.eval_params(tx, state, params), np.average(path, weights=weights))


def test_eval_params_is_params_for_other_optimizers():
    for tx in (gradx.adam(0.1), optax.adam(0.1)):
        assert gradx.eval_params(tx, tx.init(MODEL), MODEL) is MODEL


def test_named_chain_state_is_found_by_name():
    tx = gradx.named_chain(("clip", gradx.clip(1)), ("main", gradx.adam(0.1)))
    assert scan(tx, ONE, jnp.ones(1))[1]["main"].mu == pytest.approx(0.1)


class TestInjectHyperparams:
    inject = staticmethod(gradx.inject_hyperparams(gradx.sgd))

    @pytest.mark.parametrize("compile", [jax.jit, lambda f: f])
    @pytest.mark.parametrize(
        ("wrap", "find"),
        [
            (lambda tx: tx, lambda state: state),
            (lambda tx: gradx.chain(gradx.clip(5), tx), lambda state: state[1]),
            (lambda tx: gradx.chain(gradx.ema(0), gradx.clip(5), tx), lambda state: state[-1]),
            (lambda tx: gradx.apply_if_finite(tx, 3), lambda state: state.inner_state),
            (
                lambda tx: gradx.MultiSteps(gradx.chain(gradx.clip(5), tx), 1),
                lambda state: state.inner_opt_state[1],
            ),
            (lambda tx: gradx.partition({"a": tx}, "a"), lambda state: state.inner_states["a"].inner_state),
        ],
    )
    def test_reading_and_assigning(self, wrap, find, compile):
        tx = wrap(self.inject(learning_rate=0.5))
        update = compile(tx.update)
        _, state = update(ONE, tx.init(ONE), ONE)
        assert find(state).hyperparams["learning_rate"] == 0.5
        find(state).hyperparams["learning_rate"] = 0.25
        updates, state = update(ONE, state, ONE)
        assert updates == -0.25 == -gradx.hyperparams(tx, state)["learning_rate"]

    def test_other_ways_to_change_it(self):
        tx = self.inject(0.5)
        state = tx.init(ONE)
        assert tx.update(ONE, gradx.tree.set(state, learning_rate=2.0))[0] == -2
        assert tx.update(ONE, state._replace(hyperparams={"learning_rate": 3.0}))[0] == -3
        assert gradx.replace(tx, learning_rate=4).update(ONE, state)[0] == -4

    def test_a_schedule_shows_the_value_last_used(self):
        state = scan(self.inject(lambda count: 1 / (count + 1)), ONE, jnp.ones(4))[1]
        assert state.hyperparams["learning_rate"] == 0.25

    @pytest.mark.parametrize(
        ("name", "value", "message"), [("lr", 0.1, "would ignore"), ("learning_rate", -1.0, "must be in")]
    )
    @pytest.mark.parametrize("nested", [False, True])
    def test_a_bad_assignment_is_refused(self, name, value, message, nested):
        tx = gradx.apply_if_finite(self.inject(0.5), 3) if nested else self.inject(0.5)
        state = tx.init(ONE)
        (state.inner_state if nested else state).hyperparams[name] = value
        with pytest.raises(ValueError, match=message):
            tx.update(ONE, state)

    @pytest.mark.parametrize("name", OPTAX_OPTIMIZERS)
    def test_every_optimizer_takes_it_without_static_args(self, name):
        tx = gradx.inject_hyperparams(getattr(gradx, name))(0.1)
        state = jax.eval_shape(tx.init, MODEL)
        assert jax.eval_shape(lambda state: tx.update(MODEL, state, MODEL, value=1.0)[1], state) == state

    def test_a_users_factory_with_a_count(self):
        def factory(learning_rate, k, names):
            return gradx.MultiSteps(gradx.adamw(learning_rate, mask=names), k)

        tx = gradx.inject_hyperparams(factory)(0.5, 1, ["head"])
        assert one_update(tx)["embed"] == pytest.approx(-0.5)

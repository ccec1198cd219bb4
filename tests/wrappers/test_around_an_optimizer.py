"""Loss scaling, projected and proximal steps, and choosing what to train."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import lsq_linear
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso

import gradx
from gradx.projections import projection_box, projection_l2_ball
from tests.helpers import assert_close, import_nnx, scan
from tests.training.problems import DATA, PARAMS, X, Y, assert_same, descend, loss

FEATURES, TARGETS = load_diabetes(return_X_y=True)
DIABETES = (FEATURES * len(FEATURES) ** 0.5).astype(np.float32), (TARGETS / 100).astype(np.float32)
ZEROS = {"w": np.zeros(10, np.float32), "b": np.float32(0)}


def half_loss(params, batch):
    return loss(params, batch) / 2


def test_the_scale_follows_its_rule_and_a_skipped_step_changes_nothing():
    tx = gradx.loss_scaled(gradx.sgd(1.0, 0.5), 8.0, growth_interval=2, min_scale=2.0)
    state, scales, steps = tx.init(0.0), [], []
    for grad in [1, 1, np.inf, 1, np.nan, np.inf, np.inf]:
        scales.append(float(state.loss_scale))
        update, state = tx.update(grad * state.loss_scale, state)
        steps.append(float(update))
    assert scales == [8, 8, 16, 8, 8, 4, 2]
    assert steps == [-1, -1.5, 0, -1.75, 0, 0, -np.inf]


def tiny_in_float16(params, batch):
    narrow = gradx.tree.cast((params, batch), jnp.float16)
    return 1e-8 * loss(*narrow).astype(jnp.float32)


def test_the_drivers_scale_the_loss_so_that_tiny_gradients_survive():
    expected = descend(PARAMS, [DATA] * 30, 0.1)
    assert not gradx.fit(tiny_in_float16, PARAMS, gradx.sgd(1e7), DATA, 30).params["w"].any()
    run = gradx.fit(tiny_in_float16, PARAMS, gradx.loss_scaled(gradx.sgd(1e7), 2.0**22), DATA, 30)
    assert_close((run.params, run.losses * 1e8), expected, 1e-2, 1e-2)

    def optimizer(initial_scale):
        return gradx.loss_scaled(gradx.sgd(1e7), initial_scale)

    result = gradx.sweep(
        tiny_in_float16, PARAMS, optimizer, DATA, gradx.grid(initial_scale=[1.0, 2.0**22]), 30
    )
    assert_close(result.best.params, run.params, 1e-3, 1e-3)


def test_an_overflow_backs_off_and_a_lasting_nan_ends_the_run():
    tx = gradx.loss_scaled(gradx.sgd(1e7), 2.0**45)
    run = gradx.fit(tiny_in_float16, PARAMS, tx, DATA, 60)
    assert run.status == "finished" and run.metrics["loss_scale"][-1] < 2**43
    assert_close(run.params, descend(PARAMS, [DATA] * 50, 0.1)[0], 1e-2, 1e-2)
    with pytest.warns(RuntimeWarning, match="diverged at step 53.*nan in row 0"):
        gradx.fit(tiny_in_float16, PARAMS, tx, (DATA[0], np.r_[np.nan, DATA[1][1:]]), 60)


def test_nothing_may_see_the_scaled_gradient():
    with pytest.raises(TypeError, match="loss_scaled must be outermost"):
        gradx.chain(gradx.clip_by_global_norm(1.0), gradx.loss_scaled(gradx.sgd(0.1))).init(PARAMS)


@pytest.mark.parametrize(
    "tx",
    [gradx.sgd(0.2), optax.sgd(0.1, momentum=0.9), gradx.adam(gradx.cosine_decay_schedule(0.05, 1500))],
    ids=["sgd", "momentum", "adam"],
)
def test_the_lasso_is_scikit_learn_s_under_any_optimizer(tx):
    def optimizer(alpha):
        return gradx.proximal_l1(tx, alpha, mask="w")

    def end(alpha):
        return gradx.fit(half_loss, ZEROS, optimizer(alpha), DIABETES, 1500).params

    alphas = np.array([0.005, 0.02, 0.2], np.float32)
    found = jax.jit(jax.vmap(end))(alphas)
    for alpha, w, b in zip(alphas, found["w"], found["b"], strict=True):
        lasso = Lasso(float(alpha), tol=1e-10, max_iter=10**5).fit(*map(np.float64, DIABETES))
        assert_close((w, b), (lasso.coef_, lasso.intercept_), 0, 2e-4)
        assert ((w == 0) == (lasso.coef_ == 0)).all() and (w == 0).any()


def test_a_step_of_sgd_is_the_soft_threshold_until_it_changes_sign():
    params, grads = np.random.default_rng(0).normal(size=(2, 200)).astype(np.float32)
    params[:50] = 0
    moved = params - 0.5 * grads
    soft = np.sign(moved) * np.maximum(abs(moved) - 0.5 * 0.4, 0)
    end = scan(gradx.proximal_l1(gradx.sgd(0.5), 0.4), params, grads[None])[0]
    assert_close(end, np.where(soft * params < 0, 0, soft))
    assert_same(
        *(scan(tx, params, grads[None])[0] for tx in (gradx.proximal_l1(gradx.sgd(0.5), 0), gradx.sgd(0.5)))
    )


def test_bfloat16_params_reach_exact_zeros():
    params = jnp.array([0.3, -1.0, 2.0], jnp.bfloat16)
    assert not scan(gradx.proximal_l1(gradx.sgd(0.1), 0.7), params, jnp.zeros((40, 3), jnp.bfloat16))[0].any()


@pytest.mark.parametrize("optimizer", [gradx.sgd, gradx.adam])
def test_a_sweep_within_a_box_finds_the_bounded_least_squares(optimizer):
    def bounded(high):
        tx = optimizer(gradx.cosine_decay_schedule(0.2, 500))
        return gradx.projected(tx, lambda params: projection_box(params, 0.0, high), mask="w")

    result = gradx.sweep(half_loss, ZEROS, bounded, DIABETES, gradx.grid(high=[0.1, 0.2]), 500)
    exact = lsq_linear(*map(np.float64, DIABETES), bounds=(0, 0.2), method="bvls").x
    assert_close(result.best.params, {"w": exact, "b": DIABETES[1].mean()}, 0, 2e-4)


def test_rounding_never_takes_a_step_past_a_bound():
    params = np.random.default_rng(0).uniform(-1e3, 0.1, 5000).astype(np.float32)
    tx = gradx.projected(gradx.sgd(1.0), lambda params: projection_box(params, -1e3, 0.1))
    end = jax.jit(functools.partial(scan, tx))(params, np.full((1, 5000), -1e4, np.float32))[0]
    assert 0.099 < end.min() <= end.max() <= np.float32(0.1)


def test_frozen_leaves_take_no_part_and_the_weights_to_use_are_feasible():
    tx = gradx.projected(gradx.frozen(gradx.averaged(gradx.sgd(0.5), 0.5), "b"), projection_l2_ball)
    run = gradx.fit(loss, PARAMS | {"b": 7.0}, tx, DATA, 30)
    for params in (run.params, run.eval_params):
        assert params["b"] == 7 and 0.9 < np.linalg.norm(params["w"]) <= 1 + 1e-6


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gradx.projected(gradx.scale_by_adam(), abs), "around the whole optimizer"),
        (lambda: gradx.projected(gradx.sgd(0.1), 2.0), "must be a function"),
        (lambda: gradx.projected(gradx.sgd(0.1), lambda params: {"w": params["w"]}), "nothing for 'b'"),
        (lambda: gradx.proximal_l1(gradx.lbfgs(), 0.1), "would not see the penalty"),
        (lambda: gradx.proximal_l1(gradx.MultiSteps(gradx.sgd(0.1), 2), 0.1), "inside MultiSteps"),
        (
            lambda: gradx.proximal_l1(gradx.conventions.pytorch.sgd(0.1, maximize=True), 0.1),
            "Negate the loss",
        ),
        (lambda: gradx.loss_scaled(gradx.sgd(0.1), 1.0, min_scale=2.0), "at least min_scale"),
    ],
)
def test_what_cannot_be_right_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gradx.fit(loss, PARAMS, make(), DATA, 1)


def test_train_only_and_all_but():
    params = PARAMS | {"b": 1.0}
    only = gradx.fit(loss, params, gradx.train_only(gradx.adamw(0.1), "w"), DATA, 3)
    assert_same(only.params, gradx.fit(loss, params, gradx.frozen(gradx.adamw(0.1), "b"), DATA, 3).params)
    assert only.params["b"] == 1 and only.state.opt_state.mu["b"] is None
    decay = gradx.add_decayed_weights(0.5, mask=gradx.all_but("w"))
    assert decay.update({"w": 0.0, "b": 0.0}, decay.init(ones := {"w": 1.0, "b": 1.0}), ones)[0] == {
        "w": 0,
        "b": 0.5,
    }


def lora_model():
    nnx = import_nnx()
    return nnx.Sequential(
        nnx.LoRALinear(3, 4, lora_rank=2, rngs=nnx.Rngs(0)), nnx.Linear(4, 1, rngs=nnx.Rngs(1))
    )


def lora_loss(model, batch):
    return jnp.mean((model(batch[0])[:, 0] - batch[1]) ** 2)


def test_nnx_filters_choose_what_nnx_s_own_wrt_does():
    nnx = import_nnx()

    def by_nnx(tx, wrt):
        optimizer = nnx.Optimizer(model := lora_model(), tx, wrt=wrt)
        gradient = nnx.grad(lora_loss, argnums=nnx.DiffState(0, wrt))
        step = nnx.jit(lambda model, optimizer: optimizer.update(model, gradient(model, (X, Y))))
        for _ in range(3):
            step(model, optimizer)
        return jax.tree.leaves(model)

    chosen = [nnx.LoRAParam, nnx.All(nnx.PathContains(1), nnx.PathContains("bias"))]
    expected = by_nnx(optax.adamw(0.1), nnx.Any(*chosen))
    assert_close(by_nnx(gradx.train_only(gradx.adamw(0.1), chosen), nnx.Param), expected, 1e-4)
    run = gradx.fit(lora_loss, lora_model(), gradx.frozen(gradx.adamw(0.1), nnx.Not(chosen)), (X, Y), 3)
    assert_close(jax.tree.leaves(run.params), expected, 1e-4)
    with pytest.raises(TypeError, match="these params have none"):
        gradx.train_only(gradx.sgd(0.1), nnx.LoRAParam).init(PARAMS)
    with pytest.raises(ValueError, match="BatchStat matches no leaf"):
        gradx.fit(lora_loss, lora_model(), gradx.frozen(gradx.sgd(0.1), nnx.BatchStat), DATA, 1)

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.core import norms
from tests.helpers import OPTAX_OPTIMIZERS, assert_close, scan, updates_for

bf16 = jnp.bfloat16


@pytest.mark.parametrize("apply", [gradx.apply_updates, optax.apply_updates, eqx.apply_updates])
@pytest.mark.parametrize(
    ("dtype", "start", "rate"), [(bf16, 1, 1e-5), (jnp.float16, 1, 1e-5), (jnp.float16, 2**-15, 1e-9)]
)
def test_many_tiny_steps_add_up_whoever_applies_them(apply, dtype, start, rate):
    end = scan(gradx.sgd(rate), jnp.array(start, dtype), jnp.ones(20_000, dtype), apply=apply)[0]
    assert end == jnp.array(start - 20_000 * rate, dtype)


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: gradx.chain(gradx.scale_by_adam(), gradx.scale(-rate)),
        lambda rate: gradx.chain(gradx.scale_by_schedule(lambda count: -rate)),
        lambda rate: gradx.chain(gradx.sgd(2 * rate), optax.scale(0.5)),
        lambda rate: optax.chain(gradx.clip(2), gradx.scale_by_adam(), gradx.sgd(rate)),
    ],
)
def test_the_carry_is_applied_once_whether_or_not_the_rate_is_traced(make):
    def end(rate):
        return scan(make(rate), bf16(1), jnp.ones(500, bf16))[0]

    assert end(1e-3) == jax.jit(end)(1e-3) == 0.5


def test_a_bare_direction_has_no_carry():
    assert gradx.scale_by_adam().init(bf16(1)).carry is None
    assert_close(updates_for(gradx.clip(1), [1e-3] * 9, bf16), float(bf16(1e-3)), 0, 0)


@pytest.mark.parametrize("dtype", [bf16, jnp.float16])
def test_a_skipped_step_changes_no_bit(dtype):
    start, grads = np.random.default_rng(0).normal(size=5000).astype(dtype), np.ones((9, 5000), dtype)
    updates = scan(gradx.MultiSteps(gradx.sgd(1e-3), 2), start, grads)[2]
    assert not updates[::2].any() and updates[1::2].all()


def test_the_carry_follows_params_that_the_caller_sets():
    tx = gradx.sgd(1e-3)
    state = scan(tx, bf16(100), jnp.ones(200, bf16))[1]
    assert scan(tx, bf16(1), jnp.ones(500, bf16), state)[0] == 0.5


@pytest.mark.parametrize(("first", "later"), [(bf16, jnp.float32), (jnp.float32, bf16)])
def test_casting_params_after_init_is_refused(first, later):
    tx = gradx.sgd(1e-3)
    with pytest.raises(ValueError, match="Cast the params before calling init"):
        tx.update(later(1), tx.init(first(1)), later(1))


def test_without_params():
    tx = gradx.adam(1e-3)
    assert tx.update(jnp.float16(1), tx.init(1.0))[0].dtype == jnp.float32
    with pytest.raises(ValueError, match=r"16-bit.*update\(grads, state, params\)"):
        tx.update(bf16(1), tx.init(bf16(1)))


@pytest.mark.parametrize("size", [1e-37, 1e-30, 1e-20, 1e-11, 1, 1e18, 1e19, 1e30, 1e36])
def test_norms_are_accurate_over_the_whole_range(size, platform):
    values = np.float32(size * np.random.default_rng(0).uniform(1, 2, size=(3, 500)))
    exact = np.linalg.norm(np.float64(values))
    assert_close((gradx.tree.norm(list(values)), norms.norm(jnp.asarray(values))), (exact, exact), 1e-6, 0)
    constants = jax.jit(lambda: (gradx.tree.norm(values), norms.norm(jnp.asarray(values))))()
    assert_close(constants, (exact, exact), 1e-6, 0)
    assert_close(np.array(jax.grad(gradx.tree.norm)(list(values))), values / exact)


def test_norms_under_vmap_rescale_only_the_lanes_that_need_it(platform):
    sizes = np.array([0, 1e-30, 1, 1e30, np.inf, np.nan], np.float32)
    np.testing.assert_allclose(jax.vmap(gradx.tree.norm)([3 * sizes, 4 * sizes]), 5 * sizes, rtol=1e-6)


@pytest.mark.parametrize("name", sorted(set(OPTAX_OPTIMIZERS) - {"polyak_sgd"}))
def test_huge_gradients_still_descend_and_nan_is_never_hidden(name):
    tx, params = getattr(gradx, name)(0.1), jnp.ones((2, 2))
    first = jax.jit(lambda grads: tx.update(grads, tx.init(params), params)[0])
    direction = np.array([[1, -2], [-3, 1]], np.float32)
    assert (np.sign(first(1e30 * direction)) == -np.sign(direction)).all()
    assert np.isnan(first(np.nan * direction)).all()


@pytest.mark.parametrize("name", sorted(set(OPTAX_OPTIMIZERS) - {"rprop", "noisy_sgd"}))
def test_turning_a_complex_problem_turns_its_solution(name, x64):
    real, imaginary = np.random.default_rng(0).normal(size=(2, 9, 3))
    start, grads = real[0] + 1j * imaginary[0], real[1:] + 1j * imaginary[1:]
    run = jax.jit(
        lambda turn: scan(getattr(gradx, name)(0.1), turn * start, turn * grads, value=1.0)[0] / turn
    )
    assert_close(run(np.exp(0.7j)), run(np.complex128(1)), 1e-9)


@pytest.mark.parametrize("b2", [0.9, 0.999, 0.99999])
def test_radam_in_float32_follows_float64(b2):
    grads = np.random.default_rng(0).normal(size=300)
    with jax.enable_x64():
        exact = updates_for(optax.radam(1, b2=b2, threshold=4.5), grads, jnp.float64)
    assert_close(updates_for(gradx.radam(1, b2=b2, threshold=4.5), grads), exact, 1e-4)


def test_centred_rmsprop_survives_a_constant_gradient():
    assert np.isfinite(
        updates_for(gradx.rmsprop(0.1, centered=True), np.full((400, 7), np.arange(1, 8) * 1.7))
    ).all()


def test_zero_eps_and_zero_gradients_give_no_step():
    for tx in (gradx.adam(1, eps=0), gradx.rmsprop(1, eps=0), gradx.adagrad(1, 0, 0), gradx.adamax(1, eps=0)):
        assert updates_for(tx, [0, 0]).tolist() == [0, 0]


def test_a_rule_without_slots_may_square_its_gradient():
    class softsign(gradx.Elementwise):
        squares_gradient = True

        def emit(self, grad, slots, at):
            return grad / jnp.sqrt(1 + grad**2)

    tx, grad = softsign(), jnp.array([-1e30, 0.75])
    np.testing.assert_allclose(tx.update(grad, tx.init(grad))[0], [-1, 0.6], rtol=1e-6)

import jax
import jax.numpy as jnp
import optax
import pytest

import gradx
from gradx.testing import check_transformation


def pair(update, init=gradx.init_empty_state):
    return gradx.GradientTransformation(init, lambda grads, state, params=None: update(grads, state))


def stateless(function):
    return pair(lambda grads, state: (jax.tree.map(function, grads), state))


def stuck_after_nan(grads, total):
    total = total + gradx.tree.sum(grads)
    return jax.tree.map(lambda grad: jnp.where(jnp.isfinite(total), grad, 0), grads), total


@jax.custom_batching.custom_vmap
def leaks_between_lanes(grad):
    return grad


leaks_between_lanes.def_vmap(lambda size, batched, grads: (jnp.broadcast_to(grads[0], grads.shape), True))


class reads_the_first_lane(gradx.Elementwise):
    gain: gradx.Hyper = gradx.hyper(2.0)

    def emit(self, grad, slots, at):
        return grad * leaks_between_lanes(self.gain)


def test_a_sound_pair_passes():
    check_transformation(stateless(lambda grad: -0.1 * grad))


@pytest.mark.parametrize(
    ("check", "tx"),
    [
        ("magnitudes", stateless(lambda grad: grad / jnp.abs(grad))),
        ("magnitudes", optax.scale_by_adam()),
        ("types", pair(lambda grads, count: (grads, count + 0.5), lambda params: jnp.int32(0))),
        ("non_finite", pair(stuck_after_nan, lambda params: jnp.float32(0))),
        ("complex", stateless(jnp.real)),
        ("complex", stateless(jnp.zeros_like)),
        ("complex", stateless(lambda grad: 0 * grad if jnp.iscomplexobj(grad) and grad.ndim == 1 else grad)),
        ("vmap", stateless(leaks_between_lanes)),
        ("vmap", reads_the_first_lane()),
        ("jit", stateless(lambda grad: grad if grad.sum() > 0 else -grad)),
        ("differentiation", stateless(lambda grad: jnp.sqrt(grad**2))),
        ("odd_leaves", stateless(lambda grad: grad - grad.max())),
    ],
)
def test_each_kind_of_fault_is_named(check, tx):
    with pytest.raises(AssertionError, match=f"- {check}: ") as caught:
        check_transformation(tx, only=check)
    if check in ("complex", "vmap"):  # The check's own verdict, and not some error on the way to it.
        assert isinstance(caught.value.__cause__, AssertionError)


def test_an_unknown_check_is_refused():
    with pytest.raises(ValueError, match="bfloat16"):
        check_transformation(gradx.sgd(0.1), skip=["bf16"])

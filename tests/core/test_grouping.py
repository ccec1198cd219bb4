"""Small leaves are reduced together. That must change no number, and programs must grow linearly with the tree."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.core.grouping import LARGE
from tests.helpers import assert_close, random_tree, scan

SHAPES = {
    f"{name}{index}": shape for name, shape in {"w": (3, 4), "b": (4,), "s": ()}.items() for index in range(8)
}


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.lamb(0.1),
        lambda lib: lib.adafactor(0.1, 2),
        lambda lib: lib.novograd(0.1),
        lambda lib: lib.chain(lib.zero_nans(), lib.adaptive_grad_clip(0.1), lib.clip_by_global_norm(0.5)),
        lambda lib: lib.apply_if_finite(lib.novograd(0.1), 3),
    ],
)
def test_leaves_of_one_shape_keep_their_own_norms(make):
    sizes = dict(zip(SHAPES, np.geomspace(0.01, 100, len(SHAPES), dtype=np.float32), strict=True))
    params, grads = (
        gradx.tree.mul(random_tree(seed, SHAPES, steps), sizes) for seed, steps in [(0, None), (1, 4)]
    )
    grads["b3"][2, 1] = np.nan if "finite" in repr(make(gradx)) else 0
    assert_close(*(scan(make(lib), params, grads)[2] for lib in (gradx, optax)), rtol=1e-4)


def test_a_nan_stays_in_its_own_leaf():
    params, grads = random_tree(0, SHAPES), random_tree(1, SHAPES, steps=1)
    grads["w2"][0, 0, 0] = np.nan
    after = scan(gradx.lamb(0.1), params, grads)[0]
    assert [name for name, leaf in after.items() if np.isnan(leaf).any()] == ["w2"]


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.chain(lib.clip_by_block_rms(0.7), lib.scale_by_trust_ratio(0.5, 0.3, 20.0)),
        lambda lib: lib.lars(0.1, 0.2),
    ],
)
def test_large_leaves_are_scaled_one_after_another_each_by_its_own_factor(make):
    shapes = {"a": (LARGE,), "b": (2, LARGE), "c": (LARGE - 1,), "d": (LARGE,), "e": (LARGE,), "f": (LARGE,)}
    sizes = dict(zip(shapes, np.float32([0.1, 10, 1, 0, 3, 0.5]), strict=True))
    params, grads = random_tree(0, shapes), gradx.tree.mul(random_tree(1, shapes, steps=2), sizes)
    params["e"][:], grads["f"][:, ::2] = 0, 0
    assert_close(*(scan(make(lib), params, grads)[2] for lib in (gradx, optax)), rtol=1e-4, atol=1e-9)


def kernels_reading_every_leaf(tx):
    """This reads XLA's text. If that changes, the test of a repeated sum fails."""
    params = [jax.ShapeDtypeStruct((128, 128), jnp.float32)] * 24
    program = jax.jit(tx.update).lower(params, jax.eval_shape(tx.init, params), params).compile().as_text()
    return sum(" fusion(" in line and line.count("%") > 24 for line in program.splitlines())


def by_inner_product(updates, params):
    return gradx.tree.scale(gradx.tree.vdot(updates, params), updates)


@pytest.mark.parametrize(
    "tx",
    [
        gradx.apply_if_finite(gradx.sgd(0.1), 3),
        gradx.MultiSteps(gradx.sgd(0.1), 2, should_skip_update_fn=gradx.skip_not_finite),
        gradx.clip_by_global_norm(1.0),
        gradx.prodigy(),
        gradx.stateless(by_inner_product),
    ],
)
def test_a_sum_over_the_leaves_is_not_repeated_for_each_leaf(tx):
    assert kernels_reading_every_leaf(tx) < 6


def test_a_repeated_sum_would_be_noticed():
    def by_plain_sum(updates, params):
        return gradx.tree.scale(sum(jnp.sum(update) for update in updates), updates)

    assert kernels_reading_every_leaf(gradx.stateless(by_plain_sum)) >= 6

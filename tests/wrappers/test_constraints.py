"""Which optimizers a constraint takes, how it finds out, and that the orders which its errors name do work."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import brentq, nnls
from sklearn.linear_model import Lasso

import gradx
from gradx.conventions import textbook
from gradx.core.dependence import is_entrywise
from gradx.projections import projection_box, projection_l2_ball, projection_non_negative, projection_simplex
from tests.helpers import assert_close

RNG = np.random.default_rng(1)
X = RNG.normal(size=(60, 8)) + 0.8 * RNG.normal(size=(60, 1))
Y = X @ (RNG.normal(size=(8, 6)) * (RNG.random((8, 6)) < 0.6)) + 0.3 * RNG.normal(size=(60, 6))
PARAMS = {"bias": np.ones(6, np.float32), "kernel": np.full((8, 6), 0.1, np.float32)}
STEPS, RADIUS = 6000, 1.5


def solve(tx, **options):
    def loss(kernel, batch):
        return jnp.sum(jnp.mean((batch[0] @ kernel - batch[1]) ** 2, axis=0)) / 2

    return gradx.fit(loss, PARAMS["kernel"], tx, (np.float32(X), np.float32(Y)), STEPS, **options).eval_params


def decaying(rate):
    return gradx.cosine_decay_schedule(rate, STEPS)


def nonnegative(tx, **options):
    return gradx.projected(tx, projection_non_negative, **options)


@pytest.mark.parametrize(
    ("tx", "remedy"),
    [
        (gradx.schedule_free_adamw(0.1), "inside schedule_free"),
        (textbook.nesterov(0.1, 0.9), "nesterov=True"),
        (gradx.mechanize(gradx.adam(1.0)), "such as sgd or adam"),
        (
            gradx.apply_if_finite(gradx.inject_hyperparams(gradx.schedule_free_sgd)(0.1), 2),
            "inside schedule_free",
        ),
        (gradx.lbfgs(), "bounds="),
        (gradx.muon(0.1), "partition or mask="),
    ],
)
def test_a_declared_conflict_is_refused_when_it_is_built(tx, remedy):
    with pytest.raises(ValueError, match=remedy):
        nonnegative(tx)
    with pytest.raises(ValueError, match=remedy):
        gradx.chain(tx, gradx.keep_params_nonnegative())


@pytest.mark.parametrize(
    "tx",
    [
        gradx.schedule_free(nonnegative(gradx.adamw(0.05, b1=0, weight_decay=0))),
        gradx.schedule_free(gradx.chain(gradx.sgd(0.1), gradx.keep_params_nonnegative())),
        nonnegative(gradx.sgd(0.05, 0.9, nesterov=True)),
    ],
)
def test_the_orders_that_work_solve_non_negative_least_squares(tx):
    assert_close(solve(tx), np.stack([nnls(X, y)[0] for y in Y.T], axis=1), 0, 2e-3)


@pytest.mark.parametrize(
    ("tx", "options"),
    [(gradx.rmsprop(decaying(0.02)), {}), (optax.adam(decaying(0.02)), {"batch_size": 10})],
)
def test_a_ball_gives_ridge_regression_under_a_method_that_scales_entries(tx, options):
    def ridge(penalty):
        return np.linalg.solve(X.T @ X + penalty * np.eye(8), X.T @ Y)

    exact = ridge(brentq(lambda penalty: np.linalg.norm(ridge(penalty)) - RADIUS, 0, 1e4))
    found = solve(gradx.projected(tx, lambda kernel: projection_l2_ball(kernel, RADIUS)), **options)
    assert_close(found, exact, 0, 5e-3)


@pytest.mark.parametrize(
    "tx", [gradx.muon(decaying(0.05), matrices="all"), gradx.lbfgs(0.3, linesearch=None)]
)
def test_the_lasso_is_found_by_methods_that_mix_entries(tx):
    exact = Lasso(0.2, fit_intercept=False, tol=1e-10, max_iter=10**5).fit(X, Y).coef_.T
    assert_close(solve(gradx.proximal_l1(tx, 0.2)), exact, 0, 1e-3)


def test_the_lasso_refuses_mixing_that_comes_before_it():
    with pytest.raises(ValueError, match="centralize, which mixes entries"):
        gradx.chain(gradx.centralize(), gradx.proximal_l1(gradx.sgd(0.1), 0.1))


def test_only_leaves_that_are_shared_count():
    muon, labels = gradx.muon(0.1, matrices="all"), {"bias": "bias", "kernel": "kernel"}
    nonnegative(muon, mask="bias").init(PARAMS)
    gradx.partition({"kernel": muon, "bias": nonnegative(gradx.adam(0.1))}, labels).init(PARAMS)
    with pytest.raises(ValueError, match="mixes entries"):
        nonnegative(muon, mask="kernel").init(PARAMS)


class Anchor(NamedTuple):
    point: Any


class pull_to_start(gradx.Elementwise):
    reads_params = True

    def init_slots(self, param):
        return Anchor(param)

    def emit(self, grad, slots, at):
        return grad + at.param - slots.point


class declared_pull_to_start(pull_to_start):
    traits = gradx.Traits(mixes_entries=False, keeps_iterate=False)


class reverse(gradx.PerLeaf):
    def emit(self, grad, slots, at):
        return grad[::-1]


class normalize_leaf(gradx.PerLeaf):
    def emit(self, grad, slots, at):
        return grad / jnp.linalg.norm(grad)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 9))),
        optax.apply_if_finite(optax.MultiSteps(optax.lamb(0.1), 2), 2),
        optax.inject_hyperparams(optax.lion)(0.1),
        gradx.chain(normalize_leaf(), gradx.sgd(0.1)),
        gradx.chain(declared_pull_to_start(), gradx.sgd(0.1)),
    ],
)
def test_a_stage_that_only_scales_entries_is_taken(tx):
    grads = jax.tree.map(lambda param: 1e3 * param, PARAMS)
    tx = nonnegative(tx)
    updates, _ = jax.jit(lambda: tx.update(grads, tx.init(PARAMS), PARAMS))()
    assert all(leaf.min() >= 0 for leaf in jax.tree.leaves(gradx.apply_updates(PARAMS, updates)))


@pytest.mark.parametrize(
    ("tx", "finding"),
    [
        (optax.contrib.schedule_free_adamw(0.1), "keeps an iterate"),
        (optax.chain(gradx.schedule_free_sgd(0.1)), "keeps an iterate"),
        (optax.chain(textbook.nesterov(0.1, 0.9)), "keeps an iterate"),
        (gradx.chain(pull_to_start(), gradx.sgd(0.1)), "keeps an iterate"),
        (optax.lbfgs(), "mixes entries"),
        (optax.lbfgs(0.1, linesearch=None), "mixes entries"),
        (optax.chain(optax.centralize(), optax.sgd(0.1)), "mixes entries"),
        (gradx.chain(reverse(), gradx.sgd(0.1)), "mixes entries"),
    ],
)
def test_a_stage_that_declares_nothing_is_traced(tx, finding):
    with pytest.raises(ValueError, match=f"{finding}.*found by tracing"):
        nonnegative(tx).init(PARAMS)


@pytest.mark.parametrize(
    ("function", "alone", "with_norms"),
    [
        (projection_non_negative, True, True),
        (lambda leaves: projection_box(leaves, -1.0, np.arange(3.0)), True, True),
        (lambda leaves: [leaf / jnp.linalg.norm(leaves[0]) for leaf in leaves], False, True),
        (lambda leaves: [leaf + jnp.linalg.norm(leaf) for leaf in leaves], False, False),
        (lambda leaves: [leaf * leaf.sum() for leaf in leaves], False, False),
        (lambda leaves: leaves[::-1], False, False),
        (lambda leaves: [leaves[0] + leaves[1], leaves[1]], False, False),
        (lambda leaves: [jax.jit(jnp.cumsum)(leaf) for leaf in leaves], False, False),
        (projection_simplex, False, False),
    ],
)
def test_tracing_tells_scaling_from_mixing(function, alone, with_norms):
    def finding(norms):
        return is_entrywise(lambda leaves, _: (function(leaves), None), [[jnp.ones(3)] * 2], norms=norms)

    assert (finding(False), finding(True)) == (alone, with_norms)

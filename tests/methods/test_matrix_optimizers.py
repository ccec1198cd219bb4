import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from tests.methods.running import at, noise, noise_like, run

MATRIX = {
    "muon": gradx.muon(0.1, matrices="all"),
    "normuon": gradx.normuon(0.1),
    "soap": gradx.soap(0.1, precondition_every=2),
    "shampoo": gradx.shampoo(0.1, precondition_every=2),
    "kron": gradx.kron(0.1),
}
NAMED = [
    *MATRIX,
    "mars",
    "ademamix",
    "adopt",
    "adam_atan2",
    "prodigy",
    "schedule_free_adamw",
    "schedule_free_sgd",
]


@pytest.mark.parametrize("name", MATRIX)
@pytest.mark.thorough
def test_batch_mates_do_not_affect_each_other_and_degenerate_gradients_stay_finite(name):
    steps = 400
    full = noise(steps, 4, 4)
    # Long enough for the state to adapt to nothing at all, before a huge gradient.
    silence = np.where(np.arange(steps) < steps - 3, 0, 1e30).astype(np.float32)[:, None, None] * full
    rank_one = np.broadcast_to(np.outer(noise(4), noise(4, seed=1)), full.shape)
    grads = {
        "alone": full,
        "rank one": rank_one,
        "silence": silence,
        "stack": {"kernel": np.stack([0 * full, full], 1), "bias": full[:, :2]},
        "bias": full[:, 0],
    }
    params, states = run(MATRIX[name], jax.tree.map(np.zeros_like, at(0, grads)), grads)
    chex.assert_tree_all_finite((params, states))
    np.testing.assert_allclose(params["stack"]["kernel"][:20, 1], params["alone"][:20], atol=1e-5)
    assert not params["stack"]["kernel"][:, 0].any() and params["silence"][-1].any()
    assert np.vdot(params["rank one"][-1], rank_one[0]) < 0


def test_normuon_s_other_leaves_follow_its_authors_adam():
    grads = noise(30, 5) * np.float32([1, 1, 1e-3, 1e-8, 1e-10])
    mu, nu, expected = np.zeros((3, 5))
    for step, grad in enumerate(grads, 1):
        mu, nu = 0.9 * mu + 0.1 * grad, 0.95 * nu + 0.05 * grad**2
        expected = expected - mu / (1 - 0.9**step) / (np.sqrt(nu / (1 - 0.95**step)) + 1e-10)
    np.testing.assert_allclose(run(gradx.normuon(1), 0 * grads[0], grads)[0][-1], expected, atol=1e-4)


def test_other_leaves_follow_adamw():
    start = {"embedding": noise(5, 3), "bias": noise(3)}
    tx = gradx.shampoo(
        1, weight_decay=9, matrices="hidden", adam_b1=0.7, adam_weight_decay=0.2, adam_learning_rate=0.1
    )
    ends = [run(x, start, noise_like(start, 4))[0] for x in (tx, gradx.adamw(0.1, 0.7, weight_decay=0.2))]
    chex.assert_trees_all_close(*ends, atol=1e-6)


@pytest.mark.parametrize("name", NAMED)
def test_there_is_one_learning_rate(name):
    make, params = getattr(gradx, name), {"kernel": noise(4, 3), "bias": noise(3)}
    assert gradx.replace(make(0.5), learning_rate=0.25) == make(0.25)
    state = jax.eval_shape(make(0.5).init, params)._replace(count=0)
    values = gradx.hyperparams(make(0.5), state)
    assert values["learning_rate"] == 0.5 and not any("/" in key for key in values)


@pytest.mark.parametrize("name", [*MATRIX, "quantized"])
def test_it_lowers_for_accelerators(name):
    tx, params = MATRIX.get(name, gradx.quantized(gradx.adam(0.1))), {"kernel": noise(4, 8)}
    state = jax.eval_shape(tx.init, params)
    exported = jax.export.export(jax.jit(tx.update), platforms=("tpu", "cuda"))(params, state, params)
    products = [line for line in exported.mlir_module().splitlines() if "stablehlo.dot_general" in line]
    assert all("HIGH" in line for line in products) and bool(products) == (name in MATRIX)


def test_kron_whitens_correlated_noise():
    left, right = np.eye(3) + 0.7 * noise(3, 3), np.diag([3, 1, 1, 0.3]) + 0.3 * noise(4, 4)
    grads = (left @ noise(6000, 3, 4) @ right).astype(np.float32)
    tx = gradx.scale_by_kron(gradx.linear_schedule(0.1, 0.005, 2000), fit_share=1)
    state = at(-1, run(tx, grads[0], grads)[1])
    q1, q2 = state.left[0], state.right[0]

    def spectrum(samples):
        return np.linalg.eigvalsh(np.cov(samples.reshape(len(samples), -1).T))

    assert spectrum(grads)[-1] > 100 * spectrum(grads)[0]
    np.testing.assert_allclose(spectrum(q1.T @ q1 @ grads @ q2.T @ q2), 1, atol=0.35)


def test_shampoo_s_first_step_is_the_polar_factor_at_adam_s_length():
    grad = noise(5, 3) + 1j * noise(5, 3, seed=1)
    u, _, vt = np.linalg.svd(grad, full_matrices=False)
    params, _ = run(gradx.scale_by_shampoo(precondition_every=1), np.zeros_like(grad), grad[None])
    np.testing.assert_allclose(params[0], u @ vt * (15 / 3) ** 0.5, atol=1e-4)


def test_soap_does_not_depend_on_rounding_where_the_first_gradient_has_a_null_space():
    grads = noise(3, 4, 7) + 1j * noise(3, 4, 7, seed=1)
    both = {"plain": grads, "scaled": 3 * grads}
    params, _ = run(gradx.scale_by_soap(), jax.tree.map(np.zeros_like, at(0, both)), both)
    np.testing.assert_allclose(params["plain"], params["scaled"], atol=1e-3)


def test_state_from_another_choice_of_matrices_is_refused():
    params = {"kernel": noise(4, 3)}
    state = jax.eval_shape(gradx.scale_by_soap(max_dim=3).init, params)
    with pytest.raises(ValueError, match="state at 'kernel' does not fit"):
        jax.eval_shape(gradx.scale_by_soap().update, params, state)


def test_it_runs_under_inject_hyperparams():
    params = {"kernel": jnp.ones((4, 3)), "bias": jnp.ones(3)}
    for make in (gradx.muon, gradx.soap, gradx.shampoo, gradx.kron, gradx.adopt, gradx.prodigy):
        tx = gradx.inject_hyperparams(make)(learning_rate=0.1)
        updates, _ = jax.eval_shape(lambda tx=tx: tx.update(params, tx.init(params), params))
        chex.assert_trees_all_equal_shapes(updates, params)


def test_a_matrix_rule_that_asks_for_the_params_is_refused():
    class curious(gradx.MatrixRule):
        reads_params = True

    with pytest.raises(TypeError, match="cannot read the params"):
        curious()

"""No large batch may reach LAPACK on a CPU, where two of them at once can wait for each other for ever."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.core import lapack
from gradx.core.xla import forced_platform


@pytest.mark.parametrize(("lead", "side"), [((2, 3), 20), ((3, 100), 3), ((1, 2), 3)])
def test_each_matrix_gets_its_own_decomposition(lead, side):
    x = np.random.default_rng(0).normal(size=(*lead, side, side)).astype(np.float32)
    for function in (lapack.eigh, jax.vmap(lapack.eigh), jax.vmap(jax.vmap(lapack.eigh))):
        np.testing.assert_allclose(function(x + x.mT)[0], np.linalg.eigvalsh(x + x.mT), atol=1e-4)


def stepping(tx):
    return lambda params: tx.update(params, tx.init(params), params)


@pytest.mark.parametrize(
    "function",
    [
        stepping(gradx.soap(0.1)),
        stepping(gradx.shampoo(0.1)),
        stepping(gradx.kron(0.1)),
        stepping(gradx.muon(0.1, preconditioning="spectral")),
        lambda params: gradx.minimize(lambda x: jnp.sum(x**4), params[0][0]).x,
    ],
)
def test_a_cpu_decomposes_one_large_matrix_at_a_time(function):
    lowered = (
        jax.jit(jax.vmap(function)).trace([jnp.ones((3, 40, 40))] * 2).lower(lowering_platforms=("cpu",))
    )
    operands = re.findall(r"custom_call @lapack_.*? : \(tensor<([\dx]+)xf32", lowered.as_text())
    assert set(operands) in ({"40x40"}, {"1x40x40"})


@pytest.mark.parametrize(("rank", "decades"), [(24, 0), (24, 5), (24, 9), (3, 0), (0, 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_basis_is_orthonormal_and_triangularises_at_any_rank(platform, rank, decades, dtype):
    real, imaginary = np.random.default_rng(rank).normal(size=(2, 2, 3, 24, 24))
    u, _, vt = np.linalg.svd(real + 1j * imaginary if dtype == np.complex64 else real)
    x = ((u * np.logspace(0, -decades, 24) * (np.arange(24) < rank)) @ vt).astype(dtype)
    basis = np.asarray(BASES(x))
    np.testing.assert_allclose(basis.conj().mT @ basis - np.eye(24), 0, atol=2e-5)
    np.testing.assert_allclose(np.tril(basis.conj().mT @ x, -1), 0, atol=2e-6)


BASES = jax.jit(jax.vmap(lapack.orthonormal_basis))


def test_an_accelerator_needs_no_reflections_for_a_factor_of_full_rank():
    x = np.random.default_rng(0).normal(size=(2, 1, 24, 24)).astype(np.float32)
    with forced_platform("gpu"):
        diagonal = np.diagonal(np.asarray(BASES(x)).mT @ x, axis1=-2, axis2=-1)
    assert (diagonal > 0).all()  # Reflections leave about half of these negative.


@pytest.mark.parametrize("name", ["muon", "soap", "shampoo"])
@pytest.mark.thorough
def test_stacking_every_matrix_of_a_shape_changes_nothing(name, monkeypatch):
    monkeypatch.setattr("gradx.core.matrix._CPU_ENTRIES", 50)
    grads = list(np.random.default_rng(0).normal(size=(14, 5, 6, 4)).astype(np.float32).swapaxes(0, 1))
    tx, params = getattr(gradx, name)(0.1, matrices="2d"), [jnp.zeros((6, 4))] * 5

    def updates(platform):
        with forced_platform(platform), jax.default_matmul_precision("highest"):
            return jax.lax.scan(lambda state, g: tx.update(g, state, params)[::-1], tx.init(params), grads)[1]

    np.testing.assert_allclose(updates("gpu"), updates("cpu"), atol=2e-4)

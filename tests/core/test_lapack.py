"""No large batch may reach LAPACK on a CPU, where two of them at once can wait for each other for ever."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.core import lapack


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

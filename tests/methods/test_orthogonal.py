import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.optimizers.muon import coefficient_rows, newton_schulz, restarting
from tests.methods.running import first_update, noise


def by_svd(x, rows):
    u, values, vt = np.linalg.svd(np.asarray(x, complex), full_matrices=False)
    values = values / np.linalg.norm(values)
    for a, b, c in rows:
        values = a * values + b * values**3 + c * values**5
    return (u * values) @ vt * max(1, x.shape[1] / x.shape[0]) ** 0.5


def with_spectrum(shape, values):
    u, _, vt = np.linalg.svd(noise(*shape), full_matrices=False)
    return ((u * values) @ vt).astype(np.float32)


MATRICES = {
    "square": noise(6, 6),
    "wide": noise(4, 12),
    "its batch mate": 1e-3 * noise(4, 12, seed=1),
    "tall": with_spectrum((24, 8), 0.4 ** np.arange(8)),
    "rank 1": np.outer(noise(4), noise(12)),
    "complex": noise(9, 3) + 1j * noise(9, 3, seed=1),
}


@pytest.mark.parametrize(("coefficients", "steps"), [("standard", 5), ("dion", 5), ("polar_express", 6)])
def test_each_singular_value_is_mapped_by_the_polynomials(coefficients, steps):
    updates = first_update(gradx.orthogonalize(coefficients, steps, eps=0), MATRICES)
    for name, matrix in MATRICES.items():
        np.testing.assert_allclose(
            updates[name], by_svd(matrix, coefficient_rows(coefficients, steps)), atol=1e-3
        )


def test_polar_express_converges_to_the_polar_factor():
    matrix = with_spectrum((12, 4), [1, 0.1, 0.01, 0.002])
    u, _, vt = np.linalg.svd(matrix, full_matrices=False)
    np.testing.assert_allclose(
        first_update(gradx.orthogonalize("polar_express", 10), matrix), u @ vt, atol=1e-4
    )


@pytest.mark.parametrize("setting", [None, "bfloat16", "BF16_BF16_F32"])
@pytest.mark.parametrize(
    ("iterate", "coefficients", "columns"),
    [
        (restarting, "standard", 256),
        (newton_schulz, "polar_express", 256),
        (newton_schulz, "polar_express", 64),
    ],
)
def test_it_is_stable_when_products_round_as_on_an_accelerator(
    iterate, coefficients, columns, setting, monkeypatch
):
    def rounding(product):
        def rounded(*arguments, precision):
            digits = {None: 7, jax.lax.Precision.HIGH: 10}[precision]  # bfloat16, and TensorFloat-32.
            return product(
                *(x if isinstance(x, str) else jax.lax.reduce_precision(x, 8, digits) for x in arguments)
            )

        return rounded

    monkeypatch.setattr(jnp, "einsum", rounding(jnp.einsum))
    monkeypatch.setattr(jnp, "matmul", rounding(jnp.matmul))
    matrix = with_spectrum((64, columns), np.exp(-np.arange(64) / 2))
    with jax.default_matmul_precision(setting):
        result = jax.jit(lambda x: iterate(x, coefficient_rows(coefficients, 5), 1))(
            matrix[None] / np.linalg.norm(matrix)
        )
    assert 1 < np.linalg.norm(result[0], 2) < 1.25


@pytest.mark.parametrize(("setting", "used"), [("bfloat16", "HIGH,"), ("float32", "HIGHEST,")])
def test_jax_s_setting_only_raises_the_gram_form_s_precision(setting, used):
    tx, grad = gradx.orthogonalize("polar_express"), noise(4, 32)
    with jax.default_matmul_precision(setting):
        traced = jax.jit(lambda grad: tx.update(grad, tx.init(grad))[0]).trace(grad)
        lines = traced.lower(lowering_platforms=("tpu",)).as_text().splitlines()
    assert {used in line for line in lines if "stablehlo.dot_general" in line} == {True}


def test_a_long_matrix_is_multiplied_twice_on_a_cpu_and_four_times_elsewhere():
    tx, grad = gradx.orthogonalize(), noise(4, 32)
    traced = jax.jit(lambda grad: tx.update(grad, tx.init(grad))[0]).trace(grad)
    for platform, count in {"cpu": 2, "cuda": 4}.items():
        lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
        assert sum("dot_general" in line and "x32x" in line for line in lines) == count


def test_three_digits_survive_a_steep_spectrum():
    matrix = with_spectrum((256, 64), 1 / np.arange(1, 65) ** 2)
    expected = by_svd(matrix, coefficient_rows("standard", 5))
    error = first_update(gradx.orthogonalize(), matrix) - expected
    assert np.linalg.norm(error) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ns_coeffs": "polar"}, "must be one of"),
        ({"ns_coeffs": (1, 2)}, "three finite numbers"),
        ({"ns_coeffs": "dion", "ns_steps": 3}, "up to ns_steps=3"),
        ({"ns_steps": 0}, "ns_steps must be in"),
        ({"preconditioning": "none"}, "must be one of"),
        ({"beta": 1}, "beta must be in"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        gradx.muon(0.1, **arguments)

import jax
import numpy as np
import pytest

import gradx
from gradx.core.xla import forced_platform
from gradx.optimizers.muon import STANDARD, coefficient_rows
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


@pytest.mark.parametrize("shape", [(128, 128), (128, 512), (384, 96)])
def test_muon_is_within_three_thousandths_of_float64(platform, shape):
    matrix = with_spectrum(shape, np.logspace(0, -4, min(shape)))
    expected = by_svd(matrix, [STANDARD] * 5)
    error = first_update(gradx.orthogonalize(), matrix) - expected
    assert np.linalg.norm(error) < 3e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("columns", [64, 256])
def test_polar_express_is_stable_on_float16_operands(columns):
    matrix = with_spectrum((64, columns), np.exp(-np.arange(64) / 2))
    with forced_platform("gpu"):
        result = first_update(gradx.orthogonalize("polar_express"), matrix)
    assert 1 < np.linalg.norm(result, 2) / (columns / 64) ** 0.5 < 1.25


def test_tiny_tangents_survive_float16_operands():
    matrix, tangent = noise(6, 9), 1e-20 * noise(9, 6).T

    def slope():
        return jax.jvp(lambda x: first_update(gradx.orthogonalize(), x), (matrix,), (tangent,))[1] * 1e20

    with forced_platform("gpu"):
        found = slope()
    np.testing.assert_allclose(found, slope(), atol=0.05 * np.abs(slope()).max())


@pytest.mark.parametrize(("setting", "narrow"), [("bfloat16", True), ("float32", False)])
def test_jax_s_setting_only_raises_the_precision(setting, narrow):
    tx, grad = gradx.orthogonalize("polar_express"), noise(4, 32)
    with jax.default_matmul_precision(setting):
        traced = jax.jit(lambda grad: tx.update(grad, tx.init(grad))[0]).trace(grad)
        lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert {("HIGHEST" in line, "xf16" in line) for line in products} == {(True, narrow)}


def test_a_long_matrix_is_multiplied_twice_on_a_cpu_and_twice_a_row_elsewhere():
    tx, grad = gradx.orthogonalize(), noise(4, 32)
    traced = jax.jit(lambda grad: tx.update(grad, tx.init(grad))[0]).trace(grad)
    for platform, count in {"cpu": 2, "cuda": 10}.items():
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

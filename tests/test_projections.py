"""Projections agree with Optax's on ordinary trees, and with closed forms at the edges."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy import inf, nan
from scipy.linalg import polar

from gradx import projections
from gradx.projections import (
    projection_box,
    projection_halfspace,
    projection_hypercube,
    projection_hyperplane,
    projection_l1_ball,
    projection_l1_sphere,
    projection_l2_ball,
    projection_l2_sphere,
    projection_linf_ball,
    projection_orthogonal,
    projection_simplex,
    projection_vector,
)

SCALED = [projection_l1_ball, projection_l2_ball, projection_linf_ball, projection_simplex]
SCALED += [projection_hypercube, projection_l1_sphere, projection_l2_sphere]
PLANES = [projection_halfspace, projection_hyperplane]


@pytest.fixture(autouse=True)
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def floats(values):
    return np.array(values, np.float32)


def draw_tree(rng):
    return {"w": floats(rng.normal(size=(2, 3))), "b": [floats(rng.normal()), None]}


def with_pullback(project):
    @jax.jit
    def run(cotangent, *args):
        projected, pullback = jax.vjp(project, *args)
        return projected, pullback(cotangent)

    return run


@pytest.mark.parametrize("name", [name for name in projections.__all__ if name != "projection_orthogonal"])
def test_agrees_with_optax(name):
    ours, theirs = getattr(projections, name), getattr(optax.projections, name)
    described = [
        [(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs)
    ]
    assert described[0] == described[1]
    scaled, has_direction = ours in SCALED + PLANES, ours in (*PLANES, projection_vector)
    ours, theirs = with_pullback(ours), with_pullback(theirs)
    rng = np.random.default_rng(0)
    for scale in np.geomspace(0.05, 20, 12, dtype=np.float32):
        arguments = [draw_tree(rng) for _ in range(2 + has_direction)] + [scale] * scaled
        if name == "projection_hypercube":  # Optax's takes only one array.
            arguments[:2] = arguments[0]["w"], arguments[1]["w"]
        if name == "projection_box":
            lower = draw_tree(rng)
            arguments += [lower, jax.tree.map(lambda leaf, width=scale: leaf + width, lower)]
        found = ours(*arguments)
        with jax.numpy_dtype_promotion("standard"):
            expected = theirs(*arguments)
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("project", "vector", "scale", "expected"),
    [
        (projection_l2_ball, [3e30, -4e30, 0], 1, [0.6, -0.8, 0]),
        (projection_l2_ball, [2.4e38, 3.2e38, 0], 1, [0.6, 0.8, 0]),
        (projection_l2_ball, [3e-30, 4e-30, 0], 1e-30, [6e-31, 8e-31, 0]),
        (projection_l2_ball, [0, 0, 0], 0, [0, 0, 0]),
        (projection_l2_ball, [0, 0, 0], 1, [0, 0, 0]),
        (projection_l2_ball, [1, 2, 3], inf, [1, 2, 3]),
        (projection_simplex, [1e30, 1e30, -3e38], 1, [0.5, 0.5, 0]),
        (projection_simplex, [1e7, 1e7 + 1, 0], 2, [0.5, 1.5, 0]),
        (projection_simplex, [0, -inf, 0.5], 1, [0.25, 0, 0.75]),
        (projection_simplex, [inf, 5, inf], 1, [0.5, 0, 0.5]),
        (projection_simplex, [1, 2, 3], 0, [0, 0, 0]),
        (projection_simplex, [1, 2, 3], 1e-30, [0, 0, 1e-30]),
        (projection_l1_ball, [3e38, -3e38, 1], 1, [0.5, -0.5, 0]),
        (projection_l1_ball, [1, -2, 0], 0, [0, 0, 0]),
        (projection_l1_ball, [0, 0, 0], 1, [0, 0, 0]),
        (projection_l1_ball, [1, 2, 3], inf, [1, 2, 3]),
        (projection_l1_sphere, [-0.4, 0, 0], 1, [-0.6, 0.2, 0.2]),
        (projection_l1_sphere, [0, 0, 0], 3, [1, 1, 1]),
        (projection_l2_sphere, [3e-30, -4e-30, 0], 1, [0.6, -0.8, 0]),
        (projection_l2_sphere, [2.4e38, 3.2e38, 0], 5, [3, 4, 0]),
        (projection_l2_sphere, [0, 0, 0], 3**0.5, [1, 1, 1]),
    ],
)
def test_edges(project, vector, scale, expected):
    found, pullback = jax.vjp(project, floats(vector), floats(scale))
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert all(np.isfinite(gradient).all() for gradient in pullback(floats([1, 2, 4])))


@pytest.mark.parametrize(("size", "scale"), [(1e30, 1), (1e-30, 1e-30), (1e30, 1e30)])
def test_l2_ball_gradient_at_extreme_sizes(size, scale):
    pullback = jax.vjp(projection_l2_ball, floats([3 * size, 4 * size, 0]), floats(scale))[1]
    by_tree, by_scale = pullback(floats([1, 0, 0]))
    np.testing.assert_allclose(by_tree, np.array([0.128, -0.096, 0]) * scale / size, rtol=1e-5)
    np.testing.assert_allclose(by_scale, 0.6, rtol=1e-5)


@pytest.mark.parametrize("project", SCALED)
def test_nan_is_not_hidden(project):
    assert np.isnan(project(floats([nan, 2, 3]), floats(1))[0])


def test_simplex_meets_the_optimality_conditions(platform):
    rng = np.random.default_rng(0)
    size = 20_000
    rows = [
        rng.normal(size=size),
        rng.uniform(size=size) / size,
        rng.integers(3, size=size),
        rng.pareto(1, size),
    ]
    rows.append(np.append(rng.uniform(size=size - 1) / size, 0.5))
    rows = floats(rows)
    for row, point in zip(rows, np.asarray(jax.vmap(projection_simplex)(rows), float), strict=True):
        assert point.min() >= 0 and point.sum() == pytest.approx(1, abs=1e-5)
        level = np.median((row - point)[point > 0])
        np.testing.assert_allclose(point, np.maximum(row - level, 0), atol=1e-7)


@pytest.mark.parametrize("project", SCALED)
def test_16_bit_leaves_keep_their_types_and_get_float32_arithmetic(project):
    tree = [np.full(400, 300, np.float16), np.full(400, 300, jnp.bfloat16), np.zeros(0, np.float32)]
    entries = dict.fromkeys([projection_l2_ball, projection_l2_sphere], 200 / 800**0.5)
    entry = (entries | {projection_linf_ball: 200, projection_hypercube: 200}).get(project, 0.25)
    for found, leaf in zip(project(tree, 200), tree, strict=True):
        np.testing.assert_array_equal(found, np.full_like(leaf, entry), strict=True)
    assert project({}) == {}


def test_a_ball_without_a_bound_holds_everything():
    np.testing.assert_array_equal(projection_l2_ball(floats([inf, 2, 3]), floats(inf)), [inf, 2, 3])


def test_complex_and_integer_leaves():
    np.testing.assert_allclose(projection_l2_ball(np.array([3j, 4])), [0.6j, 0.8], rtol=1e-6)
    np.testing.assert_allclose(projection_l1_ball(np.array([3j, -4]), 3), [1j, -2], rtol=1e-6)
    np.testing.assert_allclose(projection_l2_ball(np.array([3, 4])), [0.6, 0.8], rtol=1e-6)
    np.testing.assert_allclose(projection_simplex(np.array([1, 1])), [0.5, 0.5])
    np.testing.assert_allclose(projection_box(np.array([0, 5]), 0.5, 2), [0.5, 2])


def test_box_takes_numbers_prefixes_and_open_sides():
    tree = {"a": [floats([-3, 3]), floats(2)], "b": floats([-3, 3])}
    found = projection_box(tree, -1, {"a": 1, "b": None})
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(found)) == {"a": [[-1, 1], 1], "b": [-1, 3]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *((lambda x, project=project: project(x, -1), "`scale` must be in") for project in SCALED),
        *(
            (lambda x, project=project: project(x, np.ones((3, 1))), "`scale`.* has shape")
            for project in SCALED
        ),
        (lambda x: projection_box(x, 1, 0), "`lower` must not exceed `upper`"),
        (lambda x: projection_box(x, np.zeros((3, 1)), 1), r"`lower` has shape \(3, 1\)"),
        (lambda x: projection_box({"a": x}, 0, {"b": 1}), "`upper` must be a number or be laid out"),
        (lambda x: projection_box(1j * x, 0, 1), "no order"),
        (lambda x: projection_simplex(1j * x), "no order"),
        (lambda x: projection_halfspace(1j * x, x, 0), "no order"),
        (lambda x: projection_vector(x, 1j * x), "the set is complex"),
        (lambda x: projection_vector(x, x[:1]), "`a` must be shaped like `x`"),
        (lambda x: projection_hyperplane(x, x, x), "`b` must be a scalar"),
        (lambda x: projection_orthogonal(x, -1), "`scale` must be in"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones(3, np.float32))


def test_sorting_finds_the_simplex_at_the_edges_too(platform):
    rows = floats([[1e30, 1e30, -3e38], [0, -inf, 0.5], [inf, 5, inf], [-inf, -inf, -inf], [nan, 0, 1]])
    expected = [[0.5, 0.5, 0], [0.25, 0, 0.75], [0.5, 0, 0.5], [1 / 3] * 3, [nan] * 3]
    np.testing.assert_allclose(jax.vmap(projection_simplex)(rows), expected, rtol=1e-6)


@pytest.mark.parametrize("padding", [0, 20_000], ids=["small", "large enough for a CPU's shortcut"])
def test_a_normal_may_have_any_length(padding):
    @jax.jit
    def project(x, a, b):
        x, a = (jnp.pad(vector, (0, padding)) for vector in (x, a))
        moved = projection_vector(x, a), projection_hyperplane(x, a, b), projection_halfspace(x, a, b)
        return jnp.stack(moved)[:, :2]

    for length, size in [(1, 1), (1e30, 1), (1e-30, 1), (1e5, 1e30), (1e10, 1e-20)]:
        found = project(size * floats([25, 0]), length * floats([3, 4]), floats(100 * length * size))
        np.testing.assert_allclose(found / size, [[9, 12], [28, 4], [25, 0]], rtol=1e-5)
    for b, on_plane, in_halfspace in [(0, 1, 1), (1, nan, 1), (-1, nan, nan)]:
        found = project(floats([1, 1]), floats([0, 0]), floats(b))
        np.testing.assert_array_equal(found[:, 0], [0, on_plane, in_halfspace])


def test_a_constant_normal_is_not_squared_apart_from_its_unit():
    found = jax.jit(lambda x: projection_vector(x, floats([3e30, 4e30])))(floats([25, 0]))
    np.testing.assert_allclose(found, [9, 12], rtol=1e-6)


def test_complex_lines_and_planes():
    x, a = np.complex64([1j, 2]), np.complex64([1, 1j])
    np.testing.assert_allclose(projection_vector(1j * a, a), 1j * a, atol=1e-6)
    np.testing.assert_allclose(np.vdot(a, projection_hyperplane(x, a, 3j)), 3j, atol=1e-6)


def test_orthogonal_matrices_are_polar_factors():
    rng = np.random.default_rng(0)
    tree = {"tall": rng.normal(size=(5, 3)), "stack": rng.normal(size=(2, 2, 3, 5)), "bias": np.ones(3)}
    tree = jax.tree.map(floats, tree) | {"narrow": np.full((1, 4), 300, np.float16)}
    found = projection_orthogonal(tree, 2)
    np.testing.assert_allclose(found["tall"], 2 * polar(tree["tall"])[0], atol=1e-5)
    np.testing.assert_allclose(found["stack"][1, 0], 2 * polar(tree["stack"][1, 0])[0], atol=1e-5)
    np.testing.assert_array_equal(found["narrow"], np.ones((1, 4), np.float16), strict=True)
    np.testing.assert_array_equal(found["bias"], tree["bias"])


def test_orthogonal_matrices_at_any_rank_and_size():
    full, line = np.random.default_rng(0).normal(size=(3, 2)), np.outer([1, 2, 2], [3, 4])
    stack = floats([full, 1e38 * full, 1e-35 * full, line, 0 * line, line + np.array([inf, 0])])
    found, (gradient,) = with_pullback(projection_orthogonal)(np.ones_like(stack), stack)
    np.testing.assert_allclose(found[:3], [polar(full)[0]] * 3, atol=1e-5)
    np.testing.assert_allclose(found[:5].mT @ found[:5], [np.eye(2)] * 5, atol=1e-5)
    assert np.sum(found[3] * floats(line)) == pytest.approx(15), "no orthogonal matrix is nearer"
    assert np.isnan(found[5]).all() and np.abs(gradient[3:]).max() < 10


@pytest.mark.parametrize(("shape", "unit"), [((3, 3), 0), ((2, 3), 1j)])
def test_orthogonal_derivatives_where_singular_values_repeat(shape, unit, x64):
    real, imaginary = np.random.default_rng(0).normal(size=(2, 3, *shape))
    start, change, weights = real + unit * imaginary
    start = polar(start)[0]

    def exact(step):
        return np.sum(polar(start + step * change)[0] * weights).real

    def along(step):
        return jnp.sum(projection_orthogonal(start + step * change) * weights).real

    with jax.numpy_dtype_promotion("standard"):
        slope, curvature = jax.jit(jax.value_and_grad(jax.grad(along)))(0.0)
    assert slope == pytest.approx((exact(1e-4) - exact(-1e-4)) / 2e-4, rel=1e-6)
    assert curvature == pytest.approx((exact(1e-4) - 2 * exact(0) + exact(-1e-4)) / 1e-8, rel=1e-5)


def test_a_tree_may_be_sharded():
    mesh = jax.sharding.AbstractMesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))
    leaf = jax.ShapeDtypeStruct((4, 3), np.float32, sharding=jax.NamedSharding(mesh, jax.P("rows")))
    with jax.sharding.use_abstract_mesh(mesh):
        for project in projection_simplex, projection_l2_sphere, projection_orthogonal:
            assert jax.eval_shape(project, leaf).sharding.spec == jax.P("rows", None)

"""`minimize` as a scientist uses it, against closed forms, certified answers and SciPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import gradx
from gradx import Status
from gradx.solvers import minimization
from gradx.solvers.traced import trace


def rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


# Name: function, start, status, and the answer if there is one. All share one compiled solver.
CASES = {
    "rosenbrock": (rosenbrock, (-1.2, 1), Status.CONVERGED, (1, 1)),
    "tiny values": (lambda x: 1e-20 * rosenbrock(x), (-1.2, 1), Status.CONVERGED, (1, 1)),
    "huge values": (lambda x: 1e20 * rosenbrock(x), (-1.2, 1), Status.CONVERGED, (1, 1)),
    "large offset": (lambda x: 1e4 + rosenbrock(x), (-1.2, 1), Status.CONVERGED, (1, 1)),
    "bad units": (lambda x: rosenbrock(x * jnp.array([1e7, 1e-7])), (0, 0), Status.CONVERGED, (1e-7, 1e7)),
    "far start": (rosenbrock, (-30, 400), Status.CONVERGED, (1, 1)),
    "far answer": (lambda x: jnp.sum((x - 1e8) ** 2), (1, 2), Status.CONVERGED, (1e8, 1e8)),
    "at the answer": (rosenbrock, (1, 1), Status.CONVERGED, (1, 1)),
    "quartic": (lambda x: jnp.sum(x**4), (1, -3), Status.CONVERGED, (0, 0)),
    "unused variable": (lambda x: (x[0] - 2) ** 2, (1, 5), Status.CONVERGED, (2, 5)),
    "on a saddle": (lambda x: (x[0] ** 2 - 1) ** 2 + x[1] ** 2, (0, 0), Status.CONVERGED, (1, 0)),
    "toward a saddle": (lambda x: (x[0] ** 2 - 1) ** 2 + x[1] ** 2, (0, 3), Status.CONVERGED, (1, 0)),
    "nan nearby": (lambda x: jnp.sum(100 * x - jnp.log(x)), (5, 9), Status.CONVERGED, (0.01, 0.01)),
    "narrow and far out": (
        lambda x: jnp.sum(jnp.cosh(x - 1e4)),
        (1e4 + 2, 1e4),
        Status.CONVERGED,
        (1e4, 1e4),
    ),
    "nan at the start": (lambda x: jnp.sum(jnp.sqrt(x)), (-1, 1), Status.NON_FINITE, (1, 1)),
    "plane": (jnp.sum, (1, 1), Status.UNBOUNDED, None),
    "dome": (lambda x: -jnp.sum(x**2), (1, 2), Status.UNBOUNDED, None),
    "cubic": (lambda x: jnp.sum(x**3), (1, 2), Status.UNBOUNDED, None),
    "exponential": (lambda x: -jnp.sum(jnp.exp(x)), (1, 2), Status.UNBOUNDED, None),
    "logarithm": (lambda x: -jnp.sum(jnp.log(x)), (1, 2), Status.UNBOUNDED, None),
    "plateau": (lambda x: 1 + jnp.exp(-x[0]) + x[1] ** 2, (1, 2), Status.STALLED, None),
    "kink": (lambda x: jnp.abs(x[0] - 0.3) + jnp.abs(x[0] + x[1]), (1, 2), Status.STALLED, None),
}


def any_case(x, index):
    return jax.lax.switch(index, [case[0] for case in CASES.values()], x)


solve_case = jax.jit(lambda x0, index: gradx.minimize(any_case, x0, args=(index,)))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_status_is_true(name, dtype):
    _, start, status, answer = CASES[name]
    with jax.enable_x64(dtype == np.float64):
        solution = solve_case(np.array(start, dtype), list(CASES).index(name))
    assert solution.status is status and solution.converged == (status is Status.CONVERGED), solution
    assert solution.x.dtype == dtype and np.isfinite(solution.x).all()
    if answer is not None:
        eps = np.finfo(dtype).eps
        slack = 10 * eps**0.5 if name in ("quartic", "large offset") else 10 * eps**0.75
        np.testing.assert_allclose(np.abs(solution.x), answer, rtol=slack, atol=slack * (0 in answer))


# From NIST's Statistical Reference Datasets: the data, the far start, and the certified answer.
MISRA = (
    lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)),
    [77.6, 114.9, 141.1, 190.8, 239.9, 289, 332.8, 378.4, 434.8, 477.3, 536.8, 593.1, 689.1, 760],
    [10.07, 14.73, 17.94, 23.93, 29.61, 35.18, 40.02, 44.82, 50.76, 55.05, 61.01, 66.4, 75.47, 81.78],
    [500, 1e-4],
    [2.3894212918e2, 5.5015643181e-4],
)
BOX_BOD = MISRA[0], [1, 2, 3, 5, 7, 10], [109, 149, 149, 191, 213, 224], [1, 1], [213.80940889, 0.54723748542]
MGH10 = (
    lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    range(50, 130, 5),
    [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744, 8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872],
    [2, 4e5, 2.5e4],
    [5.6096364710e-3, 6.1813463463e3, 3.4522363462e2],
)


@pytest.mark.parametrize(("case", "wide"), [(MISRA, False), (BOX_BOD, False), (MGH10, True)])
def test_certified_fits_from_far_starts(case, wide):
    model, x, y, start, certified = case
    with jax.enable_x64(wide):
        fit = gradx.minimize(lambda b: jnp.sum((model(b, np.array(x)) - np.array(y)) ** 2), np.array(start))
    assert fit.converged and str(fit.status) == "converged"
    np.testing.assert_allclose(fit.x, certified, rtol=1e-8 if wide else 1e-4)


def test_many_starts_with_their_own_limits_and_tolerances(x64):
    solve = lambda x0, tol, steps: gradx.minimize(rosenbrock, x0, tol=tol, max_steps=steps)  # noqa: E731
    starts = np.array([[-1.2, 1]] * 4 + [[np.nan, 0]])
    tols, limits = np.array([1e-2, 1e-11, 1e-9, 1e-9, 1]), np.array([99, 99, 7, 0, 99])
    runs = jax.vmap(solve)(starts, tols, limits)
    assert runs.message == "2 converged, 2 max_steps, 1 non_finite"
    assert runs.steps[0] < runs.steps[1] and runs.steps[2:].tolist() == [7, 0, 0]
    for lane in (0, 1):
        assert np.abs(scipy.optimize.rosen_der(runs.x[lane])).max() <= tols[lane]


def test_any_tree_with_its_path():
    def fn(p):
        assert p["name"] == "text" and p["z"].dtype == np.complex64
        return (
            jnp.abs(p["z"] - (1 + 2j)) ** 2 + (p["typed"] - p["count"]) ** 2 + jnp.sum((p["half"] - 0.3) ** 2)
        )

    start = {"z": 0j, "typed": 1, "count": jnp.int32(4), "half": jnp.ones(2, "bfloat16"), "name": "text"}
    found = gradx.minimize(fn, start, keep_path=True)
    assert found.converged and found.x["count"] == 4 and found.x["name"] == "text"
    np.testing.assert_allclose(
        [found.x["z"], found.x["typed"], *found.x["half"]], [1 + 2j, 4, 0.3, 0.3], 1e-5
    )
    assert found.path["half"].shape == (found.steps + 1, 2) and found.values[-1] == found.value
    assert found.path["typed"][0] == 1 and found.path["typed"][-1] == found.x["typed"]


def tilted_bowl(x, matrix, centre, tilt):
    return jnp.sum(jnp.dot(matrix, x - centre) ** 2) + jnp.dot(tilt, x)


@pytest.mark.parametrize(("size", "seeds"), [(8, 20), (320, 1)])
def test_bounded_badly_scaled_least_squares(size, seeds, x64):
    """The tilt presses the centre against its bounds. Each seed passes a new function, and one compiles."""
    compiled = minimization._solve._cache_size()
    for rng in map(np.random.default_rng, range(seeds)):
        scale, expected = 10 ** rng.uniform(-3, 3, size), np.clip(rng.uniform(-0.5, 1.5, size), 0, 1)
        tilt = rng.uniform(0, 9, size) * scale * (1.0 * (expected == 0) - (expected == 1))
        matrix = rng.normal(size=(2 * size, size)) * scale
        fn = functools.partial(tilted_bowl, matrix=matrix, centre=expected / scale, tilt=tilt)
        found = gradx.minimize(fn, np.ones(size), bounds=(0, 1 / scale))
        assert found.converged and found.steps < 300
        np.testing.assert_allclose(found.x * scale, expected, atol=1e-6)
    assert minimization._solve._cache_size() == compiled + 1


def test_a_function_is_read_afresh_at_each_call():
    settings = {"power": 2, "shift": 1.0, "data": np.ones(2)}

    def fn(x):
        return jax.lax.fori_loop(0, 1, lambda _, y: jnp.sum((y - settings["shift"]) ** settings["power"]), x)

    def structure():
        return jax.tree.structure(trace(lambda x: fn(x) + jnp.sum(settings["data"] * x), 1.0))

    first = structure()
    settings["data"] = np.zeros(2)
    assert structure() == first
    for change in ({"shift": 2.0}, {"power": 4}):
        before = structure()
        settings.update(change)
        assert structure() != before


@pytest.mark.parametrize("size", [3, 301])
def test_implicit_derivatives_match_the_closed_form(size, x64):
    """The minimum of sum(exp(x) - a x) is at log a, unless a bound holds it."""

    def solve(a, ceiling):
        found = gradx.minimize(lambda x: jnp.sum(jnp.exp(x) - a * x), np.zeros(size), bounds=(None, ceiling))
        return jnp.sum(found.x**2) + found.value

    def exact(a, ceiling):
        x = jnp.minimum(jnp.log(a), ceiling)
        return jnp.sum(x**2 + jnp.exp(x) - a * x)

    a = np.linspace(0.5, 6, size)
    for ours, theirs in zip(*(jax.jit(jax.grad(f, (0, 1)))(a, 1.5) for f in (solve, exact)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)


def test_second_derivatives_by_args_and_none_from_a_failure(x64):
    def solve(a):
        return gradx.minimize(lambda x, a, n: jnp.exp(x) - jnp.sqrt(a) * x * n, 0.0, args=(a, jnp.int32(2))).x

    second = jax.jit(jax.hessian(solve))
    np.testing.assert_allclose(second(3.0), -0.5 / 9, rtol=1e-7)
    assert np.isnan(second(-1.0))


def test_a_function_that_jax_can_differentiate_only_once():
    @jax.custom_vjp
    def outside(x):
        return jax.pure_callback(scipy.optimize.rosen, x[0], x, vmap_method="sequential")

    def backward(x, scale):
        return (scale * jax.pure_callback(scipy.optimize.rosen_der, x, x, vmap_method="sequential"),)

    outside.defvjp(lambda x: (outside(x), x), backward)
    found = gradx.minimize(outside, np.array([-1.2, 1]))
    assert found.converged
    np.testing.assert_allclose(found.x, 1, rtol=1e-4)


@pytest.mark.parametrize("optimizer", [gradx.bfgs(), gradx.conjugate_gradient(), optax.lbfgs()])
def test_other_optimizers_converge(optimizer):
    found = gradx.minimize(rosenbrock, np.array([-1.2, 1]), optimizer)
    assert found.converged
    np.testing.assert_allclose(found.x, 1, atol=2e-3)


def test_the_steps_are_the_optimizers_own():
    def run(rate, steps=1000):
        return gradx.minimize(
            lambda x: jnp.sum(x**2) / 2, np.array([2.0, 1]), gradx.sgd(rate), None, steps, True
        )

    runs = jax.vmap(run)(np.array([1e-4, 0.1, 9]))
    crawl, fine, wild = (jax.tree.map(lambda x, i=i: x[i], runs) for i in range(3))
    assert (crawl.status, fine.status, wild.status) == (Status.MAX_STEPS, Status.CONVERGED, Status.NON_FINITE)
    expected = 2 * 0.9 ** np.minimum(np.arange(1001), fine.steps)
    np.testing.assert_allclose(fine.path[:, 0], expected, rtol=1e-4)
    assert np.abs(fine.x).max() < 1e-3 and np.isfinite(wild.value)


def test_an_optimizer_keeps_to_bounds_and_frozen_leaves():
    def fn(p):
        return rosenbrock(p["x"]) + (p["c"] - 1) ** 2

    start, bounds = {"x": np.array([-1.2, 1]), "c": 3.0}, (None, {"x": np.array([0.5, 9]), "c": None})
    found = gradx.minimize(fn, start, gradx.frozen(gradx.lbfgs(), "c"), bounds=bounds)
    assert found.converged and found.x["c"] == 3
    np.testing.assert_allclose(found.x["x"], [0.5, 0.25], atol=1e-3)


def test_evaluations_are_counted_and_not_repeated():
    seen = []

    def watched(x):
        jax.debug.callback(lambda x: seen.append(tuple(x.tolist())), x)
        return rosenbrock(x)

    found = jax.block_until_ready(gradx.minimize(watched, np.array([-1.2, 1]), gradx.lbfgs(), max_steps=10))
    jax.effects_barrier()
    # The last point is visited again for its Hessian, which counts as two.
    assert len(seen) - 1 == len(set(seen)) == found.evaluations - 2


def test_bounds_that_cross_inside_jit_give_a_status():
    found = jax.jit(lambda low: gradx.minimize(jnp.square, 1.0, bounds=(low, 2.0)))(3.0)
    assert found.status is Status.CROSSED_BOUNDS and not found.converged and "bound" in found.message


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"fn": jnp.square}, ValueError, r"scalar, but returned an array of shape \(2,\)"),
        ({"fn": lambda x: (x[0], x)}, TypeError, "scalar, but returned a tuple"),
        ({"fn": lambda x: x[0] * 1j}, TypeError, "real floating-point"),
        ({"x0": {}}, ValueError, "no numbers"),
        ({"bounds": ([0, 3], [1, 2])}, ValueError, "bounds cross.*3.0.*2.0"),
        ({"bounds": (np.nan, 1)}, ValueError, "bounds cross"),
        ({"bounds": (np.zeros(3), None)}, ValueError, r"shape \(3,\)"),
        ({"bounds": [(0, 1), (2, 3)]}, TypeError, "SciPy"),
        ({"bounds": ((0, 1), (2, 3))}, TypeError, "SciPy"),
        ({"tol": -1}, ValueError, "tol"),
        ({"max_steps": -1}, ValueError, "max_steps"),
        ({"args": np.ones(2)}, TypeError, "tuple"),
        ({"optimizer": gradx.adam}, TypeError, "Call it"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    with pytest.raises(error, match=words):
        gradx.minimize(**{"fn": rosenbrock, "x0": np.ones(2)} | changes)

"""`minimize` as a scientist uses it, against closed forms, certified answers and SciPy."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import gradx
from gradx import Status
from gradx.drivers.tracing import trace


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
    "tail of exp": (lambda x: jnp.sum(jnp.exp(x)), (1, -2), Status.STALLED, None),
    "underflow at the start": (lambda x: jnp.exp(x[0]) + x[1] ** 2, (-900, 2), Status.STALLED, None),
    "slanted tail": (
        lambda x: 3 + jnp.exp(x[0] - x[1]) + (x[0] + x[1] - 1) ** 2,
        (1, 2),
        Status.STALLED,
        None,
    ),
    "saturation": (lambda x: (jax.nn.sigmoid(x[0]) - 1) ** 2 + x[1] ** 2, (0, 2), Status.STALLED, None),
    "on an inflection": (lambda x: x[0] ** 3 + x[0] ** 4 + x[1] ** 2, (0, 0), Status.CONVERGED, (0.75, 0)),
    "on a flat minimum": (lambda x: 1 + jnp.sum(x**4), (0, 0), Status.CONVERGED, (0, 0)),
    "a product": (lambda x: 1 + (x[0] * x[1] - 3) ** 2, (1, 2), Status.CONVERGED, None),
    "a product with a log": (lambda x: 1 + (x[0] * jnp.exp(x[1]) - 3) ** 2, (1, 2), Status.CONVERGED, None),
    "a zero column": (lambda x: (x @ jnp.array([1.0, 0]) - 2) ** 2 + 1, (1, 5), Status.CONVERGED, (2, 5)),
    "tiny answer": (lambda x: jnp.sum((x - 2e-12) ** 2), (1, 0), Status.CONVERGED, (2e-12, 2e-12)),
    "huge answer": (lambda x: jnp.sum(jnp.cosh(x * 1e-15 - 1)), (0, 0), Status.CONVERGED, (1e15, 1e15)),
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


def saddle(x):
    return jnp.sum((x[1:] - 1) ** 2) - x[0] ** 2 + x[0] ** 4


def slanted_saddle(x):
    along = jnp.sum(x[::2]) - jnp.sum(x[1::2])
    return jnp.sum((x[2:] - x[:-2]) ** 2) + (x[0] + x[1]) ** 2 + ((along / len(x)) ** 2 - 1) ** 2


def softmax_fit(x):
    """Its minimum is 0, by terms that cancel, and any number may be added to all variables."""
    shares = jax.nn.softmax(jnp.sin(jnp.arange(len(x))))
    return jnp.sum(shares * (jnp.log(shares) - jax.nn.log_softmax(x)))


def rank_one(x):
    """It starts on a saddle. The best fit leaves the smaller of the two singular values, 3 and 1."""
    target = jnp.eye(len(x) - 2, 2) * jnp.array([3, 1])
    return jnp.sum((jnp.outer(x[2:], x[:2]) - target) ** 2)


def separable(x):
    return jnp.sum(jax.nn.softplus(-(x[1:] + 0.3 * x[:-1]) * (-1) ** jnp.arange(len(x) - 1)))


def partly_separable(x):
    """Every difference of neighbours is pinned down by both labels, but their sum sees only one."""
    gaps = jnp.diff(x)
    return jnp.sum(jax.nn.softplus(gaps) + jax.nn.softplus(-gaps)) + jax.nn.softplus(-jnp.sum(x))


# Each function's lowest value, or None if it has no minimum.
LOWEST = {
    saddle: -0.25,
    slanted_saddle: 0,
    softmax_fit: 0,
    rank_one: 1,
    separable: None,
    partly_separable: None,
}


@jax.jit
def solve_from_zeros(x0, index, factor):
    return gradx.minimize(lambda x: factor * jax.lax.switch(index, list(LOWEST), x), x0)


@pytest.mark.parametrize("fn", LOWEST)
@pytest.mark.parametrize(("size", "dtype"), [(300, np.float32), (301, np.float32), (301, np.float64)])
@pytest.mark.thorough
def test_the_verdict_is_the_same_at_any_size_and_scale(fn, size, dtype):
    for factor in (1, 1e-15, 1e15):
        with jax.enable_x64(dtype == np.float64):
            found = solve_from_zeros(np.zeros(size, dtype), list(LOWEST).index(fn), dtype(factor))
        assert found.converged == (LOWEST[fn] is not None), (factor, found.status)
        if found.converged:
            np.testing.assert_allclose(
                float(found.value) / factor, LOWEST[fn], atol=200 * np.finfo(dtype).eps
            )


def test_a_saddle_among_many_variables_is_left_in_any_units():
    """Two factors start at 0. Only 4 of the 10,000 directions lead down, to the best fit of rank 1."""
    rng, size = np.random.default_rng(0), 10_000
    data = np.outer(rng.normal(size=size - 4), rng.normal(size=4)) + 0.3 * rng.normal(size=(size - 4, 4))
    lowest = np.sum(np.linalg.svd(data, compute_uv=False)[1:] ** 2)

    def fn(x, unit):
        x = x / unit
        return jnp.sum((x[4:, None] * x[:4] - data) ** 2)

    for spread in (0, 1, 2, 3, 4, 5, 6):
        found = gradx.minimize(fn, np.zeros(size), args=(10 ** rng.uniform(-spread, spread, size),))
        assert found.converged, spread
        np.testing.assert_allclose(found.value, lowest, rtol=1e-4)


def test_a_large_problem_takes_about_as_many_steps_as_scipy():
    """L-BFGS-B takes 37. Rounding alone moves this count between 37 and 52."""

    def fn(x):
        return jnp.sum(rosenbrock(x.reshape(-1, 2).T))

    found = gradx.minimize(fn, np.tile([-1.2, 1], 5000))
    assert found.converged and found.steps <= 2 * 37
    np.testing.assert_allclose(found.x, 1, rtol=1e-4)


def test_a_mixture_with_softmax_weights_converges_in_float32():
    def fn(p, data):
        logs = jax.nn.log_softmax(p[0]) - p[2] - ((data[:, None] - p[1]) * jnp.exp(-p[2])) ** 2 / 2
        return -jnp.sum(jax.nn.logsumexp(logs, axis=1))

    centres, start = np.repeat([-9.0, 0, 9], [60, 90, 150]), np.array([[0, 0, 0], [-7, 1, 8], [0, 0, 0.0]])
    for data in centres + np.random.default_rng(0).normal(size=(20, 300)):
        found = gradx.minimize(fn, start, args=(data,))
        assert found.converged
        # The groups are so far apart that the answer is their shares and means.
        np.testing.assert_allclose(jax.nn.softmax(found.x[0]), [0.2, 0.3, 0.5], atol=1e-3)
        np.testing.assert_allclose(found.x[1], [data[centres == c].mean() for c in (-9, 0, 9)], atol=5e-3)


def test_a_spread_that_shrinks_until_the_hessian_overflows_is_no_minimum():
    data = np.array([[0, 0, 0], [-1, 0.5, 2]])

    def fn(p):
        return jnp.sum(((data - p[0]) * jnp.exp(-p[1])) ** 2 / 2 + p[1])

    for mean in (0.3, 0.7, 1, 2):
        assert not gradx.minimize(fn, np.array([mean, 0.0]).repeat(2).reshape(2, 2, 1)).converged


def peak(p, data, background):
    return jnp.sum(
        (p[0] * jnp.exp(-(((jnp.arange(201) / 2 - p[1]) / p[2]) ** 2)) + background * p[3] - data) ** 2
    )


@pytest.mark.parametrize("wide", [False, True])
def test_a_peak_is_found_at_any_scale_and_not_claimed_when_it_is_missed(wide):
    shape, noise = np.exp(-((np.arange(201) / 2 - 30) ** 2) / 4), np.random.default_rng(0).normal(size=201)
    with jax.enable_x64(wide):
        fit = jax.jit(lambda start, *args: gradx.minimize(peak, start, args=args))
        for height in (1, 2e-15, 2e15):
            found = fit(np.array([height / 2, 29, 3, 0]), height * (shape + 0.2 + 1e-3 * noise), 1.0)
            assert found.converged, height
            np.testing.assert_allclose(found.x, [height, 30, 2, 0.2 * height], rtol=3e-3)
        for centre, width in itertools.product((60, 75, 90, 130, 300, -200), (0.5, 1, 3, 50)):
            found = fit(np.array([1.0, centre, width, 0]), shape, 0.0)
            assert not found.converged or found.value < 1e-6, (centre, width, found)
        # From here the curvature is a few times the smallest float32, and the gradient has underflowed.
        found = fit(np.array([0.64491, 176.60263, 11.51844, 0]), shape, 0.0)
        assert not found.converged or found.value < 1e-6, found
        # On a level that the model lacks, a missed peak widens without end. One that converges is a true minimum.
        for centre, width in itertools.product((130, 300, -200), (10, 50)):
            found = fit(np.array([1.0, centre, width, 0]), shape + 3, 0.0)
            assert not found.converged or np.abs(found.x).max() < 1e5, (centre, width, found)


def test_a_redundant_product_converges_however_far_its_answer_is():
    starts = 10 ** np.random.default_rng(0).uniform(-2, 2, (20, 3))
    runs = jax.vmap(lambda x0: gradx.minimize(lambda x: 1 + (x.prod() / 1e9 - 3) ** 2, x0))(starts)
    assert runs.converged.all()
    np.testing.assert_allclose(runs.x.prod(axis=1), 3e9, rtol=2e-3)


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


def hidden_by_rounding(model, x, y, best, eps):
    """How far each variable may be from `best` before the sum of squares rises by more than its rounding.

    Rounding moves each prediction as a relative change of `eps` in every variable would. The rise along the flattest
    way to a distance d in variable i is d² / (JᵀJ)⁻¹ᵢᵢ, for the Jacobian J.
    """
    with jax.enable_x64():
        predict = functools.partial(model, x=np.array(x))
        residuals, jacobian = predict(np.array(best)) - np.array(y), jax.jacfwd(predict)(np.array(best))
    relative = np.asarray(jacobian) * best
    rounding = 2 * eps * np.abs(np.asarray(residuals)) @ np.abs(relative).sum(axis=1)
    return np.abs(best) * np.sqrt(rounding * np.diag(np.linalg.inv(relative.T @ relative)))


@pytest.mark.parametrize(("case", "wide"), [(MISRA, False), (BOX_BOD, False), (MGH10, True)])
def test_certified_fits_from_far_starts(case, wide):
    model, x, y, start, certified = case
    with jax.enable_x64(wide):
        fit = gradx.minimize(lambda b: jnp.sum((model(b, np.array(x)) - np.array(y)) ** 2), np.array(start))
    assert fit.converged and str(fit.status) == "converged"
    allowed = hidden_by_rounding(model, x, y, certified, np.finfo(fit.x.dtype).eps)
    np.testing.assert_array_less(np.abs(np.asarray(fit.x) - certified), allowed)
    np.testing.assert_array_less(allowed / certified, 2e-6 if wide else 2e-3)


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


@pytest.fixture
def compilations():
    names = []

    def note(event, _, fun_name="", **__):
        names.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


def tilted_bowl(x, matrix, centre, tilt):
    return jnp.sum(jnp.dot(matrix, x - centre) ** 2) + jnp.dot(tilt, x)


@pytest.mark.parametrize(("size", "seeds"), [(8, 20), (320, 1)])
def test_bounded_badly_scaled_least_squares(size, seeds, x64, compilations):
    """The tilt presses the centre against its bounds. Each seed passes a new function, and one compiles."""
    for rng in map(np.random.default_rng, range(seeds)):
        scale, expected = 10 ** rng.uniform(-3, 3, size), np.clip(rng.uniform(-0.5, 1.5, size), 0, 1)
        tilt = rng.uniform(0, 9, size) * scale * (1.0 * (expected == 0) - (expected == 1))
        matrix = rng.normal(size=(2 * size, size)) * scale
        fn = functools.partial(tilted_bowl, matrix=matrix, centre=expected / scale, tilt=tilt)
        found = gradx.minimize(fn, np.ones(size), bounds=(0, 1 / scale))
        assert found.converged and found.steps < 300
        np.testing.assert_allclose(found.x * scale, expected, atol=1e-6)
    assert sum("_solve" in name for name in compilations) == 1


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


@pytest.mark.thorough
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product((jax.jacfwd, jax.jacrev), repeat=2)))
def test_a_run_that_is_cut_short_has_no_second_derivative(outer, inner):
    def solve(centre):
        return gradx.minimize(lambda x: jnp.cosh(x - centre), 1.0, max_steps=1).x

    assert np.isnan(jax.jit(outer(inner(solve)))(4.0))


def test_a_run_that_is_cut_short_has_no_derivatives():
    def run(inputs, steps):
        rate, start, centre = inputs
        found = gradx.minimize(lambda x: (x - centre) ** 2 + centre, start, gradx.adam(rate), max_steps=steps)
        return jnp.stack([found.x, found.value])

    for differentiate in (jax.jacfwd, jax.jacrev):
        jacobian = jax.jit(differentiate(run))
        assert np.isnan(jacobian(jnp.array([0.1, 1, 3]), 5)).all()
        np.testing.assert_allclose(jacobian(jnp.array([0.1, 1, 3]), 999), [[0, 0, 1]] * 2, atol=5e-3)


def test_a_failed_run_does_not_spoil_the_derivative_of_another():
    def runs(centre):
        def run(steps):
            return gradx.minimize(lambda x: jnp.cosh(x - centre), 1.0, max_steps=steps)

        return jax.vmap(run)(jnp.array([1, 99])).x

    np.testing.assert_allclose(jax.jit(jax.jacrev(runs))(4.0), [np.nan, 1], rtol=1e-5)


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
    # The first and last points are visited again for their Hessians, which count as two each.
    assert len(seen) - 2 == len(set(seen)) == found.evaluations - 4


def test_bounds_that_cannot_be_scipys_pairs_are_lower_and_upper():
    # Along y = -1, the slope 400 x³ + 402 x - 2 vanishes near 1 / 201.
    for bounds, expected in (((2, 2), (5, 5)), (2, 4)), (((0, -9), (0.5, -1)), (1 / 201, -1)):
        np.testing.assert_allclose(
            gradx.minimize(rosenbrock, (2.0, 0.0), bounds=bounds).x, expected, atol=2e-3
        )


def test_bounds_that_cross_inside_jit_give_a_status():
    found = jax.jit(lambda low: gradx.minimize(jnp.square, 1.0, bounds=(low, 2.0)))(3.0)
    assert found.status is Status.CROSSED_BOUNDS and not found.converged and "bound" in found.message


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"fn": jnp.square}, ValueError, r"scalar, but it returned an array of shape \(2,\)"),
        ({"fn": lambda x: (x[0], x)}, TypeError, "scalar, but it returned a tuple"),
        ({"fn": lambda x: x[0] * 1j}, TypeError, "real floating-point"),
        ({"x0": {}}, ValueError, "no numbers"),
        ({"bounds": ([0, 3], [1, 2])}, ValueError, "bounds cross.*3.0.*2.0"),
        ({"bounds": (np.nan, 1)}, ValueError, "bounds cross"),
        ({"bounds": (np.zeros(3), None)}, ValueError, r"shape \(3,\)"),
        ({"bounds": [(0, 1), (2, 3)]}, TypeError, "SciPy"),
        ({"bounds": ((0, 1), (2, 3))}, TypeError, "SciPy"),
        ({"x0": (2.0, 0.0), "bounds": ((-5, 5), (-5, 5))}, TypeError, "SciPy"),
        ({"x0": [2.0, 0.0], "bounds": ([0, None], [1, 7])}, TypeError, "SciPy"),
        ({"x0": (np.ones(()), 0.0), "bounds": ((-5, 5), (0, 9))}, TypeError, "SciPy"),
        ({"bounds": ([-5, 5], [-5, 5])}, TypeError, "SciPy"),
        ({"tol": -1}, ValueError, "tol"),
        ({"max_steps": -1}, ValueError, "max_steps"),
        ({"args": np.ones(2)}, TypeError, "tuple"),
        ({"optimizer": gradx.adam}, TypeError, "Call it"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    with pytest.raises(error, match=words):
        gradx.minimize(**{"fn": rosenbrock, "x0": np.ones(2)} | changes)

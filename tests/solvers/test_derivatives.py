"""Derivatives of a minimum where the function has rules of its own, or another run has failed."""

import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint

import gradx
from tests.training.problems import compilations


def doubling(slope):
    """2 c, whose derivative is said to be `slope(c)`."""
    function = jax.custom_jvp(lambda c: 2 * c)
    function.defjvp(lambda c, dc: (function(*c), slope(*c) * dc[0]))
    return function


def doubling_in_reverse(slope):
    function = jax.custom_vjp(lambda c: 2 * c)
    function.defvjp(lambda c: (2 * c, c), lambda c, cotangent: (slope(c) * cotangent,))
    return function


def minimum_at(function):
    return lambda c: gradx.minimize(lambda p: (p - function(c)) ** 2, 0.0).x


def grad_of_lanes(function):
    return jax.grad(lambda c: jax.vmap(function)(jnp.stack([c, c]))[0])


@pytest.mark.parametrize(
    ("make", "differentiate"),
    [
        (doubling, jax.grad),
        (doubling_in_reverse, jax.grad),
        pytest.param(doubling, jax.jacfwd, marks=pytest.mark.thorough),
        pytest.param(doubling, grad_of_lanes, marks=pytest.mark.thorough),
        pytest.param(doubling, lambda f: jax.grad(jax.jit(f)), marks=pytest.mark.thorough),
    ],
)
def test_a_new_rule_for_a_constant_is_seen(make, differentiate):
    for slope in (2.0, 3.0):
        found = differentiate(minimum_at(make(lambda c, slope=slope: slope)))(1.0)
        np.testing.assert_allclose(found, slope, rtol=1e-5)


def test_an_equal_rule_compiles_nothing():
    for lanes in (jax.grad, grad_of_lanes):
        lanes(minimum_at(doubling(lambda c: 3.0)))(1.0)
        with compilations() as names:
            found = lanes(minimum_at(doubling(lambda c: 3.0)))(2.0)
        assert names == []
        np.testing.assert_allclose(found, 3, rtol=1e-5)


@pytest.mark.thorough
def test_a_new_rule_is_seen_at_any_depth():
    for slope in (2.0, 3.0):
        function = doubling(doubling(doubling(lambda c, slope=slope: slope)))
        np.testing.assert_allclose(jax.jacfwd(jax.hessian(minimum_at(function)))(1.0), slope, rtol=1e-4)


def test_a_line_search_sees_a_new_rule():
    def value_after_a_step(c, function):
        tx, x, fn = gradx.lbfgs(), jnp.zeros(()), lambda x: (x - 1) ** 2 + function(c)
        value, grad = jax.value_and_grad(fn)(x)
        return gradx.tree.get(tx.update(grad, tx.init(x), x, value=value, grad=grad, value_fn=fn)[1], "value")

    for slope in (2.0, 3.0):
        found = jax.jacfwd(value_after_a_step)(1.0, doubling(lambda c, slope=slope: slope))
        np.testing.assert_allclose(found, slope, rtol=1e-5)


def decay_by_odeint(rate):
    return odeint(lambda y, t, rate: -rate * y, 1.0, jnp.array([0.0, 1.0]), rate, rtol=1e-10, atol=1e-10)[1]


def decay_by_diffrax(rate):
    term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
    return diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 1.0, 1e-3, 1.0, rate, max_steps=1024).ys[0]


@jax.custom_vjp
def decay_by_numpy(rate):
    return jax.pure_callback(lambda rate: np.exp(-np.asarray(rate)), rate, rate, vmap_method="sequential")


decay_by_numpy.defvjp(lambda rate: (decay_by_numpy(rate),) * 2, lambda y, cotangent: (-y * cotangent,))


@pytest.mark.parametrize(
    "decay", [decay_by_odeint, decay_by_numpy, pytest.param(decay_by_diffrax, marks=pytest.mark.thorough)]
)
def test_a_function_with_no_forward_mode(decay):
    """The best first rate is -log(seen) - second, and the second is held by its bound."""

    def fitted(seen, floor):
        def fn(rates):
            return (decay(rates[0] + rates[1]) - seen) ** 2 + seen * rates[1]

        found = gradx.minimize(fn, jnp.array([0.5, 0.3]), bounds=(jnp.stack([-9, floor]), None))
        return found.x[0] + 10 * found.value

    # The Hessian comes from differences, which leave eps^(2/3), and the minimum is known to √eps, or 3e-4.
    found = jax.jit(jax.grad(fitted, (0, 1)))(0.4, 0.2)
    np.testing.assert_allclose(found, [-1 / 0.4 + 10 * 0.2, -1 + 10 * 0.4], rtol=5e-3)


def test_a_constant_that_stays_is_not_differentiated():
    weights = np.array([0.0, 4.0])

    def solve(centre):
        return gradx.minimize(lambda x: jnp.sum(jnp.sqrt(weights) * (x - centre) ** 2), 0.0).x

    np.testing.assert_allclose(jax.jacfwd(solve)(3.0), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("size", "outer", "inner"),
    [
        (1, jax.jacrev, jax.jacrev),
        pytest.param(1, jax.jacrev, jax.jacfwd, marks=pytest.mark.thorough),
        pytest.param(301, jax.jacfwd, jax.jacrev, marks=pytest.mark.thorough),
    ],
)
def test_a_lane_of_nan_adds_nothing_to_the_derivatives_by_a_shared_input(size, outer, inner):
    def lanes(shared):
        def run(own):
            found = gradx.minimize(
                lambda x: jnp.sum((x - jnp.sqrt(own * shared)) ** 2) + shared, jnp.ones(size)
            )
            return found.x[0] + found.value

        return jax.vmap(run)(jnp.array([1.0, -1.0]))

    np.testing.assert_allclose(jax.jit(jax.jacrev(lanes))(4.0), [1.25, np.nan], rtol=1e-4)
    second = jax.jit(outer(inner(lambda shared: lanes(shared)[0])))(4.0)
    np.testing.assert_allclose(second, -1 / 32, atol=1e-5 * size)  # Terms of each variable cancel.


def test_the_first_call_of_a_process_may_be_under_an_eager_transformation():
    script = (
        "import jax, gradx\n"
        "scaled = lambda c: c * gradx.minimize(lambda x: (x - 2) ** 2, 0.0).x\n"
        "print(jax.vmap(jax.grad(scaled))(jax.numpy.ones(1))[0])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(float(result.stdout), 2, rtol=1e-5)

"""The textbook presets against reference values, and against their recursions written out in NumPy."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.conventions import keras, pytorch, textbook

pytestmark = pytest.mark.usefixtures("x64")

START, CURVATURE = np.array([2.0, 1.0]), np.array([1.0, 25.0])


def step(tx, params, state):
    updates, state = tx.update(CURVATURE * params, state, params)
    return gradx.apply_updates(params, updates), state


def path(tx, steps):
    """θ after each step on (θ₁² + 25 θ₂²) / 2."""

    def advance(carry, _):
        params, state = step(tx, *carry)
        return (params, state), gradx.eval_params(tx, state, params)

    return jax.lax.scan(advance, (START, tx.init(START)), length=steps)[1]


HEAVY_BALL, LIBRARY_NESTEROV = (1.779424, -0.73), (1.689056656, -0.404875)
REFERENCE = {  # θ after three steps at t = 0.02, and at t = 0.02 / k
    "gradient descent": (textbook.gradient_descent, (1.882384, 0.125), (1.927464, 0.3125)),
    "textbook momentum": (textbook.momentum, HEAVY_BALL, (1.841664, -0.58)),
    "Keras momentum": (lambda t: keras.sgd(t, 0.9), HEAVY_BALL, (1.841664, -0.58)),
    "PyTorch momentum": (lambda t: pytorch.sgd(t, 0.9), HEAVY_BALL, (1.887024, -0.085)),
    "textbook Nesterov": (textbook.nesterov, (1.78211824, -0.20125), (1.84267704, -0.315625)),
    "Keras Nesterov": (lambda t: keras.sgd(t, 0.9, True), LIBRARY_NESTEROV, (1.786802376, -0.6334375)),
    "PyTorch Nesterov": (
        lambda t: pytorch.sgd(t, 0.9, nesterov=True),
        LIBRARY_NESTEROV,
        (1.827431976, -0.2486875),
    ),
    "Adagrad": (textbook.adagrad, (1.954475883, 0.954643697), (1.969137648, 0.969196284)),
    "RMSProp": (textbook.rmsprop, (0.766922601, 0.061432498), (1.096142718, 0.208668781)),
    "Adam": (textbook.adam, (1.940020206, 0.940042658), (1.963339696, 0.963346663)),
}


@pytest.mark.parametrize("method", REFERENCE)
def test_reference_values(method):
    preset, *expected = REFERENCE[method]
    run = jax.jit(lambda power: path(preset(lambda count: 0.02 / (count + jnp.float64(1)) ** power), 3)[-1])
    np.testing.assert_allclose([run(0.0), run(1.0)], expected, rtol=0, atol=1e-8)


SCHEDULES = {
    "learning_rate": lambda k: 0.02 / (1 + 0.1 * k) + 0.002 * (k % 3),
    "momentum": lambda k: 0.5 + 0.1 * (k % 5),
    "decay": lambda k: 0.95 - 0.1 * (k % 4),
    "b1": lambda k: 0.9 - 0.05 * (k % 3),
    "b2": lambda k: 0.99 - 0.02 * (k % 4),
    "eps": lambda k: 0.01 * (1 + k % 2),
}


def on_float_steps(schedule):
    return lambda count: schedule(jnp.asarray(count, float))


def literal(method, steps, schedules=SCHEDULES):
    theta, v, s, r = START, 0.0, 0.0, 0.0
    for k in range(1, steps + 1):
        t, gamma, rho, b1, b2, eps = (schedule(k - 1) for schedule in schedules.values())
        g = CURVATURE * (theta - gamma * v if method == "nesterov" else theta)
        if method == "gradient_descent":
            d = t * g
        elif method in ("momentum", "nesterov"):
            d = v = gamma * v + t * g
        elif method == "adagrad":
            s = s + g**2
            d = t * g / np.sqrt(s + eps)
        elif method == "rmsprop":
            s = rho * s + (1 - rho) * g**2
            d = t * g / np.sqrt(s + eps)
        elif method == "adadelta":
            s = rho * s + (1 - rho) * g**2
            d = g * np.sqrt(r + eps) / np.sqrt(s + eps)
            r = rho * r + (1 - rho) * d**2
        else:
            v, s = b1 * v + (1 - b1) * g, b2 * s + (1 - b2) * g**2
            v_hat = v / (1 - b1**k)
            if method == "nadam":
                v_hat = b1 * v / (1 - b1 ** (k + 1)) + (1 - b1) * g / (1 - b1**k)
            d = t * v_hat / np.sqrt(s / (1 - b2**k) + eps)
        theta = theta - d
        yield theta


@pytest.mark.parametrize("method", textbook.__all__)
def test_equals_the_recursion_under_schedules(method):
    preset = getattr(textbook, method)
    tx = preset(**{name: on_float_steps(SCHEDULES[name]) for name in inspect.signature(preset).parameters})
    np.testing.assert_allclose(path(tx, 40), list(literal(method, 40)), rtol=0, atol=1e-12)


def test_defaults_that_the_reference_values_leave_open():
    assert textbook.adadelta() == textbook.adadelta(0.95, 1e-6)
    assert textbook.nadam(0.1) == textbook.nadam(0.1, 0.9, 0.999, 1e-6)


@pytest.mark.parametrize("injected", [False, True])
def test_nesterov_stays_exact_when_the_momentum_is_changed_by_hand(injected):
    """The params are already placed for step 3 when the change comes, so it holds from step 4."""
    schedules = SCHEDULES | {"learning_rate": lambda k: 0.02, "momentum": lambda k: 0.9 if k < 3 else 0.3}
    tx = (gradx.inject_hyperparams(textbook.nesterov) if injected else textbook.nesterov)(0.02, 0.9)
    params, state = START, tx.init(START)
    for k, theta in enumerate(literal("nesterov", 6, schedules), 1):
        params, state = step(tx, params, state)
        if k == 2 and injected:
            state.hyperparams["momentum"] = 0.3
        elif k == 2:
            tx = gradx.replace(tx, momentum=0.3)
        np.testing.assert_allclose(gradx.eval_params(tx, state, params), theta, rtol=0, atol=1e-12)

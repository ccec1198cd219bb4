import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.helpers import assert_close

COUNTS = np.arange(130, dtype=np.int32)
WARM = {"init_value": 0.1, "peak_value": 2.0, "warmup_steps": 10}
FALL = {"transition_steps": 7, "decay_rate": 0.8, "transition_begin": 5, "end_value": 0.2}
CYCLE = {
    "transition_steps": 100,
    "peak_value": 2.0,
    "pct_start": 0.25,
    "div_factor": 10.0,
    "final_div_factor": 50.0,
}
TABLE = {"init_value": 2.0, "boundaries_and_scales": {40: 3.0, 10: 0.1}}
CASES = [
    ("constant_schedule", {"value": 0.3}),
    ("linear_schedule", {"init_value": 1.0, "end_value": 0.1, "transition_steps": 50, "transition_begin": 9}),
    (
        "polynomial_schedule",
        {"init_value": 1.0, "end_value": 0.1, "power": 1.5, "transition_steps": 50, "transition_begin": 9},
    ),
    ("exponential_decay", {"init_value": 1.0} | FALL),
    ("exponential_decay", {"init_value": 0.1, "staircase": True} | FALL | {"decay_rate": 1.1}),
    ("cosine_decay_schedule", {"init_value": 2.0, "decay_steps": 90, "alpha": 0.1, "exponent": 1.5}),
    ("warmup_constant_schedule", WARM),
    ("warmup_cosine_decay_schedule", WARM | {"decay_steps": 90, "end_value": 0.05, "exponent": 2.0}),
    ("warmup_exponential_decay_schedule", WARM | FALL | {"staircase": True}),
    ("linear_onecycle_schedule", CYCLE | {"pct_final": 0.75}),
    ("cosine_onecycle_schedule", CYCLE),
    ("piecewise_constant_schedule", TABLE),
    ("piecewise_interpolate_schedule", TABLE | {"interpolate_type": "linear"}),
    ("piecewise_interpolate_schedule", TABLE | {"interpolate_type": "cosine"}),
    ("sgdr_schedule", {"cosine_kwargs": [WARM | {"decay_steps": 40}, WARM | {"decay_steps": 60}]}),
    (
        "join_schedules",
        {"schedules": [lambda n: 1.0 + n, lambda n: 0.5 * n, lambda n: 7.0], "boundaries": [20, 70]},
    ),
]
STABLE = [
    (
        "warmup_stable_decay_schedule",
        WARM | {"stable_steps": 20, "decay_steps": 40, "end_value": 0.4, "decay_shape": shape},
    )
    for shape in ("linear", "cosine", "sqrt")
]


@pytest.mark.parametrize("defaults", [False, True])
@pytest.mark.parametrize(("name", "arguments"), CASES)
def test_same_numbers_as_optax(name, arguments, defaults):
    parameters = inspect.signature(getattr(optax, name)).parameters
    arguments = {
        k: v for k, v in arguments.items() if not defaults or parameters[k].default is inspect.Parameter.empty
    }
    ours = getattr(gradx, name)(**arguments)
    if name == "piecewise_interpolate_schedule" and defaults:  # Optax's raises without boundaries.
        expected = np.full(len(COUNTS), 2.0)
    else:
        expected = jax.jit(jax.vmap(getattr(optax, name)(**arguments)))(COUNTS)
    assert_close(jax.jit(jax.vmap(ours))(COUNTS), expected)
    assert_close(ours(17), expected[17])


@pytest.mark.parametrize(("name", "arguments"), CASES + STABLE)
def test_every_number_can_be_batched_and_differentiated(name, arguments):
    numbers = {key: value for key, value in arguments.items() if type(value) in (int, float)}
    lanes = [numbers] + [
        numbers | {key: value + 3 if isinstance(value, int) else value * 0.5}
        for key, value in numbers.items()
    ]

    def values(numbers):
        return jax.vmap(getattr(gradx, name)(**arguments | numbers))(COUNTS)

    with jax.numpy_dtype_promotion("strict"):
        batch = jax.tree.map(lambda *lane: np.array(lane), *lanes)
        batched = jax.jit(jax.vmap(values, axis_size=len(lanes)))(batch)
    one_by_one = [
        [getattr(gradx, name)(**arguments | lane)(int(count)) for count in COUNTS[::9]] for lane in lanes
    ]
    assert_close(batched[:, ::9], np.array(one_by_one))
    chex.assert_tree_all_finite(jax.jit(jax.grad(lambda n: values(n).sum()))(jax.tree.map(float, numbers)))


@pytest.mark.parametrize(("name", "arguments"), CASES[:-1] + STABLE)
def test_past_the_end_the_last_value_holds(name, arguments):
    schedule = getattr(gradx, name)(**arguments)
    assert schedule(jnp.int32(2**31 - 1)) == pytest.approx(schedule(1000))


def test_warmup_stable_decay():
    values = [
        [gradx.warmup_stable_decay_schedule(**case)(n) for n in (0, 5, 10, 30, 40, 70, 99)]
        for _, case in STABLE
    ]
    quarter = [1.6, 0.4 + 0.8 * (1 + np.cos(np.pi / 4)), 1.2]
    assert_close(np.array(values), np.array([[0.1, 1.05, 2, 2, value, 0.4, 0.4] for value in quarter]))


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (gradx.warmup_constant_schedule(0, 1, 0), [1, 1, 1]),
        (gradx.warmup_cosine_decay_schedule(0, 1, 0, 10), [1, 0.5, 0]),
        (gradx.warmup_cosine_decay_schedule(0, 1, 10, 10, 0.2), [0, 0.5, 0.2]),
        (gradx.warmup_cosine_decay_schedule(0, 0, 0, 10, 1), [0, 0.5, 1]),
        (gradx.warmup_exponential_decay_schedule(0, 1, 0, 0, 0.5), [1, 1, 1]),
        (gradx.warmup_stable_decay_schedule(0, 1, 0, 6, 0), [1, 1, 0]),
        (gradx.linear_schedule(1, 0, 0), [1, 1, 1]),
        (gradx.cosine_onecycle_schedule(10, 1, 0, 10, 10), [1, 0.505, 0.01]),
        (gradx.linear_onecycle_schedule(10, 1, 0.5, 0.5, 10, 10), [0.1, 0.1, 0.01]),
        (gradx.linear_onecycle_schedule(10, 1, 0.5, 1, 10, 10), [0.1, 1, 0.01]),
    ],
)
def test_empty_phases(schedule, expected):
    assert_close(np.array([schedule(count) for count in (0, 5, 50)]), np.array(expected))


def test_boundaries_past_what_float32_can_count():
    schedule = gradx.linear_schedule(1, 0, 4, transition_begin=2**31 - 10)
    assert schedule(jnp.int32(2**31 - 9)) == 0.75


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gradx.linear_schedule(1, 0, -5), "transition_steps must be in"),
        (lambda: gradx.cosine_decay_schedule(1, 0), "decay_steps must be in"),
        (lambda: gradx.warmup_cosine_decay_schedule(0, 1, 100, 50), "at least warmup_steps"),
        (lambda: gradx.exponential_decay(float("nan"), 1, 0.5), "init_value"),
        (lambda: gradx.join_schedules([abs, abs], []), "2 schedules and 0 boundaries"),
        (lambda: gradx.join_schedules([abs, abs, abs], [9, 3]), "must not fall"),
        (lambda: gradx.piecewise_constant_schedule(1, {3: -1}), "scale must be in"),
        (lambda: gradx.cosine_onecycle_schedule(10, 1, pct_start=30), "pct_start"),
        (lambda: gradx.adam(gradx.linear_schedule(0, -1, 5)), "learning_rate must be in"),
        (lambda: gradx.adam(1, b1=gradx.linear_schedule(0.5, 2, 5)), "b1, at every step"),
    ],
)
def test_bad_values(make, message):
    with pytest.raises(ValueError, match=message):
        make()

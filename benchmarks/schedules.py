"""Schedules beside Optax's: one step's value, compiled and eagerly, and a million steps' values at once."""

from functools import partial

import jax
import jax.numpy as jnp
import optax

import gradx
from benchmarks import timing
from benchmarks.losses import compare

ARGUMENTS = {
    "linear_schedule": (1.0, 0.1, 1000),
    "polynomial_schedule": (1.0, 0.1, 2, 1000),
    "exponential_decay": (1.0, 1000, 0.5),
    "cosine_decay_schedule": (1.0, 1000),
    "warmup_constant_schedule": (0.0, 1.0, 100),
    "warmup_cosine_decay_schedule": (0.0, 1.0, 100, 1000),
    "warmup_exponential_decay_schedule": (0.0, 1.0, 100, 1000, 0.5),
    "piecewise_constant_schedule": (1.0, {200: 0.5, 700: 0.1}),
    "piecewise_interpolate_schedule": ("linear", 1.0, {200: 0.5, 700: 0.1}),
    "cosine_onecycle_schedule": (1000, 1.0),
    "linear_onecycle_schedule": (1000, 1.0),
    "sgdr_schedule": ([{"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 50, "decay_steps": 400}] * 3,),
}


def main():
    one, many = jnp.int32(345), jnp.arange(10**6) % 1200
    forms = {
        "jit": lambda schedule: partial(jax.jit(lambda count: schedule(count)), one),
        "vmap, a million steps": lambda schedule: partial(
            jax.jit(jax.vmap(lambda count: schedule(count))), many
        ),
        "eager": lambda schedule: partial(schedule, one),
    }
    timing.header("Schedules", "schedule", *forms)
    for name, arguments in ARGUMENTS.items():
        pair = [getattr(lib, name)(*arguments) for lib in (gradx, optax)]
        timing.row(f"`{name}`", *(compare(*map(form, pair)) for form in forms.values()))


if __name__ == "__main__":
    main()

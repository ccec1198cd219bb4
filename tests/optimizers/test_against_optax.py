"""Every optimizer and rule beside live Optax: its arguments, its defaults and its numbers."""

import inspect
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.helpers import (
    OPTAX_OPTIMIZERS,
    SHAPES,
    TWO_SHAPES,
    assert_close,
    assert_matches_optax,
    is_elementwise,
    random_tree,
    scan,
)

pytestmark = pytest.mark.filterwarnings("ignore:Specifying a key")

OPTIMIZERS = OPTAX_OPTIMIZERS
RULES = [
    name
    for name in gradx.rules.__all__
    if name not in ("snapshot", "reduce_on_plateau", "differentially_private_aggregate")
    and not name.startswith("per_example")
]
RULES = [name for name in RULES if not name.startswith("stateless")] + ["apply_every"]
# Optax's formulas for these are wrong: see test_faults.py, and the literal recursions below.
CORRECTED = {"adan", "scale_by_adan", "rprop", "scale_by_rprop"}


def matrices(shapes):
    return {name: len(shape) > 1 for name, shape in shapes.items()}


def draw(name, default, rng, shapes):
    """A valid value for the argument `name` that is not its default."""
    fixed = {
        "k": 3, "key": 7, "min_dim_size_to_factor": 3, "decay_offset": -2, "step_offset": -2, "threshold": 4.5,
        "mode": "smooth", "variant": "sps+", "axis": None, "seed": None, "factored": True, "eta_plus": 1.1,
        "step_size_fn": lambda count: 1 / (count + 1), "initial_scale": 1.5,
    }  # fmt: skip
    if name in fixed:
        return fixed[name]
    if "mask" in name:
        return matrices(shapes)
    if isinstance(default, bool):
        return not default
    if "dtype" in name:
        return jnp.float64
    if name.startswith("eps"):
        return rng.uniform(1e-4, 1e-2)
    return (
        rng.uniform(0.01, 0.1)
        if "learning_rate" in name or "weight_decay" in name
        else rng.uniform(0.5, 0.95)
    )


def arguments(name, drawn, shapes=SHAPES):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    parameters = inspect.signature(getattr(optax, name)).parameters.values()
    wanted = [p for p in parameters if p.name != "decay_rate_fn" and (drawn or p.default is p.empty)]
    values = {p.name: draw(p.name, p.default, rng, shapes) for p in wanted}
    return {"learning_rate": 1.0} | values if name == "adadelta" else values


def comparisons():
    """Each name at its defaults, and at drawn values if it has an optional argument."""
    for name in sorted({*OPTIMIZERS, *RULES} - CORRECTED):
        yield pytest.param(name, False, id=f"{name}-defaults")
        if arguments(name, drawn=True).keys() != arguments(name, drawn=False).keys():
            yield pytest.param(name, True, id=f"{name}-drawn")


@pytest.mark.parametrize(("name", "drawn"), list(comparisons()))
def test_same_numbers(name, drawn):
    shapes = TWO_SHAPES if is_elementwise(getattr(gradx, name)(**arguments(name, drawn))) else SHAPES
    values = arguments(name, drawn, shapes)
    if name == "scale_by_distance_over_gradients":
        values.pop("param_dtype", None)  # This comparison is in float32.
    if name in ("sm3", "scale_by_sm3", "scale_by_distance_over_gradients"):  # Optax's mishandle a 0-d leaf.
        params, grads = (
            random_tree(s, {k: v for k, v in SHAPES.items() if v}, n) for s, n in [(0, None), (1, 50)]
        )
        assert_close(*(scan(getattr(lib, name)(**values), params, grads)[2] for lib in (gradx, optax)))
    else:
        extra = {"value": 0.9} if "polyak" in name else {}
        assert_matches_optax(
            lambda lib: lib.chain(getattr(lib, name)(**values), lib.scale(0.3)), shapes=shapes, **extra
        )


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "rmsprop", "lion"])
def test_same_numbers_under_a_schedule(name):
    assert_matches_optax(
        lambda lib: getattr(lib, name)(lib.warmup_cosine_decay_schedule(0, 0.1, 10, 40, 0.01)),
        shapes=TWO_SHAPES,
    )


@pytest.mark.parametrize(
    "options", [{"b1": 1.0}, {"b2": 0.0}, {"b2": 1e-6}, {"b1": 0.99, "b2": 0.3}, {"mode": "refined"}]
)
def test_lion_at_its_edges(options):
    assert_matches_optax(lambda lib: lib.scale_by_lion(**options), shapes=TWO_SHAPES)


def test_fromage_under_a_schedule():
    assert_matches_optax(lambda lib: lib.fromage(lambda count: 0.5 / (count.astype(float) + 1)))


def test_adafactor_with_its_own_decay_function():
    options = {"min_dim_size_to_factor": 2, "decay_rate_fn": lambda step, rate: rate * step / (step + 1)}
    assert_matches_optax(lambda lib: lib.scale_by_factored_rms(**options))


def test_a_narrow_moment_is_stored_narrow():
    params, grads = random_tree(0, TWO_SHAPES), random_tree(1, TWO_SHAPES, steps=20)
    ours, theirs = (scan(lib.adam(0.1, mu_dtype=jnp.bfloat16), params, grads) for lib in (gradx, optax))
    assert ours[1].mu["kernel"].dtype == jnp.bfloat16
    assert_close(ours[2], theirs[2], atol=3e-3)


def test_adan_follows_its_recursion(x64):
    (b1, b2, b3), grads = (0.9, 0.8, 0.95), np.random.default_rng(0).normal(size=(50, 3))
    m = v = n = 0
    expected = []
    for k, (g, previous) in enumerate(zip(grads, [grads[0], *grads], strict=False), 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * (g - previous)
        n = b3 * n + (1 - b3) * (g + b2 * (g - previous)) ** 2
        expected.append(
            -0.1 * (m / (1 - b1**k) + b2 * v / (1 - b2**k)) / (np.sqrt(n / (1 - b3**k) + 1e-8) + 1e-8)
        )
    assert_close(scan(gradx.adan(0.1, b1, b2, b3), np.ones(3), grads)[2], np.array(expected), 1e-10, 0)


def test_adan_matches_optax_where_the_two_weights_coincide():
    assert_matches_optax(lambda lib: lib.adan(0.1, b2=0.5, weight_decay=0.1, mask=matrices(SHAPES)))


def test_rprop_keeps_the_state_that_optax_keeps_and_applies_it_at_once():
    params, grads = random_tree(0, TWO_SHAPES), random_tree(1, TWO_SHAPES, steps=50)
    (_, ours, updates), (_, theirs, _) = (
        scan(lib.rprop(0.1, 0.6, 1.3, 0.01, 0.2), params, grads) for lib in (gradx, optax)
    )
    assert_close(ours.step_sizes, theirs[0].step_sizes)
    assert_close(jax.tree.map(lambda steps: -np.asarray(steps)[-1], updates), theirs[0].prev_updates)


def test_per_example_clipping():
    grads = random_tree(0, steps=9)
    expected = jax.jit(optax.per_example_global_norm_clip)(grads, 8.5)
    assert_close(gradx.per_example_global_norm_clip(grads, 8.5), expected)
    with pytest.raises(ValueError, match="first axis"):
        gradx.per_example_global_norm_clip(random_tree(0), 1.0)


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.stateless(lambda updates, params: lib.tree.add_scale(updates, 0.1, params)),
        lambda lib: lib.stateless_with_tree_map(lambda update, param: -0.1 * update * jnp.cos(param)),
        lambda lib: lib.chain(lib.snapshot("size", lib.tree.norm), lib.sgd(0.1)),
    ],
)
def test_user_functions(make):
    assert_matches_optax(make)

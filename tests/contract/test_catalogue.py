"""Every entry of the catalogue against the whole contract."""

import inspect
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import gradx
from gradx.testing import check_transformation
from tests.catalogue import BY_NAME, CATALOGUE, DEFAULT
from tests.helpers import assert_close, is_elementwise, random_tree, thorough_except

every_entry = pytest.mark.parametrize("entry", CATALOGUE, ids=lambda entry: entry.name)
default_entries = pytest.mark.parametrize("name", thorough_except(DEFAULT, BY_NAME))

PARAMS = {
    "dense": {"kernel": np.random.default_rng(2).normal(size=(4, 3)), "bias": np.array([0.6, 1.3, -0.8])},
}
# Leaves of one shape share their kernels, and a second shape shows nothing of a rule that sees only entries.
ONE_SHAPE = {"dense": random_tree(1, {"kernel": (4, 3), "bias": (4, 3)})}

# What a refusal of each check must say. Any other error is a fault.
REFUSALS = {
    "complex": r"^TypeError: .* compares entries, so it cannot take the complex leaf at 'dense/",
    "differentiation": r"^TypeError: .*have no derivative|^ValueError: Reverse-mode .*lax\.while_loop",
    "odd_leaves": r"^ValueError: .* at 'unused' (has no gradient, but shares|is None\. PyTorch would stop)",
}


def loss(params):
    """Smooth and not quadratic, and with no exponential, which is slow to compile."""
    return sum(jnp.sum(jnp.sqrt(1 + (leaf + 0.3) ** 2)) for leaf in jax.tree.leaves(params))


def train(entry, arguments, params, grads=jax.grad(loss)):  # noqa: B008
    tx = entry.make(**arguments)

    def step(carry, _):
        params, state = carry
        gradients = grads(params)
        extra = entry.extra(gradients, params) if entry.extra else {}
        updates, state = tx.update(gradients, state, params, **extra)
        return (gradx.apply_updates(params, updates), state), None

    params, state = jax.lax.scan(step, (params, tx.init(params)), length=6)[0]
    return gradx.eval_params(tx, state, params)


@default_entries
def test_contract(name):
    """In one call, so that the checks share their compiled programs."""
    entry = BY_NAME[name]
    tx = entry.build()
    # The test of every argument covers these two more strictly.
    skip = {"vmap", "differentiation", *entry.refuses, *entry.exempt}
    # An elementwise rule gets float32 from the core whatever the params are, so bfloat16 speaks for both narrow types.
    if is_elementwise(tx) and name not in ("sgd", "adam", "lion"):
        skip.add("float16")
    params = ONE_SHAPE if tx.pipeline.sees_only_entries() else None
    check_transformation(tx, params=params, extra=entry.extra, skip=skip)
    for check, reason in entry.refuses.items():
        with pytest.raises(AssertionError) as caught:
            check_transformation(tx, extra=entry.extra, only=check)
        error = caught.value.__cause__
        assert re.search(REFUSALS[check], f"{type(error).__name__}: {error}"), reason


@default_entries
def test_every_argument_can_be_batched_and_differentiated(name, x64):
    """One program gives the params, the loss and its derivatives for a batch, in which lanes nudge one input each.

    Where the drivers would pack the params into one vector, so does this program. The plain run that it is
    compared with never does, so the same two programs show that packing changes nothing.
    """
    entry = BY_NAME[name]
    start = ravel_pytree(PARAMS)[0] if entry.build().pipeline.sees_only_entries() else PARAMS
    differentiable = "differentiation" not in entry.refuses | entry.exempt
    smooth = {key: value for key, value in entry.arguments.items() if isinstance(value, float)}
    counts = {key: value for key, value in entry.arguments.items() if key not in smooth}

    def final_loss(smooth, shift, counts, gain):
        params = jax.tree.map(lambda leaf: leaf * (1 + shift), start)
        params = train(entry, smooth | counts, params, jax.grad(lambda params: gain * loss(params)))
        return loss(params), ravel_pytree(params)[0]

    # Tiny values, such as an eps, have too little effect to difference.
    nudged = [key for key, value in smooth.items() if abs(value) >= 1e-3 and value != 1]
    step = 1e-6
    other = {key: value + 1 for key, value in counts.items()}
    lanes = [(smooth, 0.0, counts, 1.0), (smooth, 0.0, counts, 0.0), (smooth, 0.0, other, 1.0)]
    for sign in (1, -1):
        lanes += [(smooth | {key: smooth[key] * (1 + sign * step)}, 0.0, counts, 1.0) for key in nudged]
        lanes += [(smooth, sign * step, counts, 1.0)]
    batch = jax.tree.map(lambda *values: np.array(values), *lanes)

    if differentiable:
        program = jax.jit(jax.vmap(jax.value_and_grad(final_loss, (0, 1), has_aux=True)))
        (losses, ends), derivatives = jax.device_get(program(*batch))
        chex.assert_tree_all_finite(derivatives)
        up, down = losses[3:].reshape(2, -1)
        exact = [derivatives[0][key][0] * smooth[key] for key in nudged] + [derivatives[1][0]]
        np.testing.assert_allclose(exact, (up - down) / (2 * step), rtol=1e-4, atol=1e-7)
    else:
        _, ends = jax.device_get(jax.jit(jax.vmap(final_loss))(*batch))

    alone = jax.jit(lambda params: ravel_pytree(train(entry, smooth | other, params))[0])(PARAMS)
    assert_close(ends[2], alone, rtol=1e-9, atol=1e-9)


@every_entry
def test_other_values_share_the_compilation(entry):
    changed = {name: value * 0.99 for name, value in entry.arguments.items() if isinstance(value, float)}
    changed = {name: value for name, value in changed.items() if entry.arguments[name] != 1}
    first, second = entry.build(), entry.build(**changed)
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert list(map(jax.typeof, jax.tree.leaves(first))) == list(map(jax.typeof, jax.tree.leaves(second)))
    assert first == entry.build() and hash(first) == hash(entry.build())
    assert (first != second) == any(changed.values())


def public_transformations():
    modules = {"": gradx} | {
        f"conventions.{n}.": getattr(gradx.conventions, n) for n in ("textbook", "pytorch", "keras")
    }
    for prefix, module in modules.items():
        for name in getattr(module, "__all__", None) or dir(module):
            value = getattr(module, name)
            if name[0] == "_" or not callable(value) or name in (*gradx.core.__all__, "Wrapper"):
                continue
            function = getattr(value, "func", value)
            result = (
                function
                if inspect.isclass(function)
                else getattr(function, "__annotations__", {}).get("return")
            )
            if inspect.isclass(result) and issubclass(result, gradx.GradientTransformation):
                yield prefix + name, value


def test_the_catalogue_is_complete():
    assert len(BY_NAME) == len(CATALOGUE), "Two entries have one name."
    listed = {entry.name.partition(":")[0] for entry in CATALOGUE}
    inside = {type(stage) for entry in CATALOGUE for stage in entry.build().pipeline.descendants()}
    # Groupings that leave no stage of their own, and that other entries or the tests on several devices run.
    groupings = {"masked", "selective_transform", "shard_state", "train_only"}
    found = dict(public_transformations())
    assert len(found) > 80
    assert [n for n, value in found.items() if n not in listed | groupings and value not in inside] == []

"""Every entry of the catalogue against the whole contract."""

import inspect
import re
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import gradx
from gradx.testing import check_transformation
from tests.catalogue import CATALOGUE
from tests.helpers import a_third_unless_thorough
from tests.interpreter import uncompiled

every_entry = pytest.mark.parametrize("entry", CATALOGUE, ids=lambda entry: entry.name)

PARAMS = {
    "dense": {"kernel": np.random.default_rng(2).normal(size=(4, 3)), "bias": np.array([0.6, 1.3, -0.8])},
}

# What a refusal of each check must say. Any other error is a fault.
REFUSALS = {
    "complex": r"^TypeError: .* compares entries, so it cannot take the complex leaf at 'dense/",
    "differentiation": r"^TypeError: .*have no derivative|^ValueError: Reverse-mode .*lax\.while_loop",
    "odd_leaves": r"^ValueError: .* at 'unused' (has no gradient, but shares|is None\. PyTorch would stop)",
}
# These checks are settled by tracing, so they need no program of their own.
OF_TYPES = {"complex", "float64", "odd_leaves", "types"}


def loss(params):
    return sum(jnp.sum(jnp.log(jnp.cosh(leaf + 0.3))) for leaf in jax.tree.leaves(params))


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


def left_out(entry):
    # The test of every argument covers these two more strictly.
    return {"vmap", "differentiation", *entry.refuses, *entry.exempt}


@pytest.mark.parametrize("entry", a_third_unless_thorough(CATALOGUE), ids=lambda entry: entry.name)
def test_contract_as_compiled(entry):
    skip = left_out(entry) | OF_TYPES
    # An elementwise rule gets float32 from the core whatever the params are, so bfloat16 speaks for both narrow types.
    is_elementwise = all(isinstance(part.stage, gradx.Elementwise) for part in entry.build().pipeline.parts)
    if is_elementwise and entry.name not in ("sgd", "adam", "lion"):
        skip |= {"float16"}
    # A second leaf doubles the kernels, and shows nothing of a rule that sees only entries.
    params = {"dense": {"kernel": PARAMS["dense"]["kernel"]}} if entry in FLATTENABLE else None
    check_transformation(entry.build(), params=params, extra=entry.extra, skip=skip)


@pytest.mark.parametrize("entry", a_third_unless_thorough(CATALOGUE, 1), ids=lambda entry: entry.name)
def test_contract_of_types(entry, monkeypatch):
    monkeypatch.setattr(gradx.testing, "jax", SimpleNamespace(**vars(jax) | {"jit": uncompiled}))
    check_transformation(entry.build(), extra=entry.extra, only=OF_TYPES, skip=left_out(entry))
    for check, reason in entry.refuses.items():
        with pytest.raises(AssertionError) as caught:
            check_transformation(entry.build(), extra=entry.extra, only=check)
        error = caught.value.__cause__
        assert re.search(REFUSALS[check], f"{type(error).__name__}: {error}"), reason


@every_entry
def test_every_argument_can_be_batched_and_differentiated(entry, x64):
    """One program gives the loss and its derivatives for a batch, in which lanes nudge one input each."""
    differentiable = "differentiation" not in entry.refuses | entry.exempt
    jit = uncompiled if differentiable else jax.jit  # A line search amplifies any difference in rounding.
    smooth = {name: value for name, value in entry.arguments.items() if isinstance(value, float)}
    counts = {name: value for name, value in entry.arguments.items() if name not in smooth}

    def final_loss(smooth, shift, counts, gain):
        params = jax.tree.map(lambda leaf: leaf * (1 + shift), PARAMS)
        return loss(train(entry, smooth | counts, params, jax.grad(lambda params: gain * loss(params))))

    # Tiny values, such as an eps, have too little effect to difference.
    nudged = [name for name, value in smooth.items() if abs(value) >= 1e-3 and value != 1]
    step = 1e-6
    other = {name: value + 1 for name, value in counts.items()}
    lanes = [(smooth, 0.0, counts, 1.0), (smooth, 0.0, counts, 0.0), (smooth, 0.0, other, 1.0)]
    for sign in (1, -1):
        lanes += [(smooth | {name: smooth[name] * (1 + sign * step)}, 0.0, counts, 1.0) for name in nudged]
        lanes += [(smooth, sign * step, counts, 1.0)]
    # Batches of one size share what XLA compiles for them.
    batch = jax.tree.map(lambda *values: np.resize(values, max(len(lanes), 24)), *lanes)
    function = jax.value_and_grad(final_loss, (0, 1)) if differentiable else lambda *x: (final_loss(*x), None)
    losses, derivatives = jax.device_get(jit(jax.vmap(function))(*batch))

    alone = jit(lambda params: loss(train(entry, smooth | other, params)))(PARAMS)
    np.testing.assert_allclose(losses[2], alone, rtol=1e-9)
    if differentiable:
        chex.assert_tree_all_finite(derivatives)
        up, down = losses[3 : len(lanes)].reshape(2, -1)
        exact = [derivatives[0][name][0] * smooth[name] for name in nudged] + [derivatives[1][0]]
        np.testing.assert_allclose(exact, (up - down) / (2 * step), rtol=1e-4, atol=1e-7)


@every_entry
def test_other_values_share_the_compilation(entry):
    changed = {name: value * 0.99 for name, value in entry.arguments.items() if isinstance(value, float)}
    changed = {name: value for name, value in changed.items() if entry.arguments[name] != 1}
    first, second = entry.build(), entry.build(**changed)
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert list(map(jax.typeof, jax.tree.leaves(first))) == list(map(jax.typeof, jax.tree.leaves(second)))
    assert first == entry.build() and hash(first) == hash(entry.build())
    assert (first != second) == any(changed.values())


FLATTENABLE = [entry for entry in CATALOGUE if entry.build().pipeline.sees_only_entries()]


@pytest.mark.parametrize("entry", FLATTENABLE, ids=lambda entry: entry.name)
def test_what_the_drivers_pack_gives_the_same_on_one_vector(entry):
    vector, _ = ravel_pytree(PARAMS)
    on_tree, on_vector = uncompiled(lambda *both: [train(entry, entry.arguments, x) for x in both])(
        PARAMS, vector
    )
    np.testing.assert_allclose(ravel_pytree(on_tree)[0], on_vector, rtol=1e-5, atol=1e-6)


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
    listed = {entry.name.partition(":")[0] for entry in CATALOGUE}
    inside = {type(stage) for entry in CATALOGUE for stage in entry.build().pipeline.descendants()}
    # Groupings that leave no stage of their own, and that other entries or the tests on several devices run.
    groupings = {"masked", "selective_transform", "shard_state", "train_only"}
    found = dict(public_transformations())
    assert len(found) > 80
    assert [n for n, value in found.items() if n not in listed | groupings and value not in inside] == []

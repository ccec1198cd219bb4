"""The contract that every gradx optimizer is held to, as a check for your own."""

import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from gradx import tree
from gradx.core import GradientTransformation, Stage, apply_updates, as_stage, chain, eval_params
from gradx.core.opacity import opaque_parts
from gradx.core.ranges import check_choice
from gradx.core.types import ArrayTree, OptState, Params, Updates
from gradx.rules import scale_by_learning_rate

__all__ = ["CHECKS", "check_transformation"]

_STEPS = 8


def _gradients(params: Params, size: float = 1.0, steps: int = _STEPS) -> Updates:
    """A seeded sequence of noisy gradients with a drift, stacked along a first axis."""
    rng = np.random.default_rng(0)

    def draw(leaf: Any) -> np.ndarray:
        real, imaginary = rng.normal(size=(2, 1, *leaf.shape)) + rng.normal(size=(2, steps, *leaf.shape))
        return (size * (real + 1j * imaginary if jnp.iscomplexobj(leaf) else real)).astype(leaf.dtype)

    return jax.tree.map(draw, params)


def _cast(values: ArrayTree, *dtypes: Any) -> ArrayTree:
    """`values`, with the leaves taking `dtypes` in turn."""
    leaves, structure = jax.tree.flatten(values)
    return jax.tree.unflatten(
        structure, [np.asarray(x).astype(dtypes[i % len(dtypes)]) for i, x in enumerate(leaves)]
    )


def _index(values: ArrayTree, index: Any) -> ArrayTree:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], values)


def _is_finite(values: ArrayTree) -> bool:
    return all(np.isfinite(np.asarray(leaf, complex)).all() for leaf in jax.tree.leaves(values))


def _assert_close(actual: ArrayTree, expected: ArrayTree) -> None:
    chex.assert_trees_all_close(actual, expected, rtol=1e-3, atol=1e-5)


@dataclasses.dataclass
class _Subject:
    given: GradientTransformation
    params: Params
    extra: Callable[[Updates, Params], dict[str, Any]]

    @functools.cached_property
    def tx(self) -> Stage:
        """The transformation as a whole optimizer, with a rate added if it does not set the step."""
        stage = as_stage(self.given)
        sets_step = jax.eval_shape(stage.init, _cast(self.params, jnp.bfloat16)).carry is not None
        return stage if sets_step else chain(stage, scale_by_learning_rate(0.01))

    def update(self, tx: Any, params: Params, state: OptState, grads: Updates) -> tuple[Updates, OptState]:
        return tx.update(grads, state, params, **self.extra(grads, params))

    def step(self, tx: Any, params: Params, state: OptState, grads: Updates) -> tuple[Params, OptState]:
        updates, state = self.update(tx, params, state, grads)
        return apply_updates(params, updates), state

    def scan(self, tx: Any, params: Params, state: OptState, grads: Updates) -> tuple[Params, OptState]:
        return jax.lax.scan(lambda carry, g: (self.step(tx, *carry, g), None), (params, state), grads)[0]

    @functools.cached_property
    def resume(self) -> Callable[[Params, OptState, Updates], tuple[Params, OptState]]:
        return jax.jit(functools.partial(self.scan, self.tx))

    def run(self, params: Params, grads: Updates | None = None) -> tuple[Params, OptState]:
        return self.resume(params, self.tx.init(params), _gradients(params) if grads is None else grads)

    def loop(self, step: Callable[..., Any], tx: Any) -> Params:
        params, grads = jax.tree.map(jnp.array, self.params), _gradients(self.params)
        state = tx.init(params)
        for index in range(_STEPS):
            params, state = step(tx, params, state, _index(grads, index))
        return params


def _eager(subject: _Subject) -> None:
    """Called eagerly, it gives what it gives in a compiled `scan`."""
    _assert_close(subject.loop(subject.step, subject.tx), subject.run(subject.params)[0])


def _jit(subject: _Subject) -> None:
    """As an argument of `jit`, with params and state donated, it traces once and gives the same."""
    traces: list[None] = []

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def step(*arguments: Any) -> Any:
        traces.append(None)
        return subject.step(*arguments)

    _assert_close(subject.loop(step, subject.tx), subject.run(subject.params)[0])
    assert len(traces) == 1, "the state's types changed between steps, so jit traced again"


def _vmap(subject: _Subject) -> None:
    """Batched over different hyperparameters, params and gradients, each lane gives what it gives alone."""

    def end(tx: Stage, params: Params, grads: Updates) -> Params:
        return subject.scan(tx, params, tx.init(params), grads)[0]

    params, grads = subject.params, _gradients(subject.params)
    other = (
        jax.tree.map(lambda value: 0.9 * value if isinstance(value, float) else value, subject.tx),
        tree.scale(0.5, params),
        tree.scale(-0.7, grads),
    )
    lanes = jax.jit(jax.vmap(end))(*jax.tree.map(lambda *x: jnp.stack(x), (subject.tx, params, grads), other))
    _assert_close(_index(lanes, 0), subject.run(params)[0])
    _assert_close(_index(lanes, 1), jax.jit(functools.partial(end, other[0]))(*other[1:]))


def _types(subject: _Subject) -> None:
    """The state keeps its types, and updates have the params', with mixed types and strict promotion too."""
    mixed = _cast(subject.params, jnp.bfloat16, jnp.float32, jnp.float16)
    cases = [(subject.given, subject.params, subject.params), (subject.tx, mixed, _cast(mixed, jnp.float32))]
    for tx, params, grads in cases:
        promotion = "strict" if isinstance(tx, Stage) else "standard"
        with jax.numpy_dtype_promotion(promotion), jax.numpy_rank_promotion("raise"):
            state = jax.eval_shape(tx.init, params)
            result = jax.eval_shape(functools.partial(subject.update, tx), params, state, grads)
        chex.assert_trees_all_equal_shapes_and_dtypes(result, (params, state))


def _follows_float32(subject: _Subject, dtype: Any) -> None:
    start = _cast(subject.params, dtype)
    grads, ends = _gradients(start, steps=2000), []
    for kind in (dtype, jnp.float32):
        params, sequence = _cast(start, kind), _cast(grads, kind)
        carry = params, subject.tx.init(params)
        for first in range(0, 2000, _STEPS):
            carry = subject.resume(*carry, _index(sequence, slice(first, first + _STEPS)))
        ends.append(carry[0])
    for origin, narrow, exact in zip(
        *(jax.tree.leaves(_cast(x, float)) for x in (start, *ends)), strict=True
    ):
        allowed = np.maximum(0.02 * np.abs(exact - origin), float(jnp.finfo(dtype).eps) * np.abs(exact))
        in_range = np.abs(exact) < float(jnp.finfo(dtype).max) / 4
        assert np.all((np.abs(narrow - exact) <= allowed) | ~in_range), f"it ends at {narrow}, not {exact}"


def _bfloat16(subject: _Subject) -> None:
    """Over 2,000 steps, bfloat16 params stay within 2% of the distance, or one spacing, of float32's."""
    _follows_float32(subject, jnp.bfloat16)


def _float16(subject: _Subject) -> None:
    """The same for float16."""
    _follows_float32(subject, jnp.float16)


def _float64(subject: _Subject) -> None:
    """In x64 mode, float64 and float32 leaves each keep their type and give the same steps."""
    expected = subject.run(subject.params)[0]
    with jax.enable_x64():
        params = _cast(subject.params, jnp.float64, jnp.float32)
        result = subject.run(params)[0]
        chex.assert_trees_all_equal_dtypes(result, params)
        if tree.get_all_with_path(subject.tx.init(params), "rng_key"):  # Random draws differ with the type.
            chex.assert_tree_all_finite(result)
        else:
            _assert_close(_cast(result, jnp.float32), expected)


def _complex(subject: _Subject) -> None:
    """Complex params stay finite, and move in both their real and their imaginary parts."""
    params = _cast(subject.params, jnp.complex64)
    with jax.numpy_dtype_promotion("strict"):
        result, state = subject.run(params)
    assert _is_finite((result, state)), "params or state are not finite"
    moves = jax.tree.leaves(tree.sub(result, params))
    assert any(move.any() for move in moves), "nothing moved"
    real_moves = jax.tree.leaves(tree.sub(subject.run(subject.params)[0], subject.params))
    for move, as_real in zip(moves, real_moves, strict=True):
        both = move.real.any() and move.imag.any()
        assert both or not as_real.any(), "a leaf that moves when it is real did not move in both parts"


def _magnitudes(subject: _Subject) -> None:
    """Gradients of zero, and of any size from 1e-30 to 1e30, leave params and state finite."""
    for size in (0, 1e-30, 1e-20, 1e-10, 1e10, 1e20, 1e30):
        result = subject.run(subject.params, _gradients(subject.params, size))
        assert _is_finite(result), f"params or state are not finite after gradients of size {size}"


def _non_finite(subject: _Subject) -> None:
    """A NaN or infinite gradient either shows in the params, or leaves no trace that stops later steps."""
    clean = subject.run(subject.params)[0]
    for value in (np.nan, np.inf):
        grads = _gradients(subject.params)
        for leaf in jax.tree.leaves(grads):
            leaf[0] = value
        before, state = subject.run(subject.params, grads)
        after = subject.resume(before, state, _gradients(subject.params))[0]
        if _is_finite(after) and not tree.allclose(clean, subject.params, 0, 0):
            assert not tree.allclose(after, before, 0, 0), (
                f"after a gradient of {value} it silently stops moving"
            )


def _odd_leaves(subject: _Subject) -> None:
    """It takes 0-d leaves and an empty tree. Empty, integer, `None` and gradient-less leaves stay as they are."""
    odd = {"empty": jnp.ones((0, 3)), "integer": jnp.int32(5), "none": None, "unused": jnp.ones(2)}
    no_grads = odd | {"integer": np.zeros((), jax.dtypes.float0), "unused": None}
    tx, params = subject.tx, subject.params | odd | {"scalar": jnp.float32(2)}

    def step(params: Params, state: OptState, grads: Updates) -> Any:
        params, state = subject.step(tx, params, state, grads | no_grads | {"scalar": 0.5})
        return params, eval_params(tx, state, params), state

    result = jax.jit(step)(params, tx.init(params), _index(_gradients(subject.params), 0))
    assert _is_finite(result), "params or state are not finite"
    chex.assert_trees_all_equal({name: result[0][name] for name in odd}, odd, strict=True)
    assert jax.eval_shape(lambda: subject.step(tx, {}, tx.init({}), {}))[0] == {}


def _counter(subject: _Subject) -> None:
    """A step count near the int32 limit stops there, and steps stay finite."""
    params, state = subject.run(subject.params)
    params, state = subject.resume(params, tree.set(state, count=jnp.int32(2**31 - 3)), _gradients(params))
    assert _is_finite((params, state)), "params or state are not finite"
    assert state.count == 2**31 - 1, f"the count is {state.count}"


def _pickling(subject: _Subject) -> None:
    """The state pickles and carries on. So does the transformation, unless it holds a user's function."""
    params, state = subject.run(subject.params)
    ends = [subject.resume(params, s, _gradients(params)) for s in (state, pickle.loads(pickle.dumps(state)))]
    chex.assert_trees_all_equal(*ends)
    if all(isinstance(part, type) for part in opaque_parts(subject.tx)):
        copy = pickle.loads(pickle.dumps(subject.tx))
        assert copy == subject.tx and hash(copy) == hash(subject.tx), "the copy does not equal the original"


def _differentiation(subject: _Subject) -> None:
    """Derivatives of the result, by the hyperparameters and the first params, are finite at zero gradients."""

    def final_size(tx: Stage, params: Params, grads: Updates) -> Any:
        def step(carry: Any, direction: Updates) -> Any:
            return subject.step(tx, carry[0], carry[1], tree.mul(direction, carry[0])), None

        end = jax.lax.scan(step, (params, tx.init(params)), grads)[0][0]
        return tree.vdot(end, end)

    derivative = jax.jit(jax.grad(final_size, (0, 1), allow_int=True))
    for size in (0, 1):
        result = jax.tree.leaves(derivative(subject.tx, subject.params, _gradients(subject.params, size)))
        assert _is_finite([x for x in result if x.dtype != jax.dtypes.float0]), (
            f"with gradients of size {size}"
        )


CHECKS: dict[str, Callable[[_Subject], None]] = {
    check.__name__.lstrip("_"): check
    for check in (
        *(_eager, _jit, _vmap, _types, _bfloat16, _float16, _float64, _complex),
        *(_magnitudes, _non_finite, _odd_leaves, _counter, _pickling, _differentiation),
    )
}
"""Each check by name. Its docstring says what it demands."""


def check_transformation(
    tx: GradientTransformation,
    *,
    params: dict[str, Any] | None = None,
    extra: Callable[[Updates, Params], dict[str, Any]] | None = None,
    only: Iterable[str] = CHECKS,
    skip: Iterable[str] = (),
) -> None:
    """Raise an AssertionError that lists every part of the contract that `tx` breaks.

    An `(init, update)` pair is checked as a stage of `gradx.chain`, which gives it float32 values and hides odd
    leaves from it. A transformation that sets no step size is followed by a rate of 0.01.

    Args:
        tx: The transformation.
        params: A small dict of float32 arrays, if `tx` names leaves. By default it has `dense/kernel`
            and `dense/bias`.
        extra: From `(grads, params)` to extra keywords for `update`.
        only: The names of the `CHECKS` to run.
        skip: The names of those to leave out.
    """
    only, skip = ([names] if isinstance(names, str) else list(names) for names in (only, skip))
    for name in (*only, *skip):
        check_choice(name, tuple(CHECKS), "check_transformation: a check")
    if params is None:
        kernel = np.random.default_rng(1).normal(size=(4, 3))
        params = {"dense": {"kernel": kernel, "bias": np.array([0.5, -1.0, 2.0])}}
    if not isinstance(params, dict):
        raise TypeError(f"check_transformation: params must be a dict, but is a {type(params).__name__}.")
    subject = _Subject(tx, _cast(params, jnp.float32), extra or (lambda grads, params: {}))
    failures = {}
    for name in (name for name in only if name not in skip):
        try:
            CHECKS[name](subject)
        except Exception as error:
            failures[name] = error
    if failures:
        lines = [
            f"- {n}: {CHECKS[n].__doc__}\n  {type(e).__name__}: {str(e)[:500]}" for n, e in failures.items()
        ]
        raise AssertionError("\n".join([f"{tx!r} breaks the contract:", *lines])) from next(
            iter(failures.values())
        )

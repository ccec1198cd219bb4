"""Replaces each slow primitive in a traced program with a twin, which differs only in how it is lowered for a CPU.

A twin has the name, the parameters and the rules of its original. So it makes no difference whether a program is
differentiated or mapped before or after the substitution. The form is chosen last, when the sizes and the platform are
known.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, primitives
from jax.interpreters import ad, batching, mlir

from gradx.drivers.rewriting import convolutions, pooling

# The primitives whose inner programs JAX lowers as usual. Others, such as Pallas kernels, would not know a twin.
_CALLS = {"jit", "closed_call", "eval_jaxpr", "scan", "while", "cond", "remat2", "shard_map"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}

# Each program's replacement, or None if it needs none. JAX's own caches know a program by its identity.
_replacements: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def for_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its convolutions and pooling rewritten. Each call traces it once, so use it under `jit`."""

    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        results: list[Any] = []

        def arrays() -> list[jax.Array]:
            # The arguments are closed over and only arrays are returned, so other values pass as they are.
            results.extend(jax.tree.flatten(function(*arguments, **keywords)))
            return [leaf for leaf in results[0] if isinstance(leaf, jax.Array)]

        traced = jax.make_jaxpr(arrays)()
        computed = iter(jax.core.eval_jaxpr(rewritten(traced.jaxpr), traced.consts))
        leaves, structure = results
        return structure.unflatten(next(computed) if isinstance(leaf, jax.Array) else leaf for leaf in leaves)

    return wrapped


def rewritten(jaxpr: Any) -> Any:
    """`jaxpr` with twins at every depth, or the same object if it needs none."""
    if jaxpr not in _replacements:
        _replacements[jaxpr] = _replacement(jaxpr)
    return _replacements[jaxpr] or jaxpr


def _replacement(jaxpr: Any) -> Any:
    if not isinstance(jaxpr, Jaxpr):  # Before jax 0.12, a program's constants are in a wrapper.
        inner = rewritten(jaxpr.jaxpr)
        return None if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
    equations = [_rewritten_equation(equation) for equation in jaxpr.eqns]
    return None if _are_same(equations, jaxpr.eqns) else jaxpr.replace(eqns=equations)


def _rewritten_equation(equation: Any) -> Any:
    if equation.primitive in _TWINS:
        return equation.replace(primitive=_TWINS[equation.primitive])
    if equation.primitive.name not in _CALLS:
        return equation
    params = {name: _rewritten_parameter(value) for name, value in equation.params.items()}
    if _are_same(params.values(), equation.params.values()):
        return equation
    if params.get("policy"):
        params["policy"] = functools.partial(_as_for_original, params["policy"])
    return equation.replace(params=params)


def _rewritten_parameter(value: Any) -> Any:
    if isinstance(value, tuple) and value and all(isinstance(one, ClosedJaxpr | Jaxpr) for one in value):
        branches = tuple(map(rewritten, value))
        return value if _are_same(branches, value) else branches
    return rewritten(value) if isinstance(value, ClosedJaxpr | Jaxpr) else value


def _are_same(new: Any, old: Any) -> bool:
    return all(one is other for one, other in zip(new, old, strict=True))


def _as_for_original(policy: Callable[..., Any], primitive: Primitive, *avals: Any, **params: Any) -> Any:
    """What a policy of `jax.checkpoint` says of the primitive that this one stands for."""
    return policy(_ORIGINALS.get(primitive, primitive), *avals, **params)


def _twin(original: Primitive, form: Callable[..., Any] | None) -> Primitive:
    """A copy of `original`, which a CPU runs as `form(result, *operands, **params)` unless that gives None."""

    def on_cpu(*operands: Any, **params: Any) -> Any:
        avals = list(map(jax.typeof, operands))
        result, _ = original.abstract_eval(*avals, **params)
        quick = form(result, *operands, **params) if form and _is_plain(result, *avals) else None
        return original.bind(*operands, **params) if quick is None else quick

    twin = Primitive(original.name)
    twin.def_impl(original.bind)
    twin.def_effectful_abstract_eval(original.abstract_eval)
    mlir.register_lowering(twin, mlir.lower_fun(original.bind, multiple_results=False))
    mlir.register_lowering(twin, mlir.lower_fun(on_cpu, multiple_results=False), platform="cpu")
    for rules in (ad.primitive_jvps, ad.primitive_transposes, batching.fancy_primitive_batchers):
        if original in rules:
            rules[twin] = for_cpu(rules[original])
    return twin


def _is_plain(*avals: Any) -> bool:
    """Whether all are arrays of floats, of known sizes, not empty, and not split over an explicit axis of a mesh."""
    return all(
        jnp.issubdtype(aval.dtype, jnp.floating)
        and all(isinstance(size, int) and size > 0 for size in aval.shape)
        and not any(aval.sharding.spec)
        for aval in avals
    )


_FORMS: dict[Primitive, Callable[..., Any] | None] = {
    primitives.conv_general_dilated_p: convolutions.convolve,
    primitives.reduce_window_max_p: functools.partial(pooling.pool, jax.lax.max, -jnp.inf),
    primitives.reduce_window_min_p: functools.partial(pooling.pool, jax.lax.min, jnp.inf),
    primitives.reduce_window_sum_p: functools.partial(pooling.pool, jax.lax.add, 0.0),
    primitives.select_and_scatter_add_p: pooling.scatter_to_selected,
    primitives.select_and_gather_add_p: None,  # It has a twin so that its transpose, the line above, gets one.
}
_TWINS = {original: _twin(original, form) for original, form in _FORMS.items()}
_ORIGINALS = {twin: original for original, twin in _TWINS.items()}

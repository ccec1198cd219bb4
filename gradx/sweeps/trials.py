"""What must hold of a traced trial for its run in a chunk to equal its run alone."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from gradx.drivers.tracing import Traced, dtypes, equations, fit_for_vmap, inner_programs, trace


def _largest(*sizes: float) -> float:
    return max(sizes)


# For arithmetic on integers, the largest result given the largest operands. Any other may give anything.
_LARGEST_RESULT: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.add,
    "mul": operator.mul,
    "square": lambda size: size * size,
    **dict.fromkeys(("abs", "clamp", "div", "max", "min", "neg", "rem", "select_n", "sign"), _largest),
    **dict.fromkeys(
        ("broadcast_in_dim", "concatenate", "convert_element_type", "reshape", "squeeze"), _largest
    ),
}


def trace_trial(function: Callable[..., Any], *examples: Any) -> Traced:
    """`function` as it is now, fit to be run under `vmap`."""
    return fit_for_vmap(trace(function, *examples))


def draws_by_batch(*jaxprs: Any) -> bool:
    """Whether its random numbers would depend on the other trials under `vmap`, as those of `rbg` keys do."""
    threefry = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype
    types = set().union(*map(dtypes, jaxprs)) - {threefry}
    return any(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) for dtype in types) or any(
        equation.primitive.name == "rng_bit_generator" for jaxpr in jaxprs for equation in equations(jaxpr)
    )


def may_overflow(traced: Traced, sizes: Sequence[float | None]) -> bool:
    """Whether arithmetic on swept integers alone may differ from Python's, as `10**k` and `tokens * 1000` can.

    `sizes` has the largest magnitude of each of the program's first arguments that is such an integer.
    """
    return math.inf in _sizes_of_results(
        traced.program.jaxpr, dict(zip(traced.arguments, sizes, strict=False)), []
    )


def _sizes_of_results(jaxpr: Any, known: dict[Any, Any], found: list[float]) -> list[float]:
    def size(atom: Any) -> float | None:
        if isinstance(atom, Literal):
            return float(np.max(np.abs(np.asarray(atom.val, float)))) if _is_integer(atom) else None
        return known.get(atom)

    for step in jaxpr.eqns:
        if not any(known.get(atom) is not None for atom in step.invars if not isinstance(atom, Literal)):
            continue
        sizes, programs = list(map(size, step.invars)), list(inner_programs(step))
        for name, inner in programs:
            # A loop's test takes the first operands, and any other inner program the last.
            given = (
                sizes[: step.params["cond_nconsts"]] if name == "cond_jaxpr" else sizes[-len(inner.invars) :]
            )
            inside = dict(zip(inner.invars, given, strict=False))
            _sizes_of_results(inner, inside, found)
            if len(programs) == 1 and "length" not in step.params:
                results = (None if isinstance(atom, Literal) else inside.get(atom) for atom in inner.outvars)
                known.update(zip(step.outvars, results, strict=False))
        operands = [
            size(atom) for atom in step.invars if step.primitive.name != "select_n" or _is_integer(atom)
        ]
        if programs or None in operands or not _is_integer(result := step.outvars[0]):
            continue
        if step.primitive.name == "integer_pow":
            known[result] = math.prod(operands * step.params["y"])
        else:
            known[result] = _LARGEST_RESULT.get(step.primitive.name, lambda *_: math.inf)(*operands)
        if known[result] > jnp.iinfo(result.aval.dtype).max and step.primitive.name != "convert_element_type":
            found.append(math.inf)
    return found


def _is_integer(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.integer)

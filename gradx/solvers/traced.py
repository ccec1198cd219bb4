"""A Python function as a value that `jit` can take.

`jit` recognises a function by its identity. So a new lambda compiles again, and an old function that reads a
changed global silently runs on the old data. Here the function is traced at each call, which is quick. The
arrays and tracers that it closes over become ordinary arguments, and the compiled solver is found by the
operations that remain.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal


class _Same:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _key(value: Any) -> Any:
    """A hashable value that is equal only for parts of a program that compute the same."""
    if isinstance(value, ClosedJaxpr | Jaxpr):
        return _operations(getattr(value, "jaxpr", value)), tuple(map(_Same, getattr(value, "consts", ())))
    if isinstance(value, tuple | list):
        return type(value), *map(_key, value)
    try:
        hash(value)
    except TypeError:
        return _Same(value)
    return type(value), value


def _operations(jaxpr: Any) -> tuple[Any, ...]:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return np.asarray(atom.val).tobytes(), atom.aval
        return numbers.setdefault(atom, len(numbers)), atom.aval

    inputs = tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
    steps = tuple(
        (step.primitive, *map(name, (*step.invars, *step.outvars)), _key(list(step.params.items())))
        for step in jaxpr.eqns
    )
    return inputs, steps, tuple(map(name, jaxpr.outvars))


@dataclasses.dataclass(frozen=True)
class _Program:
    jaxpr: Any = dataclasses.field(compare=False)
    operations: tuple[Any, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced:
    """A function from a tree of arrays to one array. Its leaves are the values that it closed over."""

    constants: list[Any]
    program: _Program = dataclasses.field(metadata={"static": True})

    def __call__(self, argument: Any) -> jax.Array:
        return jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *jax.tree.leaves(argument))[0]


def trace(function: Callable[[Any], jax.Array], example: Any) -> Traced:
    """`function` as it is now, for arguments like `example`."""
    closed = jax.make_jaxpr(lambda argument: function(argument))(example)
    return Traced(list(closed.consts), _Program(closed.jaxpr, _operations(closed.jaxpr)))


def scalar(value: Any, where: str) -> jax.Array:
    """`value` as an array, if it is what an objective must return."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int):
        raise TypeError(
            f"{where} must return a scalar, but returned a {type(value).__name__}. Return the value alone."
        )
    value = jnp.asarray(value)
    if value.shape:
        raise ValueError(
            f"{where} must return a scalar, but returned an array of shape {value.shape}. "
            "Reduce it to one number, such as jnp.sum(residuals**2)."
        )
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"{where} must return a real floating-point scalar, but returned {value.dtype}.")
    return value

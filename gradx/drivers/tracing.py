"""The one answer to "is this the same function?"

`jax.jit` knows a function by its identity. So a new lambda compiles again, and an old function that reads a changed
value silently runs on the old one. The drivers instead trace a function at each call, which is quick. The arrays
that it closes over become arguments, and the operations that remain are the key under which its compiled form is kept.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from gradx.core.context import overlay
from gradx.core.ranges import is_staged, is_traced
from gradx.core.xla import OWN_VMAP_RULE
from gradx.drivers.leaves import digest, host_array

# Python functions that JAX calls only if it transforms the program again. See `with_derivatives`.
_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "custom_vmap_call": ("rule",),
}
_LABELS = {"jit": ("name",), "reduce": ("computation",), "remat2": ("policy",), "checkpoint": ("policy",)}
# Convolutions and pooling. Their gradients never come without one of these.
_WINDOWED = {"conv_general_dilated", "reduce_window_max", "reduce_window_min", "reduce_window_sum"}


class Contents(NamedTuple):
    """An array that is built into a program. `data` is the bytes of a scalar, and a digest of anything larger."""

    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes | str


class Parameter(NamedTuple):
    name: str
    value: Hashable


@dataclasses.dataclass(eq=False)
class Unhashable:
    """A value that may have changed, so it equals nothing."""

    value: Any


class Program:
    """Operations on some constants and then some arguments. Two programs are equal if they compute the same."""

    def __init__(self, jaxpr: Any, rules: Hashable = ()) -> None:
        self.jaxpr = jaxpr
        self._rules = rules

    @functools.cached_property
    def canonical(self) -> Hashable:
        """The jaxpr as nested tuples, without the names of variables or functions."""
        return _operations(self.jaxpr, {})

    @property
    def _key(self) -> Hashable:
        return self.canonical, self._rules

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def _primitives(self) -> set[str]:
        return {equation.primitive.name for equation in equations(self.jaxpr)}

    @property
    def has_loop(self) -> bool:
        return not self._primitives.isdisjoint({"scan", "while"})

    @functools.cached_property
    def _quickest(self) -> Any:
        """What is run in place of `jaxpr`. Everything that inspects or compares programs reads the original."""
        if self._primitives.isdisjoint(_WINDOWED):
            return self.jaxpr
        from gradx.drivers.rewriting import rewritten  # Few models need it, and it takes time to import.

        return rewritten(self.jaxpr)

    def __call__(self, constants: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(self._quickest, [], *constants, *leaves)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced:
    """A function as it was when it was traced. As a pytree, its leaves are the values that it closed over."""

    constants: list[Any]
    program: Program = dataclasses.field(metadata={"static": True})
    results: Any = dataclasses.field(metadata={"static": True})

    def __call__(self, *arguments: Any) -> Any:
        return self.results.unflatten(self.program(self.constants, jax.tree.leaves(arguments)))

    def keyed_by(self, rules: Hashable) -> "Traced":
        """The same function, equal only to those with the same `rules` for transforming it."""
        return dataclasses.replace(self, program=Program(self.program.jaxpr, rules))

    @property
    def arguments(self) -> list[Any]:
        """The program's variables for the leaves of its arguments."""
        return self.program.jaxpr.invars[len(self.constants) :]

    @property
    def shapes(self) -> Any:
        """The shapes of its results."""
        avals = (var.aval for var in self.program.jaxpr.outvars)
        return self.results.unflatten(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)


def trace(function: Callable[..., Any], *examples: Any) -> Traced:
    """`function` as it is now, for arguments like `examples`."""
    structure: Any
    leaves, structure = jax.tree.flatten(examples)
    results = []

    def flat(*leaves: Any) -> list[Any]:
        outputs, tree = jax.tree.flatten(function(*structure.unflatten(leaves)))
        results.append(tree)
        return outputs

    closed = jax.make_jaxpr(flat)(*leaves)
    jaxpr = _taking(closed.jaxpr, [*closed.jaxpr.constvars, *closed.jaxpr.invars], closed.jaxpr.eqns)
    return Traced(list(closed.consts), Program(jaxpr), results[0])


def _taking(jaxpr: Any, inputs: list[Any], steps: list[Any]) -> Any:
    """A program whose constants are all among its `inputs`, so that the cache holds on to none of them."""
    return jaxpr.replace(
        constvars=[], invars=inputs, eqns=steps, debug_info=jaxpr.debug_info._replace(arg_names=None)
    )


def constant_results(traced: Traced) -> Any:
    """Its results in NumPy, if all that it does is fill arrays with numbers that it holds. Otherwise None."""
    jaxpr, values = traced.program.jaxpr, dict[Any, np.ndarray]()

    def value_of(atom: Any) -> Any:
        dtype = atom.aval.dtype
        return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values.get(atom)

    for step in jaxpr.eqns:
        number = value_of(step.invars[0]) if step.primitive.name == "broadcast_in_dim" else None
        if number is None or number.ndim:
            return None
        values[step.outvars[0]] = np.broadcast_to(number, step.params["shape"])
    results = list(map(value_of, jaxpr.outvars))
    return None if any(result is None for result in results) else traced.results.unflatten(results)


def with_derivatives(traced: Traced, example: Any) -> Traced:
    """A scalar function of one tree, made fit to be differentiated after it has been looked up in the cache.

    Two functions of equal values may have different custom derivatives. If there are such rules, they join the key:
    those of two derivatives by the tree, and of one more by the constants if the caller is being differentiated.
    """
    if not any(equation.primitive.name in _RULES for equation in equations(traced.program.jaxpr)):
        return traced
    inputs = [leaf for leaf in jax.tree.leaves((traced, example)) if _is_traced_float(leaf)]
    # What `jit` has traced may be differentiated later, any number of times. It is compiled anew in any case.
    if inputs and is_staged():
        return traced.keyed_by(object())
    order = _order_of_differentiation(inputs) if inputs else 0
    if order > 1:
        return traced.keyed_by(object())
    moving = [leaf if order and _is_traced_float(leaf) else None for leaf in traced.constants]

    def value(function: Traced, moved: list[Any], x: Any) -> Any:
        return dataclasses.replace(function, constants=overlay(moved, function.constants))(x)

    def first(function: Traced, moved: list[Any], x: Any) -> Any:
        return jax.grad(value, (1, 2))(function, moved, x)

    def second(function: Traced, moved: list[Any], x: Any) -> Any:
        def total(moved: list[Any], x: Any) -> Any:
            level, slope = jax.value_and_grad(value, 2)(function, moved, x)
            return sum(leaf.real.sum() for leaf in jax.tree.leaves((level if order else None, slope)))

        return jax.vmap(jax.grad(total, (0, 1)), (None, 0))(moved, jax.tree.map(lambda leaf: leaf[None], x))

    for derivative in (second, first):
        # If the caller needs this derivative, it will meet the same error.
        with contextlib.suppress(Exception):
            result = trace(derivative, traced, moving, example)
            return traced.keyed_by((result.program, *map(contents, result.constants)))
    return traced.keyed_by(object())


def _is_traced_float(value: Any) -> bool:
    return is_traced(value) and jax.dtypes.issubdtype(value.dtype, np.inexact)


def _order_of_differentiation(values: Any) -> int:
    """How many eager derivatives are being taken through `values`. Each of them calls a custom rule at once."""
    orders = [0]
    identity = jax.custom_jvp(lambda values: values)

    @identity.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        orders.append(1 + _order_of_differentiation(primals[0]))
        return primals[0], tangents[0]

    identity(values)
    return max(orders)


def fit_for_vmap(traced: Traced) -> Traced:
    """A rule for `vmap` is Python code that runs later, and may read anything. gradx's own read nothing."""
    steps = equations(traced.program.jaxpr, except_scope=OWN_VMAP_RULE)
    return (
        traced.keyed_by(object())
        if any(step.primitive.name == "custom_vmap_call" for step in steps)
        else traced
    )


def with_numbers_as_constants(traced: Traced) -> Traced:
    """`traced`, with its Python floats as arguments too. Exponents stay, since XLA has quick forms for some."""
    jaxpr, numbers = traced.program.jaxpr, {}

    def lifted(atom: Any) -> Any:
        aval = atom.aval
        if not (isinstance(atom, Literal) and aval.dtype.kind == "f"):
            return atom
        variable = Var(aval)
        numbers[variable] = np.asarray(atom.val, aval.dtype)
        return variable

    steps = [
        step if step.primitive.name == "pow" else step.replace(invars=list(map(lifted, step.invars)))
        for step in jaxpr.eqns
    ]
    program = Program(_taking(jaxpr, [*numbers, *jaxpr.invars], steps))
    return Traced([*numbers.values(), *traced.constants], program, traced.results)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, ClosedJaxpr | Jaxpr)


def opened(jaxpr: Any) -> Any:
    """The equations and variables of a program, whether or not it holds constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def inner_programs(equation: Any) -> Iterator[tuple[str, Any]]:
    """The programs that an equation calls, each with the name of the parameter that holds it."""
    for name, value in equation.params.items():
        for member in value if isinstance(value, tuple) else (value,):
            if is_jaxpr(member):
                yield name, opened(member)


def equations(jaxpr: Any, platform: str | None = None, except_scope: str | None = None) -> Iterator[Any]:
    """Every equation, at any depth. A program that is called many times is walked each time.

    With a `platform`, code for others is left out. So is all that `jax.named_scope(except_scope)` holds.
    """
    for equation in jaxpr.eqns:
        if except_scope and except_scope in str(equation.source_info.name_stack):
            continue
        yield equation
        inner = [program for _, program in inner_programs(equation)]
        if platform and (platforms := equation.params.get("branches_platforms")):
            inner = [
                one for one, names in zip(inner, platforms, strict=True) if not names or platform in names
            ][:1]
        for program in inner:
            yield from equations(program, platform, except_scope)


def dtypes(jaxpr: Any) -> set[Any]:
    """The types of all inputs and intermediate results."""
    variables = [*opened(jaxpr).invars, *(var for equation in equations(jaxpr) for var in equation.outvars)]
    return {var.aval.dtype for var in variables if hasattr(var.aval, "dtype")}


def parameters(equation: Any) -> Iterator[tuple[str, Any]]:
    """The parameters that decide an equation's values."""
    ignored = _RULES.get(equation.primitive.name) or _LABELS.get(equation.primitive.name, ())
    return ((name, value) for name, value in equation.params.items() if name not in ignored)


def _operations(jaxpr: Any, seen: dict[int, Hashable]) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return contents(atom.val), atom.aval
        return numbers.setdefault(atom, len(numbers)), atom.aval

    inputs = tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
    steps = tuple(
        (
            step.primitive,
            step.ctx,
            *map(name, (*step.invars, *step.outvars)),
            *(Parameter(key, canonical_form(value, seen)) for key, value in parameters(step)),
        )
        for step in jaxpr.eqns
    )
    return inputs, steps, tuple(map(name, jaxpr.outvars))


def canonical_form(value: Any, seen: dict[int, Hashable]) -> Any:
    if is_jaxpr(value):
        if id(value) not in seen:
            seen[id(value)] = _operations(opened(value), seen), *map(contents, getattr(value, "consts", ()))
        return seen[id(value)]
    if isinstance(value, tuple | list):
        return type(value), *(canonical_form(member, seen) for member in value)
    if isinstance(value, np.ndarray | jax.Array):
        return contents(value)
    try:
        hash(value)
    except TypeError:
        return Unhashable(value)
    return type(value), value


def contents(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):
        return object()
    array = host_array(value)
    return Contents(array.dtype, array.shape, digest(array) if array.ndim else array.tobytes())

"""Finding out, from a function's traced operations, what each of its results can depend on.

The answers err one way only: an operation that is not known here is taken to mix entries.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from gradx.core.types import Leaves

# These count only where they keep their operand's shape.
_ELEMENTWISE = frozenset({
    "abs", "add", "add_any", "and", "atan", "atan2", "broadcast_in_dim", "cbrt", "ceil", "clamp", "complex", "conj",
    "convert_element_type", "copy", "copy_p", "div", "eq", "erf", "exp", "exp2", "expm1", "floor", "ge", "gt", "imag",
    "integer_pow", "is_finite", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "nextafter",
    "not", "or", "pow", "pvary", "real", "reduce_precision", "reshard", "round", "rsqrt", "select_n",
    "sharding_constraint", "sign", "sqrt", "square", "stop_gradient", "sub", "tanh", "xor",
})  # fmt: skip
_CALLS = frozenset(
    {"checkpoint", "closed_call", "cond", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
)


class _Kind(enum.Enum):
    ENTRIES = enum.auto()  # Each entry depends on the same entry of its inputs.
    SIZES = enum.auto()  # Such entries that have lost their signs, as squares have.
    NORM = enum.auto()  # A function of sums of sizes, or a flag for a whole array.
    MIXED = enum.auto()


class _Source(NamedTuple):
    """How a value depends on the inputs, and on which leaves. `None` stands for a value that does not."""

    kind: _Kind
    leaves: frozenset[int] = frozenset()


_MIXED, _NORM = _Source(_Kind.MIXED), _Source(_Kind.NORM)


def reads_values(function: Callable[[Leaves], Any], leaves: Leaves) -> bool:
    """Whether any result of `function(leaves)` depends on the leaves' values, and not just on their shapes."""
    program = jax.make_jaxpr(function)(leaves).jaxpr
    return any(_follow(program, [_MIXED] * len(program.invars)))


def is_entrywise(
    function: Callable[..., tuple[Leaves, Any]], inputs: Sequence[Leaves], slots: Any = None, *, norms: bool
) -> bool:
    """Whether no entry of an input can move another entry of the results.

    Args:
        function: From `*inputs, slots` to a list with one result for each leaf, and the next slots.
        inputs: Lists with one array for each leaf, or `None` for a leaf that is out of play.
        slots: A state, whose float arrays are taken to hold one value for each entry.
        norms: Whether entries may be multiplied by a function of norms, as in clipping.
    """
    program, (results, _) = jax.make_jaxpr(function, return_shape=True)(*inputs, slots)
    sources: list[_Source | None] = [
        _Source(_Kind.ENTRIES, frozenset({index}))
        for leaves in inputs
        for index, leaf in enumerate(leaves)
        if leaf is not None
    ]
    for slot in program.in_avals[len(sources) :]:
        has_entries = slot.ndim > 0 and jnp.issubdtype(slot.dtype, jnp.inexact)
        sources.append(_Source(_Kind.ENTRIES) if has_entries else None)
    found = _follow(program.jaxpr, sources, norms)
    positions = [index for index, result in enumerate(results) if result is not None]
    for index, source in zip(positions, found, strict=False):
        if source is not None and (source == _NORM or source.leaves - {index}):
            return False
    return _MIXED not in found


def _follow(program: Any, sources: list[_Source | None], norms: bool = False) -> list[_Source | None]:
    """The sources of a program's results, from those of its arguments."""
    known = dict(zip(program.invars, sources, strict=True))

    def read(atoms: Any) -> list[_Source | None]:
        return [None if isinstance(atom, Literal) else known.get(atom) for atom in atoms]

    for equation in program.eqns:
        operands = read(equation.invars)
        if not any(operands):
            continue
        if equation.primitive.name in _CALLS:
            results = _through_call(equation, operands, norms)
        elif equation.primitive.name == "optimization_barrier":
            results = operands
        else:
            results = [_through_operation(equation, operands, norms)] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return read(program.outvars)


def _through_call(equation: Any, operands: list[_Source | None], norms: bool) -> list[_Source | None]:
    if equation.primitive.name == "cond":
        programs, (choice, *operands) = equation.params["branches"], operands
    else:
        programs = [value for value in equation.params.values() if isinstance(value, ClosedJaxpr | Jaxpr)]
        choice = None
    if choice not in (None, _NORM) or not programs:
        return [_MIXED] * len(equation.outvars)
    branches = [_follow(getattr(program, "jaxpr", program), operands, norms) for program in programs]
    return [_joined(results) or choice for results in zip(*branches, strict=True)]


def _through_operation(equation: Any, operands: list[_Source | None], norms: bool) -> _Source | None:
    name, first = equation.primitive.name, operands[0]
    if all(source in (None, _NORM) for source in operands):
        return _NORM
    if name in ("reduce_sum", "reduce_max", "reduce_and", "reduce_or"):
        is_flag = equation.invars[0].aval.dtype == jnp.bool
        is_norm = first is not None and first != _MIXED and (is_flag or first.kind is _Kind.SIZES)
        return _NORM if norms and is_norm else _MIXED
    if name not in _ELEMENTWISE:
        return _MIXED
    # A norm may scale entries, or choose between two arrays of them.
    if name in ("mul", "div"):
        operands = [None if source == _NORM else source for source in operands]
    elif name == "select_n" and first == _NORM:
        operands = [None, *operands[1:]]
    for atom, source in zip(equation.invars, operands, strict=True):
        if source is not None and atom.aval.shape != equation.outvars[0].aval.shape:
            return _MIXED
    result = _joined(operands)
    if result is None or result in (_MIXED, _NORM):
        return _MIXED
    return result._replace(kind=_Kind.SIZES) if _gives_sizes(equation, operands) else result


def _gives_sizes(equation: Any, operands: list[_Source | None]) -> bool:
    name = equation.primitive.name
    if name in ("add", "convert_element_type", "max", "min"):
        return all(source is None or source.kind is _Kind.SIZES for source in operands)
    if name == "integer_pow":
        return equation.params["y"] == 2
    if name == "mul":
        return equation.invars[0] is equation.invars[1]
    return name in ("abs", "square")


def _joined(sources: Sequence[_Source | None]) -> _Source | None:
    """The source of a value that is made from several, entry by entry."""
    present = [source for source in sources if source is not None]
    if not present:
        return None
    if all(source == _NORM for source in present):
        return _NORM
    leaves = frozenset().union(*(source.leaves for source in present))
    if _MIXED in present or _NORM in present or len(leaves) > 1:
        return _MIXED
    return _Source(_Kind.ENTRIES, leaves)

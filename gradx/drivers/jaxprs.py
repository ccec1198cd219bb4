"""Walking a traced program."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr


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

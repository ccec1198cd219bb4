"""The compiled programs of all drivers, in one cache that forgets the least recently used."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero

from gradx.core import xla
from gradx.core.context import each, overlay
from gradx.core.opacity import opaque_parts
from gradx.core.ranges import is_staged, is_traced
from gradx.drivers.tracing import Program, Traced, fit_for_vmap, trace

# A program takes a few megabytes and up to some hundreds of memory maps, of which Linux allows 65,530.
CAPACITY = 64

Value = TypeVar("Value")
_programs: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


def remembered(key: Hashable, build: Callable[[], Value]) -> Value:
    """What `build` gave for an equal `key` before, or else what it gives now."""
    with _lock:
        if key in _programs:
            _programs.move_to_end(key)
            return _programs[key]
    value = build()
    with _lock:
        _programs[key] = value
        while len(_programs) > CAPACITY:
            _programs.popitem(last=False)
    return value


def clear() -> None:
    with _lock:
        _programs.clear()


def jitted(
    function: Callable[..., Any], *static: Hashable, like: Any = (), **options: Any
) -> Callable[..., Any]:
    """`jax.jit` of one of gradx's own functions, given its first arguments, for further arguments `like` these.

    A user's function must come as a `Traced` among those, or as its `Program` in `static`.
    """
    leaves, structure = jax.tree.flatten(like)

    def build() -> Callable[..., Any]:
        # A new object, so that JAX drops what it has compiled for it when this cache does.
        bound = functools.update_wrapper(functools.partial(function, *static), function, ("__name__",), ())
        del bound.__wrapped__
        return jax.jit(bound, **options)

    return remembered((function, static, repr(options), structure, *map(jax.typeof, leaves)), build)


def compiled(traced: Traced, donate: bool = False, **options: Any) -> Callable[..., Any]:
    """`traced`, compiled. With `donate`, it may overwrite its first argument."""
    constants = jax.device_put(traced.constants)
    run = jitted(program, traced.program, donate_argnums=(1,) * donate, **options)

    def call(first: Any = None, *rest: Any) -> Any:
        return traced.results.unflatten(run(constants, jax.tree.leaves(first), jax.tree.leaves(rest)))

    return call


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, as one compiled program, also under an eager `vmap` or `grad`."""
    if is_staged():  # An outer `jit` compiles it.
        return function(*arguments)
    traced = trace(function, *arguments)
    if not is_traced(traced, arguments):
        return compiled(traced)(*arguments)
    operations = fit_for_vmap(traced).program
    return traced.results.unflatten(
        _transformable(operations, [*traced.constants, *jax.tree.leaves(arguments)])
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _transformable(operations: Program, inputs: list[Any]) -> list[Any]:
    """Equal programs may differ in their custom derivatives. So only values come from the cache."""
    options = xla.light_optimisation(jax.local_devices()[0])
    return jitted(program, operations, compiler_options=options)([], inputs, [])


@functools.partial(_transformable.defjvp, symbolic_zeros=True)
def _derivative(operations: Program, primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> Any:
    (inputs,), (slopes,) = primals, tangents
    moving = [None if isinstance(slope, SymbolicZero) else slope for slope in slopes]
    run = jax.jit(lambda inputs: operations([], inputs))
    start = each(lambda value, _: value, inputs, moving)
    return jax.jvp(lambda values: run(overlay(values, inputs)), (start,), (moving,))


def with_optimizer(
    function: Callable[..., Any], static: tuple, tx: Any, *arguments: Any, **options: Any
) -> Any:
    """`function(*static, tx, *arguments)`, compiled, where `function` is gradx's own.

    An optimizer that holds someone else's code may read anything, so then the whole is traced at each call.
    """
    if not opaque_parts(tx):
        return jitted(function, *static, like=(tx, arguments), **options)(tx, *arguments)
    bound = functools.partial(function, *static)
    if is_traced(tx, arguments):  # The caller may differentiate it, by rules that a trace does not show.
        return bound(tx, *arguments)
    traced = trace(bound, tx, *arguments)
    return compiled(traced, **options)(tx, *arguments)


def program(operations: Program, constants: list[Any], first: Sequence[Any], rest: Sequence[Any]) -> Any:
    return operations(constants, [*first, *rest])

"""Finding what a compiled program must not be cached on.

`jit` keys its cache on the identity of a function, a class or an object. Any of them may read a variable that has
changed since, so a module that holds one must be run afresh at every call. gradx's own code reads none.
"""

import dataclasses
import enum
import functools
import types
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.module import Module, modules

_DATA = int | float | complex | str | enum.Enum | np.generic | np.dtype | jax.sharding.Mesh


def _is_ours(module_name: str) -> bool:
    return module_name.partition(".")[0] == __name__.partition(".")[0]


def opaque_parts(value: Any) -> list[Any]:
    """Everything in `value` that is neither immutable data nor gradx's own code."""
    if value is None or isinstance(value, _DATA):
        return []
    if isinstance(value, type):
        is_dtype = issubclass(value, np.generic) or isinstance(value, type(jnp.float32))
        return [] if is_dtype or _is_ours(value.__module__) else [value]
    if isinstance(value, types.FunctionType):
        # By its globals, since `functools.wraps` copies `__module__`.
        return [] if _is_ours(value.__globals__.get("__name__", "")) and not value.__closure__ else [value]
    if isinstance(value, Module):
        inside: Any = [(type(module), module._flatten()[1]) for module in modules(value)]
    elif isinstance(value, functools.partial):
        inside = value.func, *value.args, *value.keywords.values()
    elif dataclasses.is_dataclass(value):
        inside = type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))
    elif isinstance(value, tuple | frozenset | dict) and isinstance(value, Hashable):
        inside = value.values() if isinstance(value, dict) else value
    else:
        return [value]
    return [part for item in inside for part in opaque_parts(item)]

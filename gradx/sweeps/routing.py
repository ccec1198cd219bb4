"""Which of the user's functions each hyperparameter of a sweep is passed to."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

_BY_KEYWORD = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


def named_by(function: Callable[..., Any] | None, names: Sequence[str], positional: int) -> tuple[str, ...]:
    """Those of `names` that are the function's own parameters after its first few, and that no `partial` fixes."""
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    parameters = _parameters(function)
    free = {one.name for one in parameters[positional:] if one.kind in _BY_KEYWORD}
    free |= {one.name for one in parameters if one.kind is inspect.Parameter.KEYWORD_ONLY}
    return tuple(name for name in names if name in free and name not in fixed)


def for_optimizer(
    optimizer: Callable[..., Any], names: Sequence[str], declared: set[str], found: set[str]
) -> tuple[str, ...]:
    """The names to pass to the optimizer, given those `declared` for other functions and those `found` in them.

    A ready-made optimizer gets no declared name: a `weight_decay` in `loss_args` is not also AdamW's.
    """
    own = named_by(optimizer, names, 0)
    takes_any = any(one.kind is inspect.Parameter.VAR_KEYWORD for one in _parameters(optimizer))

    def is_passed(name: str) -> bool:
        if name in declared:
            return name in own and not _is_ready_made(optimizer)
        return name in own or takes_any or name not in found

    return tuple(filter(is_passed, names))


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # None, or a function that is not written in Python.
        return []


def _is_ready_made(optimizer: Any) -> bool:
    while isinstance(optimizer, functools.partial):
        optimizer = optimizer.func
    return str(getattr(optimizer, "__module__", "")).partition(".")[0] in ("gradx", "optax")

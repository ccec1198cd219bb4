"""Which of the user's functions each hyperparameter of a sweep is passed to."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any


def named_by(
    function: Callable[..., Any] | None,
    names: Sequence[str],
    positional: int,
    keep_defaults: Sequence[str] = (),
) -> tuple[str, ...]:
    """Those of `names` that are the function's own parameters after its first few.

    A value that a `partial` fixes is left alone, and so is the default of a name in `keep_defaults`.
    """
    fixed = function.keywords if isinstance(function, functools.partial) else {}

    def is_free(place: int, parameter: inspect.Parameter) -> bool:
        if parameter.name in fixed or (
            parameter.name in keep_defaults and parameter.default is not parameter.empty
        ):
            return False
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            return place >= positional
        return parameter.kind is parameter.KEYWORD_ONLY

    free = {one.name for place, one in enumerate(_parameters(function)) if is_free(place, one)}
    return tuple(name for name in names if name in free)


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

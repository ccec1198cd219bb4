"""NNX's conventions: `Param`s are trained, a call updates other variables in place, and `eval()` sets the mode."""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

_MODE_FLAGS = "deterministic", "use_running_average"


def has_own_variables(node: Any) -> bool:
    """Whether NNX's conventions decide what is trained here. A bare `Param` is an ordinary pytree."""
    if isinstance(node, nnx.Variable):
        return not isinstance(node, nnx.Param)
    return isinstance(node, nnx.Module | nnx.Rngs | nnx.RngStream)


def split(modules: Sequence[Any]) -> tuple[Any, list[tuple[Any, Any, Any]]]:
    """Their graph, and each one's params, random streams and statistics. A shared variable appears once."""
    graph, *states = nnx.split(list(modules), nnx.Param, nnx.RngState, ...)
    # The states hold the modules' own variables, and rebuilding a tree copies them.
    params, streams, statistics = jax.tree.map(lambda leaf: leaf, states)
    empty: Any = nnx.State({})
    return graph, [
        (params.get(i, empty), streams.get(i, empty), statistics.get(i, empty)) for i in range(len(modules))
    ]


def merge(graph: Any, parts: Sequence[tuple[Any, ...]], inference: bool) -> list[Any]:
    """New modules from what `split` gave."""
    states = [
        nnx.State({index: state})
        for index, part in enumerate(parts)
        for state in part
        if isinstance(state, nnx.Variable) or state
    ]
    modules = nnx.merge(graph, nnx.State({}), *states, copy=True)
    for module in modules if inference else ():
        if isinstance(module, nnx.Module):
            _for_inference(module)
    return modules


def _for_inference(module: nnx.Module) -> None:
    """As `module.eval()`, which would overwrite a submodule that has a flag's name, or may be no switch at all."""
    if type(module).eval is not nnx.Module.eval and _needs_no_argument(module.eval):
        module.eval()
        return
    for _, inner in nnx.iter_modules(module):
        for name in _MODE_FLAGS:
            if isinstance(getattr(inner, name, ""), bool | None):
                setattr(inner, name, True)


def _needs_no_argument(method: Any) -> bool:
    kinds = (parameter.kind for parameter in inspect.signature(method).parameters.values())
    return all(kind is inspect.Parameter.VAR_KEYWORD for kind in kinds)

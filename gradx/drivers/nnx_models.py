"""NNX's conventions: `Param`s are trained, a call updates other variables in place, and `eval()` sets the mode."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx


def is_module(node: Any) -> bool:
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
    states = [nnx.State({index: state}) for index, part in enumerate(parts) for state in part if state]
    modules = nnx.merge(graph, nnx.State({}), *states, copy=True)
    for module in modules if inference else ():
        if isinstance(module, nnx.Module):
            module.eval()
    return modules

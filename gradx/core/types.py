"""Names for the values that pass through a transformation."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax

ArrayTree: TypeAlias = Any
Params: TypeAlias = ArrayTree
Updates: TypeAlias = ArrayTree
OptState: TypeAlias = ArrayTree
Scalar: TypeAlias = Any  # A Python number, a 0-d array or a tracer.
Schedule: TypeAlias = Callable[[Scalar], Scalar]
ScalarOrSchedule: TypeAlias = Scalar | Schedule
MaskOrFn: TypeAlias = Any
TransformInitFn: TypeAlias = Callable[[Params], OptState]
TransformUpdateFn: TypeAlias = Callable[..., tuple[Updates, OptState]]
TransformUpdateExtraArgsFn: TypeAlias = TransformUpdateFn

# A number, a tracer or a schedule when passed in; an array by the time a rule's arithmetic reads it.
Hyper: TypeAlias = Any

# One entry for each leaf of the params: an array, or None for a leaf that is out of play.
Leaves: TypeAlias = list[Any]

Array: TypeAlias = jax.Array


class EmptyState(NamedTuple):
    """The state of a hand-written transformation that keeps nothing."""

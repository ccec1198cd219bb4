"""Names for the values that pass through a transformation."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import numpy as np

Array: TypeAlias = jax.Array
Scalar: TypeAlias = float | np.number[Any] | np.ndarray[Any, Any] | jax.Array
Schedule: TypeAlias = Callable[[Any], Scalar]
ScalarOrSchedule: TypeAlias = Scalar | Schedule

# Any registered class can be a pytree, which no type can say. A function that gives back what it took uses `Tree`.
ArrayTree: TypeAlias = Any
Params: TypeAlias = ArrayTree
Updates: TypeAlias = ArrayTree
OptState: TypeAlias = ArrayTree
Tree = TypeVar("Tree")

TransformInitFn: TypeAlias = Callable[[Params], OptState]
TransformUpdateFn: TypeAlias = Callable[..., tuple[Updates, OptState]]
TransformUpdateExtraArgsFn: TypeAlias = TransformUpdateFn
ShouldSkipUpdateFunction: TypeAlias = Callable[[Updates, Any, Params | None], tuple[Any, ArrayTree]]

# One entry for each leaf of the params: an array, or None for a leaf that is out of play.
Leaves: TypeAlias = list[Any]


class Record(Protocol):
    """A dataclass, such as an Equinox module of bools."""

    __dataclass_fields__: ClassVar[dict[str, Any]]


MaskOrFn: TypeAlias = bool | str | Collection[Any] | Record | Callable[[Any], Any] | None

if TYPE_CHECKING:

    class Hyper:
        """A field that is given a number or a schedule, and is an array or a `Decay` by the time a rule reads it."""

        def __get__(self, module: object, kind: object = None) -> Any: ...
        def __set__(self, module: object, value: ScalarOrSchedule | None) -> None: ...

else:
    Hyper = ScalarOrSchedule


class EmptyState(NamedTuple):
    """The state of a hand-written transformation that keeps nothing."""

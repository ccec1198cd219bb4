"""The state of every gradx transformation."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax


class _Fields(NamedTuple):
    count: Any  # type: ignore[assignment]
    stages: dict[str, Any]
    carry: Any = None


class State(_Fields):
    """An optimizer's state.

    A slot that only one stage has can be read as an attribute, such as `state.mu` or `state.hyperparams`.

    Attributes:
        count: The number of steps taken, or `None` in a nested state that shares the outer count.
        stages: The slots of each stateful stage, by the stage's name.
        carry: For each 16-bit param, its float32 value, which keeps what rounding drops. `None` if there are none.
    """

    __slots__ = ()

    def _owner(self, slot: str) -> str:
        owners = [key for key, slots in self.stages.items() if slot in getattr(slots, "_fields", ())]
        if len(owners) != 1:
            raise AttributeError(
                f"{len(owners)} of this state's stages have a slot {slot!r}. Its stages are "
                f"{list(self.stages)}; gradx.tree.get(state, {slot!r}) also searches inside wrappers."
            )
        return owners[0]

    def __getattr__(self, name: str) -> Any:
        # JAX also builds states around placeholders, such as `in_axes` and shardings.
        if name.startswith("_") or not isinstance(self.stages, dict):
            raise AttributeError(name)
        return getattr(self.stages[self._owner(name)], name)

    def _replace(self, **values: Any) -> Self:  # type: ignore[override]
        fields = self._asdict()
        for name, value in values.items():
            if name in fields:
                fields[name] = value
            else:
                owner, stages = self._owner(name), fields["stages"]
                fields["stages"] = {**stages, owner: stages[owner]._replace(**{name: value})}
        return type(self)(**fields)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.stages[index]
        for key, slots in self.stages.items():
            place = re.search(r"_(\d+)_of_(\d+)$", key)
            if place and index in (int(place[1]), int(place[1]) - int(place[2])):
                return slots
        raise TypeError(
            f"gradx keys state by stage name, not by position, so state[{index!r}] means nothing. Use "
            f'gradx.tree.get(state, "mu") to find a slot. This state\'s stages are {list(self.stages)}.'
        )


def find_slots(state: Any, wanted: Callable[[Any], bool]) -> list[Any]:
    """The outermost nodes of any optimizer's state that are `wanted`."""
    return [node for node in jax.tree.leaves(state, is_leaf=wanted) if wanted(node)]


def positional_name(name: str, index: int, length: int) -> str:
    """The name under which `state[index]` finds a member of a chain of `length`."""
    return f"{name}_{index}_of_{length}"

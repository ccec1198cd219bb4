"""Applying transformations one after another."""

from collections.abc import Iterator

from gradx.core.compatibility import check_stages
from gradx.core.foreign import as_stage
from gradx.core.module import call_repr, child
from gradx.core.pair import GradientTransformation
from gradx.core.pipeline import Part
from gradx.core.stage import Stage
from gradx.core.state import positional_name


class chain(Stage):
    """Apply transformations in order, each to the updates of the one before.

    They may be gradx's, Optax's or your own pairs. All share one step count, and nesting chains changes
    neither the results nor the state.

    Args:
        *args: The transformations, first to last. Put clipping before an optimizer, and rescaling of steps
            after it.
    """

    stages: tuple[Stage, ...] = child()

    def __init__(self, *args: GradientTransformation) -> None:
        self.assign(stages=tuple(map(as_stage, args)))
        if any(member.traits.constrains for member in self.stages):
            check_stages(self)

    def parts(self) -> Iterator[Part]:
        for index, member in enumerate(self.stages):
            for part in member.parts():
                if part.stage.traits.found_by_position:
                    part = part._replace(key=positional_name(part.stage.name, index, len(self.stages)))
                yield part

    def __repr__(self) -> str:
        return call_repr(self.title, list(map(repr, self.stages)))

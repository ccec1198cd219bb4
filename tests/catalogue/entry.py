import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    """The public name below `gradx`, such as "conventions.keras.adam". A variant may follow after a colon."""
    make: Callable[..., Any]
    """From `arguments`, as keywords, to the transformation."""
    arguments: dict[str, float] = dataclasses.field(default_factory=dict)
    """A value for every numeric argument. Tests trace, batch and differentiate them. Counts are ints."""
    extra: Callable[..., dict[str, Any]] | None = None
    """From `(grads, params)` to the extra keywords of `update`."""
    refuses: dict[str, str] = dataclasses.field(default_factory=dict)
    """Checks of `gradx.testing` that make no sense for this method, each with the reason. They must raise."""
    exempt: dict[str, str] = dataclasses.field(default_factory=dict)
    """Checks whose premise does not hold for this method, each with the reason."""

    def build(self, **changes):
        return self.make(**self.arguments | changes)

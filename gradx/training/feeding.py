"""The data of a `fit`, and how much of it the run is to read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gradx.drivers.arguments import steps_or_epochs, whole
from gradx.drivers.data import Dataset, is_stream
from gradx.training.streams import batches_per_epoch, passes, repeating

# Whether the loss accepts a batch, which settles what a list of arrays is.
Takes = Callable[[Any], bool]


@dataclass(frozen=True)
class Feed:
    """Attributes:
    data: A Dataset, or an iterable of batches.
    steps: How many to take, or None for `epochs` passes over an iterable.
    epoch: The steps of one epoch, or 0 if an iterable does not say.
    """

    data: Any
    batch_size: int | None
    steps: int | None
    epochs: int | None
    epoch: int

    @classmethod
    def of(cls, data: Any, batch_size: Any, steps: Any, epochs: Any, takes: Takes) -> "Feed":
        streamed = is_stream(data, batch_size, takes)
        steps_or_epochs("fit", steps, epochs, is_needed=not streamed)
        if not streamed:
            data = Dataset.of(data)
            batch_size = data.check_batch_size(batch_size)
        elif batch_size is not None:
            raise ValueError(
                "batch_size cuts arrays into batches, but data already yields batches. Leave it out."
            )
        epoch = batches_per_epoch(data) if streamed else data.steps_to_cover(batch_size)
        if epochs is not None:
            epochs = whole("epochs", epochs, at_least=0)
            steps = epochs * epoch if epoch else None
        return cls(
            data, batch_size, steps if steps is None else whole("steps", steps, at_least=0), epochs, epoch
        )

    @property
    def is_stream(self) -> bool:
        return not isinstance(self.data, Dataset)

    @property
    def whole_batches(self) -> int:
        """The steps whose losses make one check for `reduce_on_plateau`, or 0 if that is unknown."""
        return self.epoch if self.is_stream else self.data.steps_per_epoch(self.batch_size)

    def batches(self, first_step: int) -> Iterator[Any]:
        if self.steps is None:
            return passes(self.data, 1 if self.epochs is None else self.epochs)
        return repeating(self.data, first_step)


def as_validation(validation: Any, batch_size: int | None, takes: Takes) -> Any:
    """A Dataset, an iterable of batches that can be read again, or None."""
    if isinstance(validation, Iterator):
        raise TypeError(
            "validation is an iterator, which can be read only once. Pass arrays, a list or a loader."
        )
    if validation is None or is_stream(validation, batch_size, takes):
        return validation
    return Dataset.of(validation, "validation")

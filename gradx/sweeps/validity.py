"""Finding the values that an optimizer refuses. It cannot check a tracer, so it is built from the numbers too."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gradx.sweeps.dimensions import INSIDE, Choice, Dimension, is_numeric
from gradx.sweeps.spaces import Space
from gradx.sweeps.structures import INVALID, Structure
from gradx.sweeps.study import Study
from gradx.sweeps.traced_trial import TracedTrial

# Building an optimizer can take longer than a small trial, so past this many points only some are tried at first.
_SPREAD = 64


def check_each_name(study: Study, space: Space, structures: Sequence[Structure[TracedTrial]]) -> None:
    """Raises if the least or greatest value of a name is wrong whatever the other values in its part are."""

    def own_error(structure: Structure[TracedTrial], value: dict[str, Any]) -> Exception | None:
        """The error that the value causes while the other numbers are unknown."""
        trial = structure.traced

        def build(values: Any) -> None:
            study.optimizer_at(trial.static | values | value)

        if _error(study, space[structure.points[0]] | value):
            try:
                jax.eval_shape(build, trial.values)
            except INVALID as error:
                return None if isinstance(error, jax.errors.JAXTypeError) else error
        return None

    for structure in structures:
        part = space.parts[number := space.part_of[structure.points[0]]]
        kin = [one for one in structures if space.part_of[one.points[0]] == number]
        for name, column in _numbers(space, structure.points, structure.traced).items():
            for end in (
                _ends(part.dimensions[name]) if part.search else [column.min().item(), column.max().item()]
            ):
                if (error := own_error(structure, {name: end})) and all(
                    own_error(one, {name: end}) for one in kin
                ):
                    raise error


def invalid_together(
    study: Study, space: Space, points: np.ndarray, trial: TracedTrial
) -> dict[int, Exception]:
    """The error of each point whose optimizer cannot be built."""

    def errors(points: np.ndarray) -> dict[int, Exception]:
        return {point: error for point in points.tolist() if (error := _error(study, space[point]))}

    columns = list(_numbers(space, points, trial).values())
    if len(points) > _SPREAD and not errors(points[_suspects(columns, len(points))]):
        return {}
    return errors(points)


def _suspects(columns: list[np.ndarray], count: int) -> np.ndarray:
    """An even spread, and the places that would be the first to break a bound on one number or on a pair."""
    with np.errstate(all="ignore"):
        pairs = [(a + b, a - b, a * b, a / b) for a, b in itertools.combinations(columns, 2)]
    ends = [end(one) for one in itertools.chain(columns, *pairs) for end in (np.argmin, np.argmax)]
    return np.unique([*ends, *np.linspace(0, count - 1, _SPREAD).astype(int)])


def _numbers(space: Space, points: np.ndarray, trial: TracedTrial) -> dict[str, np.ndarray]:
    columns = {name: space[name][points] for name in trial.values if name in trial.study.optimizer_args}
    typed = {name: np.array(one.tolist()) if one.dtype == object else one for name, one in columns.items()}
    return {name: column for name, column in typed.items() if is_numeric(column)}


def _ends(dimension: Dimension) -> list[Any]:
    """A search may go as good as to the ends of a range."""
    values = dimension.values if isinstance(dimension, Choice) else dimension.at(np.array(INSIDE))
    return [values.min().item(), values.max().item()]


def _error(study: Study, values: dict[str, Any]) -> Exception | None:
    try:
        study.optimizer_at(values)
    except INVALID as error:
        return error.with_traceback(None)
    return None

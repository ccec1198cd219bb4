"""Finding out which of `tune`'s points JAX can trace, and what tells one function's study from another's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradx.checkpoint import identity
from gradx.drivers.leaves import digest
from gradx.drivers.models import Skeleton, Weights
from gradx.sweeps.chunks import Chunk
from gradx.sweeps.describing import Description, Witness
from gradx.sweeps.function_trials import FunctionRunner, FunctionStudy, FunctionTrial, NotTraced, traced_trial
from gradx.sweeps.machines import Machine
from gradx.sweeps.points import Points
from gradx.sweeps.spaces import Space
from gradx.sweeps.structures import Structure, find_structures, split_by, value_shapes
from gradx.sweeps.traced_function import ASSUMED_STEPS

# Compiled for chunks of another shape, or on another CPU, a trial rounds otherwise.
_SLACK = 1e-3


class FunctionPoints(Points):
    """The points of `tune`.

    Attributes:
        jit: Whether the function is traced. If None, its first point decides, in one attempt.
    """

    work_in_a_step = ASSUMED_STEPS

    def __init__(
        self,
        study: FunctionStudy,
        space: Space,
        static: set[str],
        machine: Machine,
        saved: bool,
        jit: bool | None,
    ) -> None:
        super().__init__(study, space, static, machine, saved)
        self.jit, self._must_trace = jit, bool(jit)
        self._traces: dict[tuple, FunctionTrial] = {}
        self._first_errors: list[Exception] = []

    def trace(self, point: dict[str, Any], values: dict[str, Any]) -> FunctionTrial:
        """No point is traced twice, since the part of a function that runs on the host may be costly."""
        fixed = [
            (name, type(one), one if np.isscalar(one) else id(one))
            for name, one in point.items()
            if name not in values
        ]
        # A row of a column is made anew each time, so it has no identity to key by.
        if any(isinstance(point[name], np.ndarray) for name, _, _ in fixed):
            return traced_trial(self.study, point, values)
        if (key := (*fixed, *sorted(values))) not in self._traces:
            self._traces[key] = traced_trial(self.study, point, values)
        return self._traces[key]

    def _find_structures(self, waiting: np.ndarray) -> list[Structure[Any]]:
        found: list[Structure[Any]] = []
        for number in np.unique(self.space.part_of[waiting]).tolist():
            rows, part = self.space.part(number)
            numbers = [name for name in part.names if part[name].dtype != object and name not in self._static]
            others = [name for name in part.names if name not in numbers]
            floats = [
                name for name in numbers if part[name].dtype.kind == "f" and part.dimensions[name].varies
            ]
            own, plain = np.intersect1d(rows, waiting), FunctionTrial(self.study)
            left = []
            for group in split_by(self.space, own, others):
                traced = self._traced_group(group, value_shapes(part, floats), plain)
                found += traced
                if not traced:
                    left.append(group)
            if left:  # If all is plain, one structure takes any later point of this part.
                free = part.names if self.jit is False else ()
                found.append(Structure(np.sort(np.concatenate(left)), free, plain))
        return found

    def _traced_group(
        self, group: np.ndarray, floats: dict[str, Any], plain: FunctionTrial
    ) -> list[Structure[Any]]:
        """The structures of points that differ only in numbers, or none if they must run as plain Python.

        There the user's own error comes again, and is reported as it is.
        """
        if self.jit is False:
            return []
        try:
            if not self._must_trace:
                self.trace(self.space[group[0]], floats)
            self.jit = True
            return find_structures(self.space, self._static, self.trace, group, None, self._warned)
        except Exception as error:
            if self._must_trace and isinstance(error, NotTraced):
                raise TypeError(
                    "fn's scores do not come from JAX, so it cannot be compiled. Leave out jit."
                ) from None
            if self._must_trace:
                raise
            if self.jit is None and isinstance(error, NotTraced) and error.scores is not None:
                plain.known[int(group[0]), 0] = error.scores
            self.jit = bool(self.jit)
            return []

    def _valid(self, points: np.ndarray, structure: Structure[Any]) -> np.ndarray:
        return points

    def _check_first(self, structures: list[Structure[Any]]) -> None:
        pass

    def _runner(self, trial: Any, chunk: Chunk, columns: int, holds_states: bool) -> Any:
        if trial.function is None:
            self.threads = 0
            chunk = Chunk(1, 1, chunk.devices[:1])
        return FunctionRunner(trial, chunk, self._first_errors)


class FunctionDescription(Description):
    """A traced function is known by its operations, and a plain one by its source."""

    _points: FunctionPoints

    def settings(self) -> dict[str, Any]:
        return self._study.settings()

    @functools.cached_property
    def _data(self) -> dict[str, Any]:
        return {}

    def whole(self) -> dict[str, Any]:
        return super().whole() | {"is plain": not self._points.jit}

    def expect(self, saved: dict[str, Any]) -> None:
        """Finding out again whether the function traces would call it for a trial that is finished."""
        if saved["is plain"] and self._points.jit is None:
            self._points.jit = False

    def _functions(self, row: int, types: dict[str, str], traced: list[str]) -> dict[str, Any]:
        points = self._points
        if not points.structures[points.structure_of[row]].traced.functions:
            return {"fn": self._source}
        return super()._functions(row, types, traced)

    @functools.cached_property
    def _source(self) -> list[str]:
        return [digest(_source_of(self._study.fn))]

    def _trace(self, point: dict[str, Any], traced: list[str]) -> dict[str, Any]:
        values = jax.eval_shape(lambda values: values, {name: point[name] for name in traced})
        function = self._points.trace(point, values).function
        assert function is not None
        operations = identity.of_function(function.traced, values, self._study.seeds.shape)
        return {"fn": operations, "the names of the scores": function.results.names}

    def _shares_objects(self, structure: dict[str, Any], rows: list[int]) -> bool:
        is_plain = isinstance(structure["functions"]["fn"], list)
        return is_plain or super()._shares_objects(structure, rows)

    def _for_old_formats(self, point: dict[str, Any]) -> tuple:
        return ()

    def model_at(self, row: int) -> tuple[Weights, Skeleton]:
        return FunctionTrial.state.weights, FunctionTrial.skeleton

    def measure(self, witness: Witness) -> dict[str, Any]:
        return {}

    def check(
        self, witness: Witness, recorded: dict[str, Any], found: identity.Comparison, saved: dict[str, Any]
    ) -> list[str]:
        """Where the operations prove nothing, as after an upgrade, the best trial must score as it did."""
        points = self._points
        runner: Any = points.runners[points.structure_of[witness.point]]
        if not found.unproven or not runner.trial.function:
            return []
        points.build()
        scores = runner.scores(points.space, np.array([witness.point]), np.array([witness.seed]))
        score = float(self._study.goal.required(jax.tree.map(lambda leaf: leaf[0, 0], scores)))
        if np.isclose(score, witness.score, rtol=_SLACK, atol=0):
            return []
        return [f"fn, whose best trial scores otherwise ({witness.score:.7g} there, {score:.7g} here)"]


def _source_of(fn: Callable[..., Any]) -> str:
    """Its text, and any plain values that a `partial` fixes. One that was typed at a prompt has only its bytecode."""
    if isinstance(fn, functools.partial):
        fixed = [*enumerate(fn.args), *sorted(fn.keywords.items())]
        plain = [(name, value) for name, value in fixed if np.isscalar(value) or value is None]
        return _source_of(fn.func) + repr(plain)
    fn = inspect.unwrap(fn)
    function = fn if inspect.isroutine(fn) else type(fn).__call__
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return _bytecode(function.__code__) if hasattr(function, "__code__") else function.__qualname__


def _bytecode(code: Any) -> str:
    constants = [_bytecode(one) if inspect.iscode(one) else repr(one) for one in code.co_consts]
    return repr((code.co_code, code.co_names, constants))

"""What tells the study of one `sweep` from another's. Its points and seeds are left to `resuming.py`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from gradx.checkpoint import checks, identity, trees
from gradx.checkpoint.folder import Folder
from gradx.core import Stage
from gradx.drivers import compiling, scoring
from gradx.drivers.models import Skeleton, Weights
from gradx.drivers.problem import Problem
from gradx.drivers.scoring import Scores
from gradx.rules import set_to_zero
from gradx.sweeps.dimensions import codes
from gradx.sweeps.points import Points
from gradx.sweeps.repeating import repeated
from gradx.sweeps.structures import INVALID

_NUMBERS: dict[str, Callable[[Any], Any]] = {"int": int, "float": float}


class Witness(NamedTuple):
    """A trial on whose trained weights the user's functions are checked.

    Attributes:
        point: The point that it began as.
        weights: Its arrays, by path.
        curve: Its first mean losses, over those spans of steps that it finished as that point.
        score: Its score at the last step.
    """

    point: int
    seed: int
    weights: dict[str, np.ndarray]
    curve: np.ndarray
    score: float = np.nan


class Description:
    """The functions are traced once for each structure, at its first point, with its traced values unknown."""

    def __init__(self, points: Points) -> None:
        self._points, self._study = points, points.study
        self._traced: dict[str, dict[str, Any]] = {}

    @property
    def is_private(self) -> bool:
        return any(structure.traced.secret is not None for structure in self._points.structures)

    def whole(self) -> dict[str, Any]:
        """A search may add structures as it goes."""
        structures = []
        for structure in self._points.structures:
            row, shapes = int(structure.points[0]), structure.traced.values
            types = {name: type(value).__name__ for name, value in self._points.space[row].items()}
            types |= {name: "float" for name, one in shapes.items() if one.dtype.kind == "f" and not one.ndim}
            where = {"point": row, "traced": sorted(shapes), "types": types}
            structures.append(where | {"functions": self._functions(row, types, sorted(shapes))})
        return (
            self.settings() | self._data | {"environment": identity.environment(), "structures": structures}
        )

    def settings(self) -> dict[str, Any]:
        study = self._study
        # With `epochs`, the default schedule counts only if an optimizer reads its evaluations.
        every = study.evaluate_every if self._points.schedule else None
        return study.settings() | {"evaluate_every": every, "min_delta": float(study.min_delta)}

    @functools.cached_property
    def _data(self) -> dict[str, Any]:
        study = self._study
        validation = study.validation and identity.of_arrays(study.validation.arrays)
        return {"data": identity.of_arrays(study.dataset.arrays), "validation": validation}

    def compare(
        self, folder: Folder, allowed: dict[str, Any], moved: dict[int, dict[int, int]]
    ) -> identity.Comparison:
        """How it differs from the folder's study, apart from the `allowed` saved values.

        `moved` has, for each saved structure, the row that each of its points now has.
        """
        saved, environment = folder.study, {"environment": identity.environment()}
        found = identity.compare(saved, self.settings() | self._data | allowed)
        for number, rows in moved.items():
            structure, shared = saved["structures"][number], list(rows.values())
            row = rows.get(structure["point"], shared[0])
            if not self._shares_objects(structure, shared):
                found.differences.append("space")
            point = self._values(row, structure["types"])
            try:
                now = self._functions(row, structure["types"], structure["traced"]) | environment
                trial = self._for_old_formats(point)
            except INVALID:
                found.differences.append(f"what the functions make of {point}")
                continue
            was = structure["functions"] | {"environment": saved["environment"]}
            found = found.joined(folder.compare(was, now, *trial))
        return found

    def expect(self, saved: dict[str, Any]) -> None:
        """Hears of the folder's study, before anything is traced."""

    def _shares_objects(self, structure: dict[str, Any], rows: list[int]) -> bool:
        """A function in the space is known only by its name, so the points that shared one must still do so."""
        objects = {name for name, kind in structure["types"].items() if kind not in _NUMBERS}
        return not any(
            codes(self._points.space[name][rows]).any() for name in objects - set(structure["traced"])
        )

    def _for_old_formats(self, point: dict[str, Any]) -> tuple:
        problem, weights = self._problem(point, 0)
        return problem.but(data=self._study.dataset.arrays), weights

    def _values(self, row: int, types: dict[str, str]) -> dict[str, Any]:
        """More values may have turned a column of integers into one of floats."""
        point = self._points.space[row]
        return point | {name: _NUMBERS[kind](point[name]) for name, kind in types.items() if kind in _NUMBERS}

    def _functions(self, row: int, types: dict[str, str], traced: list[str]) -> dict[str, Any]:
        if (key := repr((row, types, traced))) not in self._traced:
            self._traced[key] = self._trace(self._values(row, types), traced)
        return self._traced[key]

    def _trace(self, point: dict[str, Any], traced: list[str]) -> dict[str, Any]:
        study, skeletons = self._study, list[Skeleton]()
        inputs = (
            jax.eval_shape(lambda values: values, {name: point[name] for name in traced}),
            study.seeds.shape,
        )
        # Otherwise what the optimizer's factory computes would count as part of each function.
        without_optimizer = dataclasses.replace(study, optimizer=lambda **_: set_to_zero())

        def first_weights(inputs: Any) -> Weights:
            weights, skeleton = study.first_weights(point | inputs[0], inputs[1])
            skeletons.append(skeleton)
            return weights

        def problem_at(inputs: Any, held_out: Any = None) -> Problem:
            return without_optimizer.problem(point | inputs[0], inputs[1], skeletons[0], held_out)

        def tx_at(inputs: Any) -> Stage:
            return study.optimizer_at(point | inputs[0])

        def evaluate(inputs: Any, weights: Weights, held_out: Any) -> Any:
            return scoring.checked(problem_at(inputs, held_out).call_evaluate(weights))

        found: dict[str, Any] = {"init_fn": identity.of_function(first_weights, inputs)}
        weights = jax.eval_shape(first_weights, inputs)
        batch = study.dataset.batch_shapes(study.batch_size_at(point))
        found |= identity.of_problem(problem_at, tx_at, inputs, weights, batch)
        try:
            held_out = study.dataset.batch_shapes(study.folds.size) if study.folds else None
            found["evaluate"] = study.evaluate and identity.of_function(evaluate, inputs, weights, held_out)
        except Exception:  # It is plain Python, which only its scores can tell.
            found["evaluate"] = "plain Python"
        return found

    def _problem(self, point: dict[str, Any], seed: int) -> tuple[Problem, Weights]:
        """A trial's problem, and the shapes of its weights."""
        study = self._study
        weights, skeleton = study.first_shapes(point)
        return study.problem(point, study.seeds.words[seed], skeleton, study.held_out(seed)), weights

    def model_at(self, row: int) -> tuple[Weights, Skeleton]:
        """The shapes of a point's weights, and its skeleton."""
        problem, weights = self._problem(self._points.space[row], 0)
        return weights, problem.skeleton

    # The checks on trained weights

    def measure(self, witness: Witness) -> dict[str, Any]:
        """What a later call computes again, to show that it is the same study."""
        weights, functions = self._measures(witness)
        return {name: checks.recorded(function, weights) for name, function in functions.items()}

    def check(
        self, witness: Witness, recorded: dict[str, Any], found: identity.Comparison, saved: dict[str, Any]
    ) -> list[str]:
        """What the witness shows to differ from the `saved` study, in which nothing else was `found`."""
        study = self._study
        weights, functions = self._measures(witness)
        scorer = "evaluate" if study.evaluate else "validation" if study.validation else "loss_fn"
        if np.isscalar(recorded["scores"]):  # It is the monitored one alone.
            every_score = functions["scores"]
            functions["scores"] = lambda weights: study.goal.required(every_score(weights))
        for part, name in {"loss": "loss_fn", "scores": scorer}.items():
            if recorded[part] is None or (part == "scores" and not found.scores_alike):
                continue
            if differences := checks.differences(name, recorded[part], functions[part], weights, saved):
                return differences
        return self._replay(witness, weights, found) if found.unproven else []

    def _measures(self, witness: Witness) -> tuple[Weights, dict[str, Callable[[Weights], Any]]]:
        study, point = self._study, self._points.space[witness.point]
        problem, like = self._problem(point, witness.seed)
        saved = trees.filled(like._asdict(), witness.weights, problem.skeleton.untrained)
        weights, step = jax.device_put(Weights(**saved)), study.steps * study.span_at(point)
        structure = self._points.structures[self._points.structure_of[witness.point]]

        def loss(weights: Weights) -> Any:
            size = study.batch_size_at(point)
            batch = study.dataset.take(slice(size)) if size else study.dataset.arrays
            return checks.loss_on(problem, weights, batch)(weights, step)

        def in_jax(weights: Weights, validation: Any) -> Scores:
            validated = problem.but(validation=validation).validate(weights, np.int32(step))
            return validated if structure.traced.evaluates_on_host else problem.evaluate(weights, validated)

        def scores(weights: Weights) -> Scores:
            found = compiling.briefly(in_jax, weights, problem.validation)(weights, problem.validation)
            if structure.traced.evaluates_on_host:
                found = problem.evaluate(weights, found)
            return jax.tree.map(np.asarray, found)

        return weights, {"loss": loss, "scores": scores}

    def _replay(self, witness: Witness, weights: Weights, found: identity.Comparison) -> list[str]:
        """Where the functions' operations prove nothing, the first points of its curve must come again."""
        study, point = self._study, self._points.space[witness.point]
        steps = checks.steps_to_replay(self._problem(point, witness.seed)[0], weights, found.steps)
        span = study.curve_stride * study.span_at(point)
        count = min(len(witness.curve), -(-steps // span))
        if not count or steps == 1 < span or not np.isfinite(witness.curve).all():
            return []
        run = repeated(study, [(0, witness.point, point)], witness.seed, count * study.curve_stride)
        losses = np.pad(run.losses, (0, count * span - len(run.losses)), constant_values=np.nan)
        again = losses.reshape(count, span).mean(axis=1)
        return checks.replay_differences(found.unproven, witness.curve[:count], again, weights, count * span)

"""Choosing how a `fit` runs: on arrays, on an iterable, or inside the caller's transformation."""

import contextlib
from dataclasses import dataclass
from typing import Any

import jax

from gradx.core.ranges import is_staged, is_traced
from gradx.drivers.arguments import whole
from gradx.drivers.batches import TracedShuffle
from gradx.drivers.data import Dataset
from gradx.drivers.folder import Folder
from gradx.drivers.models import Weights
from gradx.drivers.objective import Carry
from gradx.drivers.packing import Packing
from gradx.training.array_loop import ArrayLoop, step_on_rows
from gradx.training.evaluation import TracedScores
from gradx.training.feeding import Feed
from gradx.training.loops import Loop
from gradx.training.options import refuse_host_options
from gradx.training.placement import Placement
from gradx.training.plan import ENDLESS, Plan, Point
from gradx.training.resuming import resume
from gradx.training.run import FitState, Run
from gradx.training.starting import starting_point
from gradx.training.stream_loop import StreamLoop
from gradx.training.streams import Prefetcher
from gradx.training.trainer import Trainer
from gradx.training.transformed import TransformedRun

# With fewer small leaves, or fewer steps between stops, packing and unpacking cost more than they save.
_FEWEST_PACKED_LEAVES, _FEWEST_PACKED_STEPS = 12, 8


@dataclass(frozen=True)
class Launch:
    plan: Plan
    feed: Feed
    placement: Placement
    key: jax.Array
    checkpoint_dir: Any
    prefetch: int
    progress: bool | None

    def run(self, weights: Weights, state: FitState | None) -> Run:
        datasets = [one.arrays for one in (self.feed.data, self._validation) if isinstance(one, Dataset)]
        # What the functions close over shows once the step has been traced.
        if is_transformed := is_staged() or is_traced(weights, self.plan.tx, self.key, state, datasets):
            self._refuse_the_host()
        with self.placement.entered():
            at = starting_point(self.plan, self.placement.put(weights), state, self.placement)
            return self._on_batches(at) if self.feed.is_stream else self._on_arrays(at, is_transformed)

    @property
    def _validation(self) -> Any:
        return self.plan.judge and self.plan.judge.validation

    def _refuse_the_host(self) -> None:
        refuse_host_options(
            patience=self.plan.stopping is not None,
            callback=self.plan.callback is not None,
            checkpoint_dir=self.checkpoint_dir is not None,
            mesh=self.placement.mesh is not None,
            progress=self.progress,
            data=self.feed.is_stream,
            validation=not isinstance(self._validation, Dataset | None),
        )

    def _on_arrays(self, at: Point, is_transformed: bool) -> Run:
        plan, placement, key = self.plan, self.placement, self.key
        data, batch_size, steps = self.feed.data, self.feed.batch_size, self.feed.steps or 0
        arrays, tx = placement.put(data.arrays), plan.tx.as_argument()
        step = step_on_rows(plan.objective, placement, at.carry, tx, arrays, key, batch_size)
        if not (is_transformed or is_traced(step, at.carry)):
            loop = ArrayLoop(plan.objective, placement, step, tx, key, data, arrays, batch_size, steps)
            with contextlib.suppress(TracedScores):
                return self._on_host(loop, at)
        self._refuse_the_host()
        shuffle = TracedShuffle(key, data.rows, batch_size, at.step, steps) if batch_size else None
        return TransformedRun(plan, step, arrays, key, shuffle, at.step, steps).train(at.carry)

    def _on_batches(self, at: Point) -> Run:
        refuse_host_options(data=is_traced(at.carry))
        depth, most = whole("prefetch", self.prefetch, at_least=0), self._end(at) - at.step
        batches = Prefetcher(self.feed.batches(at.step), self.placement.put_batch, depth, most)
        tx, packing = self.plan.tx.as_argument(), self._packing(at.carry)
        try:
            return self._on_host(
                StreamLoop(self.plan.objective, self.placement, tx, self.key, batches, packing), at
            )
        except TracedScores:
            self._refuse_the_host()
            raise

    def _end(self, at: Point) -> int:
        return (
            ENDLESS if self.feed.steps is None else whole("state.step + steps", at.step + self.feed.steps, 0)
        )

    def _on_host(self, loop: Loop, at: Point) -> Run:
        plan, feed, end = self.plan, self.feed, self._end(at)
        with contextlib.closing(loop), contextlib.ExitStack() as stack:
            trainer = Trainer(plan, loop, at, loop.record(at.carry) if at.step < end else None, self.key)
            if plan.judge and at.step < end:
                plan.judge.prepare(
                    at.carry.weights, plan.goal, loop.first_batch() if feed.is_stream else None
                )
            if self.checkpoint_dir is not None and at.step < end:
                folder = stack.enter_context(Folder(self.checkpoint_dir, "fit"))
                resume(trainer, folder, feed.data, feed.batch_size, self.key, end)
            return trainer.train(end, self.progress)

    def _packing(self, carry: Carry) -> Packing:
        """For a loop that makes one call a step, and so pays for each leaf at each step.

        Inside one compiled loop, the same packing saves less than it costs to compile.
        """
        spread = any(len(leaf.devices()) > 1 for leaf in jax.tree.leaves(carry))
        if spread or any(period and period < _FEWEST_PACKED_STEPS for period in self.plan.periods):
            return Packing()
        return Packing.of(carry.params, self.plan.tx, _FEWEST_PACKED_LEAVES)

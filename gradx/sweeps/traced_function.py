"""A function of the user's own, traced as one whole trial for `map_trials` and `tune`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradx.drivers.leaves import Flat, as_arrays
from gradx.sweeps.chunks import Chunk, Per
from gradx.sweeps.memory import Footprint, decompositions, intermediates
from gradx.sweeps.seeds import Seeds
from gradx.sweeps.spaces import Space
from gradx.sweeps.structures import values_at
from gradx.sweeps.trials import draws_by_batch, trace_trial

# The function is opaque, so chunks are sized as for a run of about this many steps.
ASSUMED_STEPS = 1000


class TracedFunction:
    """`call(words, point)` for one seed's words, with the hyperparameters in `values` unknown.

    Attributes:
        results: The layout of what it returns.
    """

    def __init__(
        self,
        call: Callable[[Any, dict[str, Any]], Any],
        seeds: Seeds,
        point: dict[str, Any],
        values: dict[str, Any],
    ) -> None:
        self.values, self._seeds = values, seeds
        self.results: Flat

        def trial(values: dict[str, Any], words: jax.Array) -> list[jax.Array]:
            result = as_arrays(call(words, point | values))
            self.results = Flat(result)
            return self.results.flatten(result)

        self.traced = trace_trial(trial, values, seeds.shape)
        self.functions = [self.traced]
        jaxpr = self.traced.program.jaxpr
        hot = 1 + sum(intermediates(jaxpr))
        peak = 2 * (hot + self.results.bytes)
        self.footprint = Footprint(hot, peak, *decompositions(jaxpr), draws_by_batch(jaxpr))

    def compiled(self, chunk: Chunk) -> Callable[[Space, np.ndarray, np.ndarray], list[np.ndarray]]:
        """From at most a chunk's points and seeds to the leaves of their results, by (seed, point)."""
        program = chunk.compile_each(
            "trials", self.traced, [(Per.POINT, self.values), (Per.SEED, self._seeds.shape)]
        )

        def run(space: Space, points: np.ndarray, seeds: np.ndarray) -> list[np.ndarray]:
            all_points, all_seeds = chunk.pad(points, seeds)
            leaves = program(values_at(space, self.values, all_points), self._seeds.words[all_seeds])
            return [np.asarray(leaf)[: len(seeds), : len(points)] for leaf in leaves]

        return run


def caller(fn: Callable[..., Any], seeds: Seeds, takes_key: bool) -> Callable[[Any, dict[str, Any]], Any]:
    if takes_key:
        return lambda words, point: fn(seeds.wrap(words), **point)
    return lambda words, point: fn(**point)

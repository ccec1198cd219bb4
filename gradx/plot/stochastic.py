"""Functions whose gradients are random. A picture shows the exact function, and its optimizers see an estimate."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.types import Params
from gradx.drivers.arguments import as_key, key_words, require_function, whole
from gradx.drivers.data import Dataset, shuffled, take_rows


@dataclasses.dataclass(frozen=True)
class Stochastic:
    """A function with a random estimate of it for each step. Calling it gives the exact value.

    Attributes:
        exact: The function of a point.
        estimate: `estimate(point, sample)` is what a step differentiates.
        samples: `samples(start, count)` gives the samples of so many steps, along a first axis.
    """

    exact: Callable[[Params], Any]
    estimate: Callable[[Params, Any], Any]
    samples: Callable[[Params, int], Any]

    def __call__(self, point: Params) -> Any:
        return self.exact(point)

    def __getattr__(self, name: str) -> Any:
        """A `Surface` keeps its start, its window and its minima."""
        if name in ("start", "xlim", "ylim", "minima"):
            return getattr(self.exact, name)
        raise AttributeError(name)


def noisy(fn: Callable[[Params], Any], std: float, *, key: Any = None) -> Stochastic:
    """`fn` for any picture, with Gaussian noise added to each entry of its gradient, afresh at each step.

    Values stay exact. All optimizers in a picture get the same noise.

    Args:
        fn: A function of any number of variables, or one of `surfaces`.
        std: The standard deviation of the noise.
        key: A random key or an integer seed. The default is 0.
    """
    require_function("plot.noisy: fn", fn, "fn(point)")
    if isinstance(fn, Stochastic):
        raise TypeError("plot.noisy needs an exact function, but this one has noise or minibatches already.")
    if callable(std) or np.ndim(std) or not 0 <= std < np.inf:
        raise ValueError(f"plot.noisy: std must be one finite number, at least 0, but is {std!r}.")
    seed = key_words(as_key(key)).tolist()

    def estimate(point: Params, noise: Params) -> Any:
        # Each term is zero, and has the noise as its gradient.
        terms = jax.tree.map(lambda x, z: jnp.vdot(z, x - jax.lax.stop_gradient(x)).real, point, noise)
        return fn(point) + sum(jax.tree.leaves(terms))

    def samples(start: Params, count: int) -> Params:
        # A generator for each leaf, so that a longer run begins with the same noise.
        leaves, structure = jax.tree.flatten(start)
        generators = np.random.default_rng(seed).spawn(len(leaves))
        noise = [_normal(rng, float(std), count, leaf) for rng, leaf in zip(generators, leaves, strict=True)]
        return jax.tree.unflatten(structure, noise)

    return Stochastic(fn, estimate, samples)


def _normal(rng: np.random.Generator, std: float, count: int, like: Any) -> np.ndarray:
    dtype, shape = jnp.result_type(like), (count, *np.shape(like))
    if np.iscomplexobj(like):
        return (rng.normal(0, std, (*shape, 2)) @ np.array([1, 1j])).astype(dtype)
    return rng.normal(0, std, shape).astype(dtype)


def minibatches(
    loss_fn: Callable[[Params, Any], Any], data: Any, batch_size: int, *, key: Any = None
) -> Stochastic:
    """The loss on all of `data`, for any picture, whose optimizers see one minibatch at each step.

    The batches are those that `fit` reads with the same key.

    Args:
        loss_fn: `loss_fn(params, batch)` gives the mean loss of a batch.
        data: A pytree of arrays with one leading axis, or a DataFrame.
        batch_size: The rows in a shuffled minibatch.
        key: A random key or an integer seed. The default is 0.
    """
    require_function("plot.minibatches: loss_fn", loss_fn, "loss_fn(params, batch)")
    dataset, size = Dataset.of(data), whole("batch_size", batch_size)
    dataset.check_batch_size(size)
    arrays = jax.tree.map(jnp.asarray, dataset.arrays)
    rows_of_steps = shuffled(tuple(key_words(as_key(key)).tolist()), dataset.rows, size)
    return Stochastic(
        exact=lambda params: loss_fn(params, arrays),
        estimate=lambda params, rows: loss_fn(params, take_rows(arrays, rows)),
        samples=lambda start, count: rows_of_steps(0, count),
    )

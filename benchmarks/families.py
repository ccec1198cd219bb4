"""Problems for `benchmarks.verdicts`. Each gives a function of `size` variables, and a start."""

import jax
import jax.numpy as jnp
import numpy as np


def two_way_counts(size, rng, empty_row=False):
    """Poisson counts with an intercept and an effect for every row and column: two parameters too many."""
    rows, columns = size - 5, 4
    counts = 1.0 + rng.poisson(np.exp(2 + 0.5 * rng.normal(size=(rows, 1)) + 0.5 * rng.normal(size=columns)))
    counts[0] *= not empty_row

    def fn(x):
        log_rate = x[0] + x[1 : 1 + rows, None] + x[1 + rows :]
        return jnp.sum(jnp.exp(log_rate) - counts * log_rate)

    return fn, np.zeros(size)


def paired_comparisons(size, rng, unbeaten=False):
    """Bradley and Terry's strengths, of which only differences matter."""
    home = np.tile(np.arange(size), 4)
    away = (home + rng.integers(1, size, home.size)) % size
    strength = rng.normal(size=size)
    share = (1 + rng.binomial(10, 1 / (1 + np.exp(strength[away] - strength[home])))) / 12
    if unbeaten:  # Three players lose only to each other.
        share = np.where((home < 3) == (away < 3), share, home < 3)

    def fn(x):
        lead = x[home] - x[away]
        return jnp.sum(share * jax.nn.softplus(-lead) + (1 - share) * jax.nn.softplus(lead))

    return fn, 0.1 * rng.normal(size=size)


def gains_and_levels(size, rng):
    """Student's t errors around a gain times a level, with a free spread. Gains and levels trade off."""
    data = rng.uniform(1, 3, (size - 7, 1)) * rng.uniform(1, 2, 6) + 0.1 * rng.standard_t(5, (size - 7, 6))

    def fn(x):
        error = (data - x[7:, None] * x[:6]) * jnp.exp(-x[6])
        return jnp.sum(3 * jnp.log1p(error**2 / 5) + x[6])

    return fn, np.r_[np.ones(6), 0, np.ones(size - 7)]


def symmetric_factor(size, rng):
    """U Uᵀ fits a sample of a matrix of rank 2. Any rotation of U does as well."""
    true = rng.normal(size=(size // 2, 2))
    left = np.repeat(np.arange(len(true)), 10)
    right = rng.integers(0, len(true), left.size)
    data = np.sum(true[left] * true[right], 1) + 0.05 * rng.normal(size=left.size)

    def fn(x):
        factor = x.reshape(-1, 2)
        return jnp.sum((jnp.sum(factor[left] * factor[right], 1) - data) ** 2)

    return fn, (true + 0.5 * rng.normal(size=true.shape)).ravel()


def three_way_factors(size, rng):
    """An exact CP decomposition of a three-way array."""
    rank, side = (1, 3) if size < 30 else (2, 4)
    true = [rng.normal(size=(rows, rank)) for rows in (side, side, size // rank - 2 * side)]
    data = np.einsum("ir,jr,kr->ijk", *true)

    def fn(x):
        factors = jnp.split(x.reshape(-1, rank), [side, 2 * side])
        return jnp.sum((jnp.einsum("ir,jr,kr->ijk", *factors) - data) ** 2)

    return fn, rng.normal(size=size)


def factors_from_zero(size, rng):
    """A product of rank 1, started on the saddle where both factors are 0."""
    data = np.outer(rng.normal(size=size - 4), rng.normal(size=4)) + 0.3 * rng.normal(size=(size - 4, 4))
    return lambda x: jnp.sum((x[4:, None] * x[:4] - data) ** 2), np.zeros(size)


def counts_with_an_empty_row(size, rng):
    return two_way_counts(size, rng, empty_row=True)


def an_unbeaten_group(size, rng):
    return paired_comparisons(size, rng, unbeaten=True)


def repelling_charges(size, rng):
    """Neighbours on a line push each other apart for ever."""
    return lambda x: jnp.sum(1 / (1 + jnp.diff(x) ** 2)), np.arange(size) + rng.uniform(0, 0.5, size)


def a_vanishing_variance(size, rng):
    """Normal groups, each with its own mean and spread. One group's values are all 0."""
    data = rng.normal(size=(size // 2, 5))
    data[0] = 0

    def fn(x):
        mean, log_spread = x.reshape(2, -1, 1)
        return jnp.sum(((data - mean) * jnp.exp(-log_spread)) ** 2 / 2 + log_spread)

    return fn, np.r_[np.ones(size // 2), np.zeros(size // 2)]


def smoothed_signal(size, rng):
    """Robust denoising, with a smooth penalty on the total variation."""
    data = np.sign(np.sin(np.arange(size) / 3)) + 0.3 * rng.standard_t(3, size)

    def fn(x):
        return jnp.sum(jnp.sqrt(1 + (x - data) ** 2)) + jnp.sum(jnp.sqrt(0.01 + jnp.diff(x) ** 2))

    return fn, np.zeros(size)


def saturation_curves(size, rng):
    """Michaelis and Menten's curve, fitted to each of many enzymes."""
    doses, (top, half) = np.geomspace(0.1, 30, 8), rng.uniform(1, 5, (2, size // 2, 1))
    data = top * doses / (half + doses) + 0.02 * rng.normal(size=(size // 2, 8))

    def fn(x):
        top, half = x.reshape(2, -1, 1)
        return jnp.sum((top * doses / (half + doses) - data) ** 2)

    return fn, np.ones(size)


FAMILIES = {
    "a redundant parameter": [two_way_counts, paired_comparisons, gains_and_levels],
    "factorisations": [symmetric_factor, three_way_factors, factors_from_zero],
    "no minimum": [counts_with_an_empty_row, an_unbeaten_group, repelling_charges, a_vanishing_variance],
    "one minimum": [smoothed_signal, saturation_curves],
}

"""A model of the scores: a Gaussian process on the normal scores of their ranks.

Ranks make it blind to the scale of a score, and let a diverged trial count simply as the worst. The model is a
function of its data alone, so a search that resumes makes the choices of one that was never stopped.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

# The cost of a fit grows as the cube of its points, so past these numbers it takes the best and a spread of the rest.
_MOST_POINTS, _MOST_FITTED = 384, 96
# The median, and the deviation of the logarithm, of a length scale, of the signal's variance and of the noise's.
_LENGTH, _SIGNAL, _NOISE = (0.5, 1.0), (1.0, 1.0), (0.03, 1.5)
_FITTING_STEPS = 15


@functools.cache
def _thread_pools() -> Any:
    import scipy.linalg  # noqa: F401  # Only a library that is loaded can be limited.
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def on_one_thread() -> Any:
    """A context for the model's algebra. On matrices this small, BLAS's threads only spin and starve the trials."""
    return _thread_pools().limit(limits=1, user_api="blas")


class Surrogate:
    """Each of `blocks` has one row a point, and the coordinates that share one length scale. Lower scores are better.

    Attributes:
        targets: The normal score of each point.
        lengths: For each block, the distance over which scores stay alike.
        noise: The variance that no smooth function of the coordinates explains.
    """

    def __init__(self, blocks: Sequence[np.ndarray], scores: np.ndarray) -> None:
        from scipy import linalg, special

        ordered, order = np.sort(scores), np.argsort(scores, kind="stable")
        ranks = (np.searchsorted(ordered, scores) + np.searchsorted(ordered, scores, "right")) / 2
        self.targets = special.ndtri(ranks / len(scores))
        fitted, kept = _thinned(order, _MOST_FITTED), _thinned(order, _MOST_POINTS)
        *self.lengths, self._signal, self.noise = _fit([one[fitted] for one in blocks], self.targets[fitted])
        self._points = self.scaled(blocks)[kept]
        covariance = self.covariance(self._points, self._points) + self.noise * np.eye(len(kept))
        self._whiten = linalg.lapack.dtrtri(linalg.cholesky(covariance, lower=True), lower=True)[0]
        self._level, self._weights = _level_and_weights(self._whiten.T @ self._whiten, self.targets[kept])

    def scaled(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        """Points as the other methods take them."""
        return np.hstack([block / length for block, length in zip(blocks, self.lengths, strict=True)])

    def covariance(self, some: np.ndarray, others: np.ndarray) -> np.ndarray:
        squares = (some**2).sum(axis=1)[:, None] + (others**2).sum(axis=1) - 2 * some @ others.T
        return self._signal * _matern(np.maximum(squares, 0))[0]

    def mean(self, points: np.ndarray) -> np.ndarray:
        return self._level + self.covariance(points, self._points) @ self._weights

    def posterior(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The means, the variances, and rows whose products are the covariance that the data explain."""
        cross = self.covariance(points, self._points)
        explained = cross @ self._whiten.T
        return self._level + cross @ self._weights, self._signal - (explained**2).sum(axis=1), explained


def _thinned(order: np.ndarray, most: int) -> np.ndarray:
    if len(order) <= most:
        return order
    return order[np.r_[: most // 2, np.linspace(most // 2, len(order) - 1, most // 2).astype(int)]]


def _matern(squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Matérn-5/2 correlation at these squared distances, and -2 times its derivative by them."""
    distance = np.sqrt(5 * squares)
    decay = np.exp(-distance)
    near = (1 + distance) * decay
    return near + 5 / 3 * squares * decay, 5 / 3 * near


def _level_and_weights(inverse: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """The constant mean counts a cluster of points as about one, so the unexplored does not look like the best."""
    level = inverse.sum(axis=0) @ targets / inverse.sum()
    return level, inverse @ (targets - level)


def _fit(blocks: Sequence[np.ndarray], targets: np.ndarray) -> np.ndarray:
    """The most probable length scales, signal and noise."""
    from scipy import linalg, optimize

    count = len(targets)
    gaps = np.stack([((block[:, None] - block) ** 2).sum(axis=-1).ravel() for block in blocks])
    medians, deviations = np.array([_LENGTH] * len(blocks) + [_SIGNAL, _NOISE]).T
    centres = np.log(medians)

    def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
        rates, (signal, noise) = np.exp(-2 * logs[:-2]), np.exp(logs[-2:])
        correlation, slope = _matern(rates @ gaps)
        covariance = signal * correlation.reshape(count, count) + noise * np.eye(count)
        factor = linalg.cholesky(covariance, lower=True, check_finite=False)
        whiten = linalg.lapack.dtrtri(factor, lower=True)[0]
        inverse = whiten.T @ whiten
        level, weights = _level_and_weights(inverse, targets)
        pull, offsets = (inverse - np.outer(weights, weights)) / 2, (logs - centres) / deviations
        by_length = signal * rates * (gaps @ (pull.ravel() * slope))
        gradient = np.array([*by_length, signal * pull.ravel() @ correlation, noise * pull.trace()])
        value = (targets - level) @ weights / 2 + np.log(factor.diagonal()).sum() + offsets @ offsets / 2
        return value, gradient + offsets / deviations

    bounds = np.stack([centres - 4 * deviations, centres + 4 * deviations], axis=1)
    options = {"maxiter": _FITTING_STEPS, "ftol": 1e-4}
    return np.exp(optimize.minimize(cost, centres, jac=True, bounds=bounds, options=options).x)

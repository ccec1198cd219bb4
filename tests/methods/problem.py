"""The problem on which other packages' optimizers were recorded. It needs only NumPy."""

import numpy as np

STEPS = 12
KEPT_STEPS = (3, 12)


def start(shape):
    return np.random.RandomState(0).standard_normal(shape)


def pushes(shape):
    """The part of each step's gradient that does not depend on the params."""
    return np.random.RandomState(1).standard_normal((STEPS, *shape))


def gradient(param, push):
    return 0.7 * param + push

"""The problem on which PyTorch and Keras were recorded. It uses operators only, so any array type works."""

STEPS = 100
KEPT_STEPS = (1, 2, 3, 10, 50, 100)
START = {"w": [0.8, -1.3, 0.4], "b": [-0.6, 1.1]}
COMPLEX_START = {"w": [0.8 + 0.1j, -1.3 - 0.4j, 0.4 + 0.9j], "b": [-0.6 + 0.02j, 0.3 - 1.1j]}


def gradient(w, b, step):
    """Couples the leaves, and fades and wobbles so that AMSGrad's maximum and every clip come into play."""
    size = (1 + 0.25 * (step % 3)) / (1 + 0.05 * step)
    wobble = 0.02 * (step % 5 - 2)
    return size * (w + 0.1 * w * w * w + 0.2 * b.sum() + wobble), size * (0.5 * b + 0.2 * w.sum() - wobble)


def rate_factor(step):
    """Multiplies the optimizer's rate at `step`, counted from 0."""
    return (1 + 0.5 * (step % 4)) / (1 + 0.03 * step)

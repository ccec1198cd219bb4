"""Tune each classic optimizer on scikit-learn's handwritten digits, and compare them.

Run it as `python examples/digits.py`. It prints a table and saves the loss curves to out/digits.png.
The data is the UCI "Optical Recognition of Handwritten Digits" set (Alpaydin and Kaynak).
"""

import argparse
import functools
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gradx

SIZES = (64, 128, 128, 10)
# Each optimizer, and the range of learning rates to search for it.
OPTIMIZERS = {
    "sgd": (gradx.sgd, 1e-2, 3.0),
    "momentum": (functools.partial(gradx.sgd, momentum=0.9), 3e-3, 1.0),
    "nesterov": (functools.partial(gradx.sgd, momentum=0.9, nesterov=True), 3e-3, 1.0),
    "adagrad": (gradx.adagrad, 1e-2, 3.0),
    "rmsprop": (gradx.rmsprop, 1e-4, 3e-2),
    "adadelta": (gradx.adadelta, 1e-1, 3e1),
    "adam": (gradx.adam, 3e-4, 1e-1),
    "adamw": (functools.partial(gradx.adamw, weight_decay=0.1), 3e-4, 1e-1),
    "nadam": (gradx.nadam, 3e-4, 1e-1),
}


def load():
    """The training, validation and test splits: 60%, 20% and 20%."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    split = functools.partial(train_test_split, random_state=0)
    train, rest = split(np.arange(len(labels)), test_size=0.4, stratify=labels)
    validation, test = split(rest, test_size=0.5, stratify=labels[rest])
    return [(images[rows], labels[rows]) for rows in (train, validation, test)]


def init(key):
    keys = jax.random.split(key, len(SIZES) - 1)
    return [
        {
            "weights": jax.random.normal(key, (inputs, outputs)) * (2 / inputs) ** 0.5,
            "bias": jnp.zeros(outputs),
        }
        for key, inputs, outputs in zip(keys, SIZES, SIZES[1:], strict=False)
    ]


def predict(params, images):
    for layer in params[:-1]:
        images = jax.nn.relu(images @ layer["weights"] + layer["bias"])
    return images @ params[-1]["weights"] + params[-1]["bias"]


def loss(params, batch):
    images, labels = batch
    log_probabilities = jax.nn.log_softmax(predict(params, images))
    return -jnp.mean(jnp.take_along_axis(log_probabilities, labels[:, None], axis=1))


@jax.jit
def accuracy(params, batch):
    images, labels = batch
    return jnp.mean(predict(params, images).argmax(axis=1) == labels)


def tune(name, train, validation, rates, steps):
    optimizer, low, high = OPTIMIZERS[name]
    space = gradx.grid(learning_rate=np.geomspace(low, high, rates))
    evaluate = functools.partial(loss, batch=validation)
    return gradx.sweep(loss, init, optimizer, train, space, steps=steps, batch_size=64, evaluate=evaluate)


def plot(results, path):
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    curves, rates = figure.subplots(1, 2)
    for name, result in results.items():
        best = result.best
        (line,) = curves.plot(result.curve_steps, result.curves[best.index, best.seed], lw=1.3, label=name)
        rates.plot(result.space["learning_rate"], result.mean_scores, color=line.get_color(), lw=1.3)
        rates.plot(best.hyperparams["learning_rate"], best.score, "o", color=line.get_color())
    curves.set(title="At each optimizer's best rate", xlabel="step", ylabel="training loss", yscale="log")
    rates.set(
        title="At every rate", xlabel="learning rate", ylabel="validation loss", xscale="log", yscale="log"
    )
    rates.set_ylim(0.8 * min(result.best.score for result in results.values()), 3)
    figure.legend(loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--rates", type=int, default=16, help="learning rates to try for each optimizer")
    parser.add_argument("--steps", type=int, default=800, help="steps in each trial")
    parser.add_argument("--plot", type=Path, default=Path("out/digits.png"), help="where to save the plot")
    options = parser.parse_args(arguments)

    train, validation, test = load()
    print(f"Trying {options.rates} rates for each optimizer, with {options.steps} steps in each trial.\n")
    print("optimizer   best rate  validation loss  test accuracy  diverged  seconds")
    results, accuracies = {}, {}
    for name in options.optimizers:
        began = time.perf_counter()
        result = results[name] = tune(name, train, validation, options.rates, options.steps)
        accuracies[name] = float(accuracy(result.best.params, test))
        print(
            f"{name:<10}{result.best.hyperparams['learning_rate']:>11.3g}{result.best.score:>17.4f}"
            f"{accuracies[name]:>15.1%}{result.diverged.sum():>10}{time.perf_counter() - began:>9.1f}"
            + "  (at the edge of its range)"
            * bool(result.edges),
            flush=True,
        )
    winner = min(results, key=lambda name: results[name].best.score)
    print(f"\nBest on the validation split: {winner}, with a test accuracy of {accuracies[winner]:.1%}.")
    print(f"One of the {len(test[1])} test images is {1 / len(test[1]):.1%}, so small gaps are noise.")
    plot(results, options.plot)
    print(f"Saved the loss curves to {options.plot}.")
    return accuracies[winner]


if __name__ == "__main__":
    main()

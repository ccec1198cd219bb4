"""The pictures of the guide to the classic methods.

    python examples/classic_methods.py docs/images

Each function draws one picture and returns the numbers behind it.
"""

import sys
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import gradx
from gradx import plot
from gradx.conventions import textbook


def panels(count):
    return plt.subplots(1, count, figsize=(3.7 * count, 3.3), layout="constrained")[1]


def step_size():
    rates = {"too small: 0.002": 0.002, "good: 0.05": 0.05, "too large: 0.0795": 0.0795}
    descents = {name: textbook.gradient_descent(rate) for name, rate in rates.items()}
    runs = plot.trajectories(plot.ravine, descents, steps=50)
    for ax, (name, run) in zip(panels(3), runs.items(), strict=True):
        plot.paths(plot.ravine, run, ax=ax).set_title(name)
        ax.get_legend().remove()
    return runs


def obstacles():
    settings = {
        "a ravine": (plot.ravine, 0.004, 100),
        "a local minimum": (plot.several_minima, 0.1, 100),
        "a saddle": (plot.saddle, 0.02, 100),
    }
    runs = {}
    for ax, (name, (surface, rate, steps)) in zip(panels(3), settings.items(), strict=True):
        pair = {"momentum": textbook.momentum(rate), "gradient descent": textbook.gradient_descent(rate)}
        runs[name] = plot.trajectories(surface, pair, steps=steps)
        plot.paths(surface, runs[name], ax=ax).set_title(name)
    return runs


def nesterov():
    pair = {"momentum": textbook.momentum(0.02), "Nesterov": textbook.nesterov(0.02)}
    runs = plot.trajectories(plot.ravine, pair)
    left, right = panels(2)
    plot.paths(plot.ravine, runs, ax=left)
    for name, run in runs.items():
        right.plot(run.points[:, 1], label=name)
    right.set(xlabel="step", ylabel="θ₂, across the ravine")
    right.legend()
    return runs


def adaptive_steps():
    methods = {
        "Adagrad": textbook.adagrad(0.01),
        "RMSProp": textbook.rmsprop(0.01, decay=0.9),
        "Adadelta": textbook.adadelta(),
    }
    runs = plot.trajectories(lambda x: -x, methods, 0.0, steps=2000)
    left, right = panels(2)
    for name, run in runs.items():
        left.loglog(np.arange(1, len(run.points)), np.diff(run.points), label=name)
        right.plot(run.points, label=name)
    left.set(xlabel="step", ylabel="length of the step, on a steady slope")
    right.set(xlabel="step", ylabel="distance covered")
    right.legend()
    return runs


def bias_correction():
    adam, gradient = textbook.adam(0.01), jnp.ones(())
    state, raw = adam.init(gradient), []
    for _ in range(60):
        state = adam.update(gradient, state)[1]
        raw.append([gradx.tree.get(state, "mu"), gradx.tree.get(state, "nu")])
    raw, steps = np.array(raw), np.arange(1, 61)
    corrected = raw / (1 - np.array([0.9, 0.999]) ** steps[:, None])
    titles = "first moment v, of g = 1", "second moment s, of g² = 1"
    for column, ax in enumerate(panels(2)):
        ax.plot(steps, corrected[:, column], label="corrected")
        ax.plot(steps, raw[:, column], label="raw")
        ax.set(xlabel="step", title=titles[column], ylim=(0, 1.08))
        ax.legend(loc="center right")
    return raw, corrected


def racers():
    methods = {
        "gradient descent": textbook.gradient_descent(0.004),
        "momentum": textbook.momentum(0.002),
        "Nesterov": textbook.nesterov(0.002),
        "Adagrad": textbook.adagrad(0.3),
        "RMSProp": textbook.rmsprop(0.02, decay=0.9),
        "Adadelta": textbook.adadelta(eps=1e-4),
        "Adam": textbook.adam(0.1),
        "Nadam": textbook.nadam(0.1),
    }
    return plot.trajectories(plot.beale, methods, steps=500)


def main(folder="."):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for picture in (step_size, obstacles, nesterov, adaptive_steps, bias_correction):
        picture()
        plt.savefig(Path(folder) / f"{picture.__name__.replace('_', '-')}.png", dpi=80)
        plt.close()
    ax = plt.subplots(figsize=(7, 4), dpi=80, layout="constrained")[1]
    plot.race(plot.beale, racers(), ax=ax, frames=48, save=Path(folder) / "race.gif")


if __name__ == "__main__":
    main(*sys.argv[1:])

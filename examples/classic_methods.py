"""The pictures of the guide to the classic methods.

    python examples/classic_methods.py docs/images

Each function that draws a picture returns what the tests need to check its claim.
"""

import sys
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

import gradx
from gradx import plot
from gradx.conventions import textbook


def panels(count):
    return plt.subplots(1, count, figsize=(12 if count == 3 else 10, 4.2), layout="constrained")[1]


def share_legend(figure):
    legends = [ax.get_legend() for ax in figure.axes if ax.get_legend()]
    names = [text.get_text() for text in legends[0].texts]
    figure.legend(
        legends[0].legend_handles, names, loc="outside lower center", ncols=4, frameon=False, fontsize="large"
    )
    for legend in legends:
        legend.remove()


def descent_and_momentum(rate):
    return {"gradient descent": textbook.gradient_descent(rate), "momentum": textbook.momentum(rate)}


def two_wells(x):
    return x**4 / 4 - x**2 + 0.4 * x


def pass_between_hills(point):
    return point[0] ** 2 - point[1] ** 2


def himmelblau(point):
    x, y = point
    return (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2


def ball():
    rates = {"crawls": 0.03, "converges": 0.3, "zig-zags": 0.9, "diverges": 1.05}
    descents = {f"t = {rate} {habit}": textbook.gradient_descent(rate) for habit, rate in rates.items()}
    runs = plot.trajectories(jnp.square, descents, 1.0, steps=8)
    axes = plt.subplots(1, 4, figsize=(12, 3.4), sharey=True, layout="constrained")[1]
    for ax, (name, run) in zip(axes, runs.items(), strict=True):
        plot.paths(jnp.square, run, xlim=(-1.7, 1.7), ylim=(-0.2, 2.7), ax=ax).set_title(name)
        ax.get_legend().remove()
        ax.label_outer()
    return runs


def step_size():
    rates = {"too small: 0.002": 0.002, "good: 0.05": 0.05, "too large: 0.0795": 0.0795}
    descents = {name: textbook.gradient_descent(rate) for name, rate in rates.items()}
    runs, axes = plot.trajectories(plot.ravine, descents, steps=50), panels(3)
    for ax, (name, run) in zip(axes, runs.items(), strict=True):
        plot.paths(plot.ravine, run, ax=ax, colorbar=ax is axes[-1]).set_title(name)
        ax.get_legend().remove()
    return runs


def basins():
    return plot.basins(himmelblau, textbook.gradient_descent(0.005), 8, xlim=(-5, 5), ylim=(-5, 5))


def obstacles():
    settings = {
        "a ravine": (plot.ravine, 0.004),
        "a local minimum": (plot.several_minima, 0.07),
        "a saddle": (plot.saddle, 0.02),
    }
    runs = {}
    for ax, (name, (surface, rate)) in zip(panels(3), settings.items(), strict=True):
        runs[name] = plot.trajectories(surface, descent_and_momentum(rate))
        plot.paths(surface, runs[name], ax=ax).set_title(name)
    share_legend(ax.figure)
    return runs


def look_ahead():
    return plot.momentum_step(plot.ravine, 0.02, step=4)


def nesterov():
    pair = {"momentum": textbook.momentum(0.02), "Nesterov": textbook.nesterov(0.02)}
    runs = plot.trajectories(plot.ravine, pair)
    left, right = panels(2)
    lines, names = plot.paths(plot.ravine, runs, ax=left).get_legend_handles_labels()
    for line, name in zip(lines, names, strict=True):
        right.plot(runs[name].points[:, 1], color=line.get_color())
    right.set(xlabel="step", ylabel="θ₂, across the ravine")
    share_legend(left.figure)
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


def rollers():
    return plot.trajectories(two_wells, descent_and_momentum(0.03), 2.3, steps=70)


def saddle_racers():
    methods = {
        **descent_and_momentum(0.02),
        "Nesterov": textbook.nesterov(0.02),
        "Adagrad": textbook.adagrad(0.1),
        "RMSProp": textbook.rmsprop(0.02, decay=0.9),
        "Adadelta": textbook.adadelta(eps=1e-4),
    }
    return plot.trajectories(pass_between_hills, methods, [-1.5, 1e-4], steps=150)


def main(folder="."):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    plt.rcParams["figure.dpi"] = 90
    for picture in (
        ball,
        step_size,
        basins,
        obstacles,
        look_ahead,
        nesterov,
        adaptive_steps,
        bias_correction,
    ):
        picture()
        file = folder / f"{picture.__name__.replace('_', '-')}.png"
        plt.savefig(file)
        plt.close()
        Image.open(file).convert("RGB").quantize(kmeans=1).save(file, optimize=True)
    plot.race(two_wells, rollers(), xlim=(-2.5, 2.5), save=folder / "rolling.gif")
    plot.race(pass_between_hills, saddle_racers(), projection="3d", save=folder / "saddle.gif")
    plot.race(plot.beale, racers(), save=folder / "race.gif")


if __name__ == "__main__":
    main(*sys.argv[1:])

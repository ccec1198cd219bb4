"""The pictures of the guide to the classic methods.

    python examples/classic_methods.py docs/images

Each function that draws a picture returns what the tests need to check its claim.
"""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

import gradx
from gradx import plot
from gradx.conventions import textbook

RAVINE_STEPS = 40
RAVINE_RATES, RAVINE_MOMENTA = np.arange(1, 76) / 500, np.arange(20) / 20
NOISY_STEPS = 1000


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


def two_wells(x):
    return x**4 / 4 - x**2 + 0.4 * x


def himmelblau(point):
    x, y = point
    return (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2


def best_settings(fn, start, method, steps, settings, **options):
    """Of all combinations of `settings`, the one that ends lowest."""
    space = gradx.grid(**settings)
    result = gradx.sweep(fn, start, method, space=space, steps=steps, progress=False, **options)
    return result.best.hyperparams


@functools.cache
def best_in_ravine(method, rate=None):
    settings = {"learning_rate": RAVINE_RATES if rate is None else rate}
    if method is not textbook.gradient_descent:
        settings["momentum"] = RAVINE_MOMENTA
    return best_settings(plot.ravine, jnp.array(plot.ravine.start), method, RAVINE_STEPS, settings)


def tuned_race(surface, names, steps, **options):
    """Each method's run at its best settings. They are scored from 8 nearby starts, so a lucky hit cannot win."""
    rates = {"learning_rate": np.geomspace(1e-4, 10, 41)}
    momenta, decays = [0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99], [0.5, 0.9, 0.99, 0.999]
    methods = {
        "gradient descent": (textbook.gradient_descent, rates),
        "momentum": (textbook.momentum, rates | {"momentum": momenta}),
        "Nesterov": (textbook.nesterov, rates | {"momentum": momenta}),
        "Adagrad": (textbook.adagrad, rates),
        "RMSProp": (textbook.rmsprop, rates | {"decay": decays}),
        "Adadelta": (textbook.adadelta, {"eps": np.geomspace(1e-8, 1, 41), "decay": decays}),
        "Adam": (textbook.adam, rates | {"b1": momenta}),
        "Nadam": (textbook.nadam, rates | {"b1": momenta}),
    }

    def nearby(key):
        return jnp.array(surface.start) * (1 + 0.05 * jax.random.normal(key, (2,)))

    tuned = {}
    for name in names:
        method, settings = methods[name]
        tuned[name] = method(**best_settings(surface, nearby, method, steps, settings, seeds=8, **options))
    return plot.trajectories(surface, tuned, steps=steps)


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


def basins():
    return plot.basins(himmelblau, textbook.gradient_descent(0.005), 8, xlim=(-5, 5), ylim=(-5, 5))


def zig_zag():
    descent = best_in_ravine(textbook.gradient_descent)
    settings = {
        "gradient descent, tuned": descent,
        "momentum, at the same t": best_in_ravine(textbook.momentum, descent["learning_rate"]),
        "momentum, tuned": best_in_ravine(textbook.momentum),
    }
    runs = []
    for ax, (name, best) in zip(panels(3), settings.items(), strict=True):
        method = textbook.momentum if "momentum" in best else textbook.gradient_descent
        run = plot.trajectories(plot.ravine, {name: method(**best)}, steps=RAVINE_STEPS)
        plot.paths(plot.ravine, run, ylim=(-1.4, 1.4), ax=ax, colorbar=False).get_legend().remove()
        values = f"t = {best['learning_rate']}, γ = {best.get('momentum', 0)}"
        ax.set_title(f"{name}\n{values}: f = {run[name].values[-1]:.0e}")
        ax.label_outer()
        runs.append(run[name])
    return list(settings.values()), runs


def convergence_map():
    rates, momenta = (np.arange(100) + 0.5) * 0.0018, (np.arange(50) + 0.5) / 50
    space = gradx.grid(momentum=momenta, learning_rate=rates)
    start = jnp.array(plot.ravine.start)
    result = gradx.sweep(plot.ravine, start, textbook.momentum, space=space, steps=100, progress=False)
    shares = result.scores.reshape(len(momenta), len(rates)) / float(plot.ravine(start))

    ax = plt.subplots(figsize=(8, 5), layout="constrained")[1]
    ax.set(facecolor="0.85", xlabel="learning rate t", ylabel="momentum γ")
    exponents = np.ma.masked_where(shares >= 1, np.log10(np.maximum(shares, 1e-30)))
    cells = ax.pcolormesh(rates, momenta, exponents, vmin=-30, vmax=0)
    ax.figure.colorbar(cells, format="1e%d", label="f after 100 steps, over f at the start")
    ax.plot([2 / 25, 4 / 25], [0, 1], color="tab:red", lw=2.5, label="theory's limit, t = 2 (1 + γ) / 25")
    ax.plot(1 / 9, 4 / 9, "*", color="white", mec="black", ms=16, label="theory's fastest")
    ax.text(0.15, 0.3, "f grows", ha="center", fontsize="large")
    ax.figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="large")
    return rates, momenta, shares


def look_ahead():
    return plot.momentum_step(plot.ravine, 0.02, step=4)


def nesterov():
    left, right = panels(2)
    pair = {"momentum": textbook.momentum(0.02), "Nesterov": textbook.nesterov(0.02)}
    alike = plot.trajectories(plot.ravine, pair)
    plot.paths(plot.ravine, alike, ax=left, colorbar=False).set_title("both at t = 0.02, γ = 0.9")
    methods = {
        "gradient descent": textbook.gradient_descent,
        "momentum": textbook.momentum,
        "Nesterov": textbook.nesterov,
    }
    optimizers = {name: method(**best_in_ravine(method)) for name, method in methods.items()}
    tuned = plot.trajectories(plot.ravine, optimizers, steps=RAVINE_STEPS)
    plot.convergence(plot.ravine, tuned, ax=right).set_title("each at its best settings")
    left.get_legend().remove()
    share_legend(left.figure)
    return alike, tuned


def noise():
    def noisy_ravine(point, key):
        return plot.ravine(point) + jax.random.normal(key, (2,)) @ point

    def decaying(learning_rate):
        return textbook.gradient_descent(gradx.linear_schedule(learning_rate, 0, NOISY_STEPS))

    def best_rate(method):
        start, rates = jnp.array(plot.ravine.start), {"learning_rate": np.arange(1, 31) / 1000}
        options = {"has_key": True, "evaluate": plot.ravine, "seeds": 200}
        return best_settings(noisy_ravine, start, method, NOISY_STEPS, rates, **options)["learning_rate"]

    rates = 0.05, best_rate(textbook.gradient_descent), best_rate(decaying)
    optimizers = {
        f"t = {rates[0]}": textbook.gradient_descent(rates[0]),
        f"t = {rates[1]}, the best constant": textbook.gradient_descent(rates[1]),
        f"t from {rates[2]} to 0, the best linear decay": decaying(rates[2]),
    }
    repeats = [
        plot.trajectories(plot.noisy(plot.ravine, 1.0, key=seed), optimizers, steps=NOISY_STEPS)
        for seed in range(200)
    ]
    means = {name: np.mean([runs[name].values for runs in repeats], axis=0) for name in optimizers}

    left, right = panels(2)
    plot.paths(plot.ravine, repeats[0], ylim=(-0.4, 1.1), ax=left, colorbar=False).set_title(
        "one run of each"
    )
    averaged = {name: run._replace(values=means[name]) for name, run in repeats[0].items()}
    plot.convergence(plot.ravine, averaged, ax=right).set_title("mean of 200 runs, and theory's floors")
    floors = [sum(rate / (4 - 2 * rate * curvature) for curvature in (1, 25)) for rate in rates[:2]]
    right.hlines(floors, 0, NOISY_STEPS, color="black", ls="--", lw=1, zorder=3)
    left.get_legend().remove()
    share_legend(left.figure)
    return rates, floors, list(means.values())


def adaptive_steps():
    methods = {
        "Adagrad": textbook.adagrad(0.01),
        "RMSProp": textbook.rmsprop(0.01, decay=0.9),
        "Adadelta": textbook.adadelta(),
    }
    runs = plot.trajectories(lambda x: -x, methods, 0.0, steps=2000)
    left, right = panels(2)
    plot.convergence(lambda x: -x, runs, ax=right).set_ylabel("f = −θ")
    for line, run in zip(right.lines, runs.values(), strict=True):
        left.loglog(np.arange(1, len(run.points)), np.diff(run.points), color=line.get_color(), lw=2)
    left.set(xlabel="step", ylabel="length of the step, on a steady slope")
    share_legend(left.figure)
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


def rollers():
    pair = {"gradient descent": textbook.gradient_descent(0.03), "momentum": textbook.momentum(0.03)}
    return plot.trajectories(two_wells, pair, 2.3, steps=70)


def saddle_racers():
    def height_above_minimum(point):  # In this form, rounding does not hide small heights.
        return point[0] ** 2 + (point[1] ** 2 - 1) ** 2 / 2

    names = ["gradient descent", "momentum", "Adagrad", "RMSProp"]
    return tuned_race(plot.saddle, names, 15, evaluate=height_above_minimum)


def racers():
    names = ["gradient descent", "momentum", "Nesterov", "Adagrad", "RMSProp", "Adadelta", "Adam", "Nadam"]
    return tuned_race(plot.beale, names, 100)


def main(folder="."):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    plt.rcParams["figure.dpi"] = 90
    stills = (
        ball,
        basins,
        zig_zag,
        convergence_map,
        look_ahead,
        nesterov,
        noise,
        adaptive_steps,
        bias_correction,
    )
    for picture in stills:
        picture()
        file = folder / f"{picture.__name__.replace('_', '-')}.png"
        plt.savefig(file)
        plt.close()
        Image.open(file).convert("RGB").quantize(kmeans=1).save(file, optimize=True)
    plot.race(two_wells, rollers(), xlim=(-2.5, 2.5), even_time=True, save=folder / "rolling.gif")
    plot.race(plot.saddle, saddle_racers(), ylim=(-1.7, 1.7), even_time=True, save=folder / "saddle.gif")
    plot.race(plot.beale, racers(), xlim=(-1.8, 4), ylim=(-1.8, 2), frames=50, save=folder / "race.gif")


if __name__ == "__main__":
    main(*sys.argv[1:])

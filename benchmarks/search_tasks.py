"""Eight small tuning problems, and one jitted trial of each for Optuna to call."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import gradx
from benchmarks.sweep_tasks import cross_entropy, forward, init_layers, split
from gradx import integer, log_uniform, uniform
from gradx.drivers.data import shuffled

STEPS, BATCH = 216, 32
SCALE = log_uniform(0.03, 3)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """`init` takes `scale`, `loss` takes the names in `loss_args`, and `optimizer` takes the rest."""

    init: Callable
    loss: Callable
    optimizer: Callable
    train: tuple
    validation: tuple
    ranges: dict
    loss_args: tuple = ()

    def evaluate(self, params):
        return self.loss(params, self.validation)

    def sweep(self, space, **options):
        routes = {"init_args": "scale", "loss_args": self.loss_args, "evaluate": self.evaluate}
        return gradx.sweep(
            self.loss, self.init, self.optimizer, self.train, space, STEPS, BATCH, **routes, **options
        )

    def order(self, seed):
        """The minibatches that a sweep reads under that key."""
        return jnp.asarray(shuffled((0, seed), len(self.train[0]), BATCH)(0, STEPS))

    def _tx(self, values):
        return self.optimizer(**{k: v for k, v in values.items() if k not in ("scale", *self.loss_args)})

    def start(self, values, key):
        params = self.init(key, values["scale"])
        return params, self._tx(values).init(params)

    def advance(self, values, carry, order, start, stop):
        tx, data = self._tx(values), jax.tree.map(jnp.asarray, self.train)
        loss = functools.partial(self.loss, **{name: values[name] for name in self.loss_args})

        def step(index, carry):
            grads = jax.grad(loss)(carry[0], jax.tree.map(lambda column: column[order[index]], data))
            updates, state = tx.update(grads, carry[1], carry[0])
            return gradx.apply_updates(carry[0], updates), state

        carry = jax.lax.fori_loop(start, stop, step, carry)
        return carry, self.evaluate(carry[0])

    def trial(self, values, key, order):
        return self.advance(values, self.start(values, key), order, 0, STEPS)[1]

    @functools.cached_property
    def jitted(self):
        return jax.jit(self.start), jax.jit(self.advance)


def network(*sizes):
    return lambda key, scale: [(scale * weights, bias) for weights, bias in init_layers(sizes, key)]


def classify(layers, batch, smoothing=0.0):
    logits = forward(layers, batch[0])
    return (1 - smoothing) * cross_entropy(logits, batch[1]) - smoothing * jax.nn.log_softmax(logits).mean()


def regress(layers, batch, l1=0.0):
    error = forward(layers, batch[0], jnp.tanh) - batch[1]
    return jnp.mean(error**2) + l1 * jnp.abs(layers[0][0]).sum()


def standard(x):
    return ((x - x.mean(axis=0)) / x.std(axis=0)).astype(np.float32)


def cosine(rate, warmup):
    def schedule(step):
        return rate * jnp.minimum(1, (step + 1) / warmup) * (1 + jnp.cos(jnp.pi * step / STEPS)) / 2

    return schedule


def few_digits():
    """Overfits: 200 images, at a constant rate."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    data = split(((images[:700] / 16).astype(np.float32), labels[:700].astype(np.int32)), 500)
    ranges = {
        "learning_rate": log_uniform(1e-4, 1),
        "weight_decay": log_uniform(1e-3, 10),
        "b1": uniform(0, 0.99),
        "smoothing": log_uniform(1e-3, 0.5),
        "scale": SCALE,
    }
    return Task(network(64, 16, 10), classify, gradx.adamw, *data, ranges, ("smoothing",))


def friedman():
    """Overfits: 100 noisy rows, of whose 20 features 5 matter."""
    from sklearn.datasets import make_friedman1

    x, y = make_friedman1(600, 20, noise=1.0, random_state=0)
    ranges = {
        "rate": log_uniform(1e-4, 1),
        "warmup": integer(1, 100, log=True),
        "weight_decay": log_uniform(1e-3, 10),
        "l1": log_uniform(1e-5, 0.1),
        "scale": SCALE,
    }

    def optimizer(rate, warmup, weight_decay):
        return gradx.adamw(cosine(rate, warmup), weight_decay=weight_decay)

    data = split((standard(x), standard(y[:, None])), 500)
    return Task(network(20, 24, 1), regress, optimizer, *data, ranges, ("l1",))


def waves():
    """Clipped SGD on a smooth function of three inputs. High rates blow up."""
    x = np.random.default_rng(0).normal(size=(2500, 3)).astype(np.float32)
    y = np.sin(2 * x[:, :1]) + np.cos(x[:, 1:2] * x[:, 2:])
    ranges = {
        "rate": log_uniform(1e-3, 10),
        "momentum": uniform(0, 0.99),
        "clip": log_uniform(0.01, 100),
        "warmup": integer(1, 100, log=True),
        "scale": SCALE,
    }

    def optimizer(rate, momentum, clip, warmup):
        return gradx.chain(gradx.clip_by_global_norm(clip), gradx.sgd(cosine(rate, warmup), momentum))

    return Task(network(3, 16, 16, 1), regress, optimizer, *split((x, y), 500), ranges)


def photograph():
    """RMSProp on a photograph's colours, at a constant rate."""
    from sklearn.datasets import load_sample_image

    image = load_sample_image("flower.jpg")[::8, ::8].astype(np.float32) / 255
    places = np.indices(image.shape[:2]).reshape(2, -1).T / max(image.shape)
    angles = places @ np.random.default_rng(0).normal(0, 8, (2, 12))
    features = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
    ranges = {
        "learning_rate": log_uniform(1e-5, 0.3),
        "decay": uniform(0.5, 0.999),
        "momentum": uniform(0, 0.99),
        "eps": log_uniform(1e-10, 0.1),
        "scale": SCALE,
    }
    data = split((features, image.reshape(-1, 3)), 500)
    return Task(network(24, 24, 3), regress, gradx.rmsprop, *data, ranges)


def spirals():
    """Three noisy spirals, with six hyperparameters."""
    generator = np.random.default_rng(0)
    radius, labels = generator.uniform(0.1, 1, 2000), generator.integers(3, size=2000, dtype=np.int32)
    angle = 7 * radius + 2 * np.pi * labels / 3 + generator.normal(0, 0.3, 2000)
    x = standard(radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1))
    ranges = {
        "rate": log_uniform(1e-4, 1),
        "warmup": integer(1, 100, log=True),
        "b1": uniform(0, 0.99),
        "b2": uniform(0.5, 0.999),
        "weight_decay": log_uniform(1e-4, 3),
        "scale": SCALE,
    }

    def optimizer(rate, warmup, **values):
        return gradx.adamw(cosine(rate, warmup), **values)

    return Task(network(2, 16, 16, 3), classify, optimizer, *split((x, labels), 500), ranges)


def ratings():
    """Overfits: factors of rank 8 for 500 noisy entries of a matrix of rank 2, by SGD at a constant rate."""
    generator = np.random.default_rng(0)
    matrix = generator.normal(size=(40, 2)) @ generator.normal(size=(2, 30))
    noisy = (matrix + generator.normal(0, 0.5, matrix.shape)).astype(np.float32)
    data = split((*np.indices(matrix.shape, np.int32).reshape(2, -1), noisy.ravel()), 700)

    def loss(factors, batch, l2=0.0):
        left, right = factors[batch[0]], factors[40 + batch[1]]
        return jnp.mean(((left * right).sum(axis=1) - batch[2]) ** 2) + l2 * jnp.sum(factors**2)

    def init(key, scale):
        return scale / 3 * jax.random.normal(key, (70, 8))

    ranges = {
        "learning_rate": log_uniform(1e-3, 10),
        "momentum": uniform(0, 0.99),
        "l2": log_uniform(1e-5, 0.1),
        "scale": SCALE,
    }
    return Task(init, loss, gradx.sgd, *data, ranges, ("l2",))


def autoencoder():
    """Lion squeezes digits through 8 units."""
    from sklearn.datasets import load_digits

    images = (load_digits().data / 16).astype(np.float32)
    ranges = {
        "rate": log_uniform(1e-5, 0.3),
        "b1": uniform(0.3, 0.99),
        "b2": uniform(0.5, 0.999),
        "weight_decay": log_uniform(1e-3, 10),
        "scale": SCALE,
    }

    def optimizer(rate, **values):
        return gradx.lion(cosine(rate, 10), **values)

    return Task(network(64, 8, 64), regress, optimizer, *split((images, images), 300), ranges)


def tumours():
    """Overfits: 169 rows of the breast cancer data, a tenth of them mislabelled, at a constant rate."""
    from sklearn.datasets import load_breast_cancer

    x, y = load_breast_cancer(return_X_y=True)
    (x, y), validation = split((standard(x), y.astype(np.int32)), 400)
    y[::10] ^= 1
    ranges = {
        "learning_rate": log_uniform(1e-5, 1),
        "weight_decay": log_uniform(1e-3, 30),
        "b1": uniform(0, 0.99),
        "eps": log_uniform(1e-8, 1),
        "scale": SCALE,
    }
    return Task(network(30, 24, 2), classify, gradx.adamw, (x, y), validation, ranges)


# The search and halving's rounds were designed on the first four alone.
TASKS = {
    make.__name__: functools.cache(make)
    for make in (few_digits, friedman, waves, photograph, spirals, ratings, autoencoder, tumours)
}


def with_optuna(task, sampler, trials, seed, pruner=None, jobs=1):
    """Optuna's study after `trials` whole trials' worth of steps, on the sweep's own weights and minibatches."""
    import optuna

    (start, advance), key, order, spent = task.jitted, jax.random.key(seed), task.order(seed), []
    stops = [STEPS // 9, STEPS // 3, STEPS] if pruner else [STEPS]

    def objective(trial):
        values = {
            name: (trial.suggest_int if one.whole else trial.suggest_float)(
                name, one.low, one.high, log=one.log
            )
            for name, one in task.ranges.items()
        }
        carry = start(values, key)
        for first, stop in zip([0, *stops], stops, strict=False):
            carry, score = advance(values, carry, order, first, stop)
            score = float(score) if np.isfinite(score) else np.inf
            spent.append(stop - first)
            if sum(spent) >= trials * STEPS:
                trial.study.stop()
            if stop < STEPS:
                trial.report(score, stop)
                if trial.should_prune():
                    raise optuna.TrialPruned
        return score

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=sampler, pruner=pruner)
    study.optimize(objective, n_trials=None if pruner else trials, n_jobs=jobs)
    return study

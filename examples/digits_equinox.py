"""Train and tune an Equinox network with BatchNorm and Dropout on handwritten digits.

The data is scikit-learn's copy of the UCI "Optical Recognition of Handwritten Digits" set (Alpaydin and Kaynak).
"""

import equinox as eqx
import jax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gradx

digits = load_digits()
images, labels = digits.images[:, None].astype("float32") / 16, digits.target
x, x_rest, y, y_rest = train_test_split(images, labels, test_size=0.4, random_state=0)
x_val, x_test, y_val, y_test = train_test_split(x_rest, y_rest, test_size=0.5, random_state=0)


@eqx.nn.make_with_state
class CNN(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    out: eqx.nn.Linear

    def __init__(self, key, dropout=0.2):
        first, second = jax.random.split(key)
        self.conv = eqx.nn.Conv2d(1, 16, 3, use_bias=False, key=first)
        self.norm = eqx.nn.BatchNorm(16, "batch", momentum=0.9, mode="batch")
        self.dropout = eqx.nn.Dropout(dropout)
        self.out = eqx.nn.Linear(16 * 6 * 6, 10, key=second)

    def __call__(self, image, state, key):
        features, state = self.norm(self.conv(image), state)
        return self.out(self.dropout(jax.nn.relu(features).ravel(), key=key)), state


def predict(model, state, images, key=None):
    keys = None if key is None else jax.random.split(key, len(images))
    return jax.vmap(model, (0, None, 0), (0, None), axis_name="batch")(images, state, keys)


def loss_fn(model, batch, key, state):
    logits, state = predict(model, state, batch[0], key)
    return gradx.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), state


def val_loss(model, state):  # The model arrives in inference mode, so it needs no key.
    return loss_fn(model, (x_val, y_val), None, state)[0]


def accuracy(model, state):
    return float((predict(model, state, x_test)[0].argmax(axis=1) == y_test).mean())


model, state = CNN(jax.random.key(0))
options = {"steps": 400, "batch_size": 64, "has_key": True, "evaluate": val_loss}
run = gradx.fit(loss_fn, model, gradx.adamw(0.01), (x, y), model_state=state, evaluate_every=100, **options)
accuracies = [accuracy(run.eval_params, run.model_state)]
print(run, f"Test accuracy: {accuracies[0]:.1%}", sep="\n")

space = gradx.grid(learning_rate=[0.003, 0.01], dropout=[0.1, 0.4])
result = gradx.sweep(
    loss_fn, CNN, gradx.adamw, (x, y), space, model_state=True, init_args=["dropout"], **options
)
accuracies.append(accuracy(result.best.params, result.best.model_state))
print(result, f"Test accuracy: {accuracies[1]:.1%}", sep="\n")

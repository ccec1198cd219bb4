"""Train and tune a Flax NNX network with BatchNorm and Dropout on handwritten digits.

The data is scikit-learn's copy of the UCI "Optical Recognition of Handwritten Digits" set (Alpaydin and Kaynak).
"""

import jax.numpy as jnp
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gradx

digits = load_digits()
images, labels = digits.images[..., None].astype("float32") / 16, digits.target
x, x_rest, y, y_rest = train_test_split(images, labels, test_size=0.4, random_state=0)
x_val, x_test, y_val, y_test = train_test_split(x_rest, y_rest, test_size=0.5, random_state=0)


class CNN(nnx.Module):
    def __init__(self, key, dropout=0.2):
        rngs = nnx.Rngs(key)
        self.conv = nnx.Conv(1, 16, (3, 3), padding="VALID", use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.out = nnx.Linear(16 * 6 * 6, 10, rngs=rngs)

    def __call__(self, images):
        features = nnx.relu(self.norm(self.conv(images)))
        return self.out(self.dropout(features.reshape(len(images), -1)))


def loss_fn(model, batch):
    return gradx.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()


def val_loss(model):  # The model arrives in inference mode.
    return loss_fn(model, (x_val, y_val))


def accuracy(model):
    return float(jnp.mean(model(x_test).argmax(axis=1) == y_test))


run = gradx.fit(loss_fn, CNN(0), gradx.adamw(0.01), (x, y), 400, 64, evaluate=val_loss, evaluate_every=100)
accuracies = [accuracy(run.eval_params)]
print(run, f"Test accuracy: {accuracies[0]:.1%}", sep="\n")

space = gradx.grid(learning_rate=[0.003, 0.01], dropout=[0.1, 0.4])
result = gradx.sweep(
    loss_fn, CNN, gradx.adamw, (x, y), space, 400, 64, evaluate=val_loss, init_args=["dropout"]
)
accuracies.append(accuracy(result.best.params))
print(result, f"Test accuracy: {accuracies[1]:.1%}", sep="\n")

from functools import partial

from gradx.conventions import keras, pytorch, textbook
from tests.catalogue.entry import Entry

RATE = {"learning_rate": 0.01}
TEXTBOOK_ADAM = RATE | {"b1": 0.8, "b2": 0.95, "eps": 1e-6}
PYTORCH = {"lr": 0.01, "weight_decay": 0.1}
PYTORCH_ADAM = PYTORCH | {"beta1": 0.8, "beta2": 0.95, "eps": 1e-7}
KERAS = RATE | {"weight_decay": 0.1, "epsilon": 1e-7}
KERAS_ADAM = KERAS | {"beta_1": 0.8, "beta_2": 0.95}
BY_LEAF = {
    "odd_leaves": "PyTorch counts steps by leaf, so its numbers cannot be matched after a None gradient."
}


def with_betas(make, beta1, beta2, **arguments):
    return make(betas=(beta1, beta2), **arguments)


def preset(make, arguments, refuses=None, **static):
    name = f"{make.__module__.removeprefix('gradx.')}.{make.__name__}"
    make = partial(with_betas, make) if "beta1" in arguments else make
    return Entry(name, partial(make, **static), arguments, refuses=refuses or {})


ENTRIES = [
    preset(textbook.gradient_descent, RATE),
    preset(textbook.momentum, RATE | {"momentum": 0.8}),
    preset(textbook.nesterov, RATE | {"momentum": 0.8}),
    preset(textbook.adagrad, RATE | {"eps": 1e-6}),
    preset(textbook.rmsprop, RATE | {"decay": 0.8, "eps": 1e-6}),
    preset(textbook.adadelta, {"decay": 0.8, "eps": 1e-5}),
    preset(textbook.adam, TEXTBOOK_ADAM),
    preset(textbook.nadam, TEXTBOOK_ADAM),
    preset(pytorch.sgd, PYTORCH | {"momentum": 0.8, "dampening": 0.2}, BY_LEAF),
    preset(
        pytorch.adagrad, PYTORCH | {"lr_decay": 0.02, "initial_accumulator_value": 0.0, "eps": 1e-10}, BY_LEAF
    ),
    preset(pytorch.rmsprop, PYTORCH | {"alpha": 0.8, "eps": 1e-7, "momentum": 0.5}),
    preset(pytorch.adadelta, PYTORCH | {"lr": 0.7, "rho": 0.8, "eps": 1e-5}),
    preset(pytorch.adam, PYTORCH_ADAM, BY_LEAF, maximize=True),
    preset(pytorch.adamw, PYTORCH_ADAM, BY_LEAF, amsgrad=True),
    preset(pytorch.nadam, PYTORCH_ADAM | {"momentum_decay": 0.1}, BY_LEAF),
    preset(keras.sgd, RATE | {"momentum": 0.8, "weight_decay": 0.1, "clipnorm": 0.9}, nesterov=True),
    preset(keras.adagrad, KERAS | {"initial_accumulator_value": 0.2, "global_clipnorm": 0.9}),
    preset(keras.rmsprop, KERAS | {"rho": 0.8, "momentum": 0.5}, centered=True),
    preset(
        keras.adadelta,
        KERAS | {"learning_rate": 0.7, "rho": 0.8, "epsilon": 1e-5, "clipvalue": 0.7},
        refuses={"complex": "clipvalue compares entries, and complex numbers have no order."},
    ),
    preset(keras.adam, KERAS_ADAM),
    preset(keras.adamw, KERAS_ADAM, amsgrad=True),
    preset(keras.nadam, KERAS_ADAM),
]

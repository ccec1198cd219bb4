"""Record PyTorch's and Keras's optimizers in float64, so that the tests need neither library.

pip install torch keras
python -m tests.conventions.record
"""

import inspect
import json
import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch

from tests.conventions.problem import COMPLEX_START, KEPT_STEPS, START, STEPS, gradient, rate_factor

PYTORCH = {
    "SGD": [
        dict(lr=0.05, momentum=0.9),
        dict(lr=0.05, momentum=0.8, dampening=0.3, weight_decay=0.1),
        dict(lr=0.05, momentum=0.0, dampening=0.3),
        dict(lr=0.05, momentum=0.7, nesterov=True, weight_decay=0.05),
        dict(lr=0.001, momentum=0.5, weight_decay=0.2, maximize=True),
    ],
    "Adagrad": [
        dict(lr=0.1, lr_decay=0.02, weight_decay=0.1, initial_accumulator_value=0.3, eps=0.05),
        dict(lr=0.02, weight_decay=0.2, maximize=True),
    ],
    "RMSprop": [
        dict(lr=0.01, alpha=0.9, eps=0.05, weight_decay=0.1, momentum=0.6),
        dict(lr=0.01, alpha=0.8, eps=0.05, centered=True),
        dict(lr=0.001, eps=0.01, momentum=0.5, centered=True, weight_decay=0.2, maximize=True),
    ],
    "Adadelta": [
        dict(lr=0.5, rho=0.8, eps=1e-3, weight_decay=0.1),
        dict(lr=0.7, weight_decay=0.2, maximize=True),
    ],
    "Adam": [
        dict(lr=0.03, betas=(0.8, 0.95), eps=0.05, weight_decay=0.1),
        dict(lr=0.03, betas=(0.7, 0.9), eps=0.01, amsgrad=True),
        dict(lr=0.005, weight_decay=0.2, maximize=True),
        dict(lr=0.005, weight_decay=0.2, maximize=True, decoupled_weight_decay=True),
    ],
    "AdamW": [
        dict(lr=0.03, betas=(0.8, 0.95), eps=0.05, weight_decay=0.3),
        dict(lr=0.005, betas=(0.7, 0.9), amsgrad=True, maximize=True),
    ],
    "NAdam": [
        dict(lr=0.03, betas=(0.8, 0.95), eps=0.05, weight_decay=0.1, momentum_decay=0.1),
        dict(lr=0.03, weight_decay=0.2, decoupled_weight_decay=True),
        dict(lr=0.005, weight_decay=0.2, maximize=True),
    ],
}

KERAS = {
    "SGD": [
        dict(learning_rate=0.05, momentum=0.9),
        dict(learning_rate=0.05, momentum=0.7, nesterov=True, weight_decay=0.1),
        dict(learning_rate=0.05, nesterov=True, weight_decay=0.2, clipvalue=0.3),
        dict(learning_rate=0.05, momentum=0.5, clipnorm=0.4),
        dict(learning_rate=0.05, momentum=0.5, global_clipnorm=0.4),
    ],
    "Adagrad": [
        dict(learning_rate=0.1, initial_accumulator_value=0.3, epsilon=0.05, weight_decay=0.1),
        dict(learning_rate=0.1, initial_accumulator_value=0.0, clipnorm=0.4),
    ],
    "RMSprop": [
        dict(learning_rate=0.01, rho=0.8, momentum=0.6, epsilon=0.05, weight_decay=0.1),
        dict(learning_rate=0.01, epsilon=0.05, centered=True, clipvalue=0.3),
        dict(learning_rate=0.005, rho=0.95, momentum=0.5, epsilon=0.01, centered=True, global_clipnorm=0.4),
    ],
    "Adadelta": [
        dict(learning_rate=0.5, rho=0.8, epsilon=1e-3, weight_decay=0.02),
        dict(learning_rate=1.0, global_clipnorm=0.4),
    ],
    "Adam": [
        dict(learning_rate=0.03, beta_1=0.8, beta_2=0.95, epsilon=0.05, weight_decay=0.1),
        dict(learning_rate=0.03, beta_1=0.7, beta_2=0.9, epsilon=0.01, amsgrad=True, clipnorm=0.4),
    ],
    "AdamW": [
        dict(learning_rate=0.03, weight_decay=0.3, beta_1=0.8, beta_2=0.95, epsilon=0.05),
        dict(learning_rate=0.03, beta_2=0.9, amsgrad=True, global_clipnorm=0.4),
    ],
    "Nadam": [
        dict(learning_rate=0.03, beta_1=0.8, beta_2=0.95, epsilon=0.05, weight_decay=0.1),
        dict(learning_rate=0.03, clipvalue=0.3),
    ],
}


def run_pytorch(optimizer_type, arguments, start=START):
    params = [torch.tensor(values) for values in start.values()]
    optimizer = optimizer_type(params, **arguments)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    for step in range(STEPS):
        for param, grad in zip(params, gradient(*params, step), strict=True):
            param.grad = grad
        optimizer.step()
        scheduler.step()
        yield torch.cat(params).tolist()


def run_keras(optimizer_type, arguments):
    params = [keras.Variable(torch.tensor(values), dtype="float64") for values in START.values()]
    optimizer = optimizer_type(**arguments)
    rate = float(optimizer.learning_rate)
    for step in range(STEPS):
        optimizer.learning_rate = rate * rate_factor(step)
        optimizer.apply(list(gradient(*(param.value.detach() for param in params), step)), params)
        yield torch.cat([param.value for param in params]).tolist()


def record(optimizers, settings, run):
    recording = {}
    for name, cases in settings.items():
        optimizer_type = getattr(optimizers, name)
        parameters = inspect.signature(optimizer_type).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        runs = []
        for arguments in [{}, *cases]:
            path = list(run(optimizer_type, arguments))
            kept = [[float(f"{x:.13g}") for x in path[step - 1]] for step in KEPT_STEPS]
            runs.append({"arguments": arguments, "params": kept})
        recording[name.lower()] = {"defaults": defaults, "runs": runs}
    return recording


def record_complex(name, arguments):
    """Ten steps on complex params: the real parts, and the imaginary."""
    end = list(run_pytorch(getattr(torch.optim, name), arguments, COMPLEX_START))[9]
    parts = [[float(f"{getattr(z, part):.13g}") for z in end] for part in ("real", "imag")]
    return {"arguments": arguments, "params": parts}


def save(name, version, recording):
    """One line for each optimizer, so that a new recording gives a readable diff."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in recording.items())
    text = f'{{"version": "{version}", "optimizers": {{\n{lines}\n}}}}\n'
    Path(__file__).with_name(f"{name}.json").write_text(text, encoding="utf-8")


def main():
    # Both libraries keep step counts, rates and Nadam's momentum product in their default float type.
    torch.set_default_dtype(torch.float64)
    keras.config.set_x64_mode("explicit_x64")
    keras.config.set_floatx("float64")
    recording = record(torch.optim, PYTORCH, run_pytorch)
    for name, cases in PYTORCH.items():
        recording[name.lower()]["complex"] = [record_complex(name, arguments) for arguments in cases[:2]]
    save("pytorch", torch.__version__, recording)
    save("keras", keras.__version__, record(keras.optimizers, KERAS, run_keras))


if __name__ == "__main__":
    main()

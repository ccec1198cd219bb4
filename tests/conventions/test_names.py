"""Each preset speaks of its arguments by their own names."""

import inspect
import re

import numpy as np
import pytest

import gradx
from gradx.conventions import keras, pytorch, textbook

PARAMS = np.ones(2, np.float32)
PRESETS = [
    pytest.param(getattr(library, name), id=f"{library.__name__.rpartition('.')[2]}.{name}")
    for library in (textbook, pytorch, keras)
    for name in library.__all__
]
CLIPS = "clipnorm", "clipvalue", "global_clipnorm"


def numbers_for(preset, value, clip):
    parameters = inspect.signature(preset).parameters.values()
    names = [
        p.name for p in parameters if not isinstance(p.default, bool) and p.name not in set(CLIPS) - {clip}
    ]
    return {
        name: (value + i / 64,) * 2 if name == "betas" else value + i / 64 for i, name in enumerate(names)
    }


@pytest.mark.parametrize("preset", PRESETS)
def test_hyperparams_replace_and_errors(preset):
    for clip in CLIPS:
        arguments, others = numbers_for(preset, 0.25, clip), numbers_for(preset, 0.5, clip)
        tx = preset(**arguments)
        assert gradx.hyperparams(tx, tx.init(PARAMS)) == arguments
        assert gradx.replace(tx, **others) == preset(**others)
        for name, negative in numbers_for(preset, -1, clip).items():
            message = re.escape(f": {'betas[0]' if name == 'betas' else name} must be in")
            with pytest.raises(ValueError, match=message):
                preset(**arguments | {name: negative})
            with pytest.raises(ValueError, match=message):
                gradx.replace(tx, **{name: negative})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pytorch.sgd(nesterov=True), "needs a momentum"),
        (lambda: pytorch.sgd(momentum=0.9, dampening=0.1, nesterov=True), "no dampening"),
        (lambda: pytorch.adam(betas=0.9), "betas must be a pair"),
        (lambda: pytorch.adam(None), "^lr must be"),
        (lambda: keras.adam(clipnorm=1, clipvalue=1), "clipnorm and clipvalue"),
        (lambda: keras.sgd(global_clipnorm=0), "global_clipnorm must be in"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

"""Each method against a trajectory that record.py took from a published package."""

import json
from pathlib import Path

import numpy as np
import pytest

import gradx
from tests.methods import problem
from tests.methods.running import at, run

RECORDINGS = json.loads(Path(__file__).with_name("recordings.json").read_text())
ADAM = {"learning_rate": 0.05, "b1": 0.8, "b2": 0.9, "weight_decay": 0.1}
NORMUON = gradx.normuon(0.05, 0.9, 0.8, 0.1, consistent_rms=None)
SHAMPOO = {"learning_rate": 0.05, "b1": 0.0, "b2": 0.9, "precondition_every": 3, "matrix_eps": 1e-12}
SUMMING = SHAMPOO | {"precondition_every": 1, "graft": None, "shampoo_beta": 1}

# The optimizer, and a tolerance that is set by the precision in which the package computes.
CASES = {
    "muon": (
        gradx.chain(
            gradx.trace(0.9, True), gradx.orthogonalize(), gradx.add_decayed_weights(0.1), gradx.scale(-0.05)
        ),
        1e-5,
    ),
    "normuon": (NORMUON, 1e-5),
    "normuon, fewer outputs": (NORMUON, 1e-2),  # bfloat16.
    "soap": (gradx.soap(0.05, 0.8, 0.9, weight_decay=0, shampoo_beta=0.7, precondition_every=3), 1e-5),
    "soap, one side": (
        gradx.soap(0.05, 0.8, 0.9, weight_decay=0, shampoo_beta=0.7, precondition_every=2, max_dim=5),
        1e-5,
    ),
    "shampoo, sgd graft": (gradx.shampoo(**SHAMPOO, graft="sgd"), 1e-6),
    "shampoo, blocks": (gradx.shampoo(**SUMMING, block_size=3), 1e-6),
    "shampoo, no graft": (gradx.shampoo(**SUMMING), 1e-5),
    # That package also adds its noise, of relative size 3e-4, to what it preconditions.
    "kron": (gradx.kron(0.05, 0.8, 0.1, precond_lr=0.2), 3e-4),
    "kron, diagonal": (gradx.kron(0.05, 0.8, 0.1, precond_lr=0.2, max_dim=5, fit_share=0.5), 3e-4),
    "mars": (gradx.mars(**ADAM, gamma=0.1, eps=1e-15), 1e-6),
    "ademamix": (gradx.ademamix(**ADAM, b3=0.99), 1e-6),
    "adopt": (gradx.adopt(0.05, 0.8, 0.9, use_clipping=False), 1e-6),
    "adam_atan2": (gradx.adam_atan2(**ADAM, a=1.1, b=0.8), 1e-6),
    "cautious": (gradx.cautious(gradx.adam(0.05, 0.8, 0.9)), 1e-6),
    "cautious, with decay": (gradx.cautious(gradx.adam_atan2(**ADAM)), 1e-6),
    "cautious_weight_decay": (gradx.cautious_weight_decay(gradx.adam_atan2(**ADAM)), 1e-6),
    "prodigy": (gradx.prodigy(betas=(0.8, 0.9), weight_decay=0.1, estim_lr0=0.01), 1e-6),
    "schedule_free_adamw": (gradx.schedule_free_adamw(**ADAM), 1e-6),
    "schedule_free_sgd": (gradx.schedule_free_sgd(0.05, b1=0.8, weight_decay=0.1), 1e-6),
    "sam": (
        gradx.sam(gradx.sgd(0.05, 0.8), gradx.chain(gradx.normalize(), gradx.sgd(0.3)), opaque_mode=True),
        1e-6,
    ),
}


def test_every_recording_is_used():
    assert CASES.keys() == RECORDINGS.keys() - {"versions"}


@pytest.mark.parametrize("name", CASES)
def test_it_follows_the_recording(name, x64):
    (tx, tolerance), shape = CASES[name], tuple(RECORDINGS[name]["shape"])

    def extra(params, push):
        return {"grad_fn": lambda point, _: problem.gradient(point, push)}

    params, states = run(tx, problem.start(shape), problem.pushes(shape), problem.gradient, extra)
    for step, expected in zip(problem.KEPT_STEPS, RECORDINGS[name]["params"], strict=True):
        actual = gradx.eval_params(tx, at(step - 1, states), at(step - 1, params))
        np.testing.assert_allclose(np.ravel(actual), expected, atol=tolerance, rtol=0)

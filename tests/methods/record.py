"""Record published optimizers' trajectories, so that the tests need none of these packages.

pip install torch jax einops heavyball pytorch-optimizer schedulefree prodigyopt kron-torch
pip install adam-atan2-pytorch triton emerging-optimizers  # The last needs Python 3.12.
python -m tests.methods.record

Matrices are inputs by outputs, as in JAX. Those for a method that tells the two apart are transposed for it.
"""

import importlib.metadata
import json
import os
from pathlib import Path
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import heavyball
import jax
import numpy as np
import pytorch_optimizer
import schedulefree
import torch
from adam_atan2_pytorch import AdamAtan2
from emerging_optimizers.orthogonalized_optimizers import AdaptiveMuon, Muon
from kron_torch import Kron
from prodigyopt import Prodigy

from tests.methods.problem import KEPT_STEPS, gradient, pushes, start

PACKAGES = "torch heavyball pytorch-optimizer schedulefree prodigyopt kron-torch"
PACKAGES += " adam-atan2-pytorch emerging-optimizers"
heavyball.utils.compile_mode = None


def trajectory(kind, shape, *, transposed=False, dtype=torch.float64, **arguments):
    turn = np.transpose if transposed else np.asarray
    param = torch.nn.Parameter(torch.tensor(turn(start(shape)).copy(), dtype=dtype))
    optimizer, kept = kind([param], **arguments), []
    for count, push in enumerate(pushes(shape)):
        getattr(optimizer, "train", lambda: None)()

        def closure(push=push):
            param.grad = gradient(param.detach(), torch.tensor(turn(push).copy(), dtype=dtype))

        closure()
        # Kron's noise must be the same on both sides. This is what gradx draws with key=0.
        noise = np.array(jax.random.normal(jax.random.fold_in(jax.random.key(0), count), shape))
        with mock.patch("torch.randn_like", lambda like, noise=noise: torch.tensor(noise, dtype=like.dtype)):
            optimizer.step(closure) if kind is pytorch_optimizer.SAM else optimizer.step()
        if count + 1 in KEPT_STEPS:
            getattr(optimizer, "eval", lambda: None)()
            kept.append([float(f"{x:.10g}") for x in turn(param.detach().numpy()).ravel()])
    return {"shape": shape, "params": kept}


def normuon(params, **arguments):
    return pytorch_optimizer.NorMuon([{"params": params, "use_muon": True}], **arguments)


def record():
    orthogonal = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True, "transposed": True}
    exact = {"fp32_matmul_prec": "highest", "scale_mode": "shape_scaling", "dtype": torch.float32}
    soap = {"lr": 0.05, "betas": (0.8, 0.9), "shampoo_beta": 0.7, "weight_decay": 0.0}
    shampoo = {"lr": 0.05, "betas": (0.0, 0.9), "nesterov": False, "use_svd": True, "matrix_eps": 1e-30}
    shampoo |= {
        "start_preconditioning_step": 3,
        "preconditioning_compute_steps": 3,
        "shape_interpretation": False,
    }
    # It refuses a decay of 1. With this one, its covariances are 1e-10 times the sums.
    summing = {"lr": 0.05e-5, "betas": (0.0, 1 - 1e-10)}
    summing |= {"start_preconditioning_step": 1, "preconditioning_compute_steps": 1}
    kron = {"lr": 0.05, "b1": 0.8, "weight_decay": 0.1, "precond_lr": 0.2, "dtype": torch.float32}
    adam = {"lr": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.1}
    slow = {"lr": 0.05, "weight_decay": 0.1}
    return {
        "muon": trajectory(Muon, (3, 7), **orthogonal, **exact, coefficient_type="simple"),
        "normuon": trajectory(
            AdaptiveMuon,
            (3, 7),
            **orthogonal,
            **exact,
            coefficient_type="simple",
            moment2_method="normuon",
            beta2=0.8,
        ),
        "normuon, fewer outputs": trajectory(normuon, (5, 4), **orthogonal, beta2=0.8, dtype=torch.float32),
        "soap": trajectory(pytorch_optimizer.SOAP, (4, 4), **soap, precondition_frequency=3),
        "soap, one side": trajectory(
            pytorch_optimizer.SOAP, (6, 3), **soap, precondition_frequency=2, max_precondition_dim=5
        ),
        "shampoo, sgd graft": trajectory(pytorch_optimizer.ScalableShampoo, (6, 4), **shampoo),
        "shampoo, blocks": trajectory(
            pytorch_optimizer.ScalableShampoo, (6, 3), **shampoo | summing, block_size=3, graft_type=0
        ),
        "shampoo, no graft": trajectory(pytorch_optimizer.Shampoo, (4, 4), lr=0.05, matrix_eps=1e-30),
        "kron": trajectory(Kron, (5, 4), **kron),
        "kron, diagonal": trajectory(
            Kron, (6, 3), **kron, max_size_triangular=5, preconditioner_update_probability=0.5
        ),
        "mars": trajectory(pytorch_optimizer.MARS, (3, 2), **adam, gamma=0.1, eps=1e-15),
        "ademamix": trajectory(
            pytorch_optimizer.AdEMAMix, (6,), **slow, betas=(0.8, 0.9, 0.99), weight_decouple=True
        ),
        "adopt": trajectory(pytorch_optimizer.ADOPT, (6,), lr=0.05, betas=(0.8, 0.9), clip_lambda=None),
        "adam_atan2": trajectory(AdamAtan2, (6,), **adam, a=1.1, b=0.8),
        "cautious": trajectory(
            heavyball.AdamW, (6,), lr=0.05, betas=(0.8, 0.9), caution=True, storage_dtype="float64"
        ),
        "cautious, with decay": trajectory(AdamAtan2, (6,), **adam, cautious_factor=0.0),
        "cautious_weight_decay": trajectory(AdamAtan2, (6,), **adam, cautious_wd=True),
        "prodigy": trajectory(
            Prodigy, (6,), betas=(0.8, 0.9), weight_decay=0.1, d0=0.01, use_bias_correction=True
        ),
        "schedule_free_adamw": trajectory(schedulefree.AdamWScheduleFree, (6,), **adam),
        "schedule_free_sgd": trajectory(schedulefree.SGDScheduleFree, (6,), **slow, momentum=0.8),
        "sam": trajectory(
            pytorch_optimizer.SAM, (6,), base_optimizer=torch.optim.SGD, rho=0.3, lr=0.05, momentum=0.8
        ),
    }


if __name__ == "__main__":
    lines = {"versions": {name: importlib.metadata.version(name) for name in PACKAGES.split()}} | record()
    text = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in lines.items())
    Path(__file__).with_name("recordings.json").write_text(f"{{\n{text}\n}}\n")

"""Beside PyTorch: `torch.optim` with `fused=True`, and published SOAP, Shampoo and Kron.

It needs `pip install ".[peers]"`.
"""

import contextlib
import io
import statistics

import jax
import numpy as np

import gradx
from benchmarks import matrix, timing
from benchmarks.cases import CASES
from benchmarks.matrix import CYCLE, RATE, filled
from benchmarks.stepping import Run, check_same_numbers
from benchmarks.trees import random_tree
from gradx.core.extras import require

torch = require("torch", "peers")


def fused_step(case, tree):
    params, grads = (
        [torch.tensor(np.asarray(x)) for x in jax.tree.leaves(random_tree(tree, seed))] for seed in (0, 1)
    )
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    if "sgd" in case:
        optimizer = torch.optim.SGD(params, RATE, 0.9, nesterov=True, fused=True)
    else:
        optimizer = torch.optim.AdamW(params, RATE, weight_decay=1e-4, fused=True)

    def step():
        if "clip" in case:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    return step, params


def fused():
    timing.header("torch.optim with fused=True", "tree", "case", "PyTorch, ms", "gradx, ms", "speed-up")
    for tree in ("mlp", "small-300", "resnet-50"):
        for case in ("sgd, Nesterov", "adamw", "clip + adamw"):
            ours = Run(CASES[case](gradx), gradx.apply_updates, random_tree(tree, 0), random_tree(tree, 1))
            theirs, params = fused_step(case, tree)
            theirs()
            check_same_numbers(case, ours(), [param.numpy() for param in params], atol=1e-5)
            times = timing.interleaved({"torch": theirs, "gradx": ours}, rounds=15, least=0.1)
            timing.row(tree, case, *map(timing.milliseconds, times.values()), timing.ratio(*times.values()))


def matrix_methods():
    import heavyball
    import kron_torch
    import pytorch_optimizer as collection

    shapes = [(128, 384), (128, 128), (128, 512), (512, 128)]

    def torch_run(kind, **arguments):
        params = [torch.nn.Parameter(torch.tensor(np.asarray(leaf))) for leaf in filled(shapes, 0)]
        grads = [
            [torch.tensor(np.asarray(leaf)) for leaf in filled(shapes, 1 + call)] for call in range(CYCLE)
        ]
        optimizer = kind(params, lr=RATE, **arguments)

        def run():
            for row in grads:
                for param, grad in zip(params, row, strict=True):
                    param.grad = grad.clone()  # Some overwrite it.
                with contextlib.redirect_stdout(io.StringIO()):
                    optimizer.step()

        return run

    def krons(share):
        return gradx.kron(RATE, fit_share=share), {
            "kron-torch": torch_run(kron_torch.Kron, preconditioner_update_probability=share),
            "heavyball": torch_run(heavyball.PSGDKron, preconditioner_update_probability=share),
            "pytorch-optimizer": torch_run(collection.Kron, pre_conditioner_update_probability=share),
        }

    shampoo = {"preconditioning_compute_steps": CYCLE, "start_preconditioning_step": CYCLE, "graft_type": 3}
    shampoo["shape_interpretation"] = False
    soaps = {"heavyball": heavyball.SOAP, "pytorch-optimizer": collection.SOAP}
    cases = {
        "soap": (
            gradx.soap(RATE),
            {
                name: torch_run(kind, precondition_frequency=CYCLE, merge_dims=False)
                for name, kind in soaps.items()
            },
        ),
        "shampoo": (
            gradx.shampoo(RATE),
            {
                f"pytorch-optimizer, {name}": torch_run(collection.ScalableShampoo, use_svd=svd, **shampoo)
                for name, svd in {"SVD": True, "Newton": False}.items()
            },
        ),
        "kron, fitting every step": krons(1.0),
        "kron, fitting one step in ten": krons(1 / CYCLE),
    }
    timing.header(
        "One width-128 transformer layer's matrices",
        "method",
        "package",
        "PyTorch, ms",
        "gradx, ms",
        "speed-up",
    )
    for method, (tx, peers) in cases.items():
        times = timing.interleaved({"gradx": matrix.Run(gradx, tx, shapes, CYCLE), **peers}, rounds=5)
        for peer in sorted(peers, key=lambda peer: statistics.median(times[peer])):
            steps = [timing.milliseconds([time / CYCLE for time in times[name]]) for name in (peer, "gradx")]
            timing.row(method, peer, *steps, timing.ratio(times[peer], times["gradx"]))


def main():
    fused()
    matrix_methods()


if __name__ == "__main__":
    main()

"""Optimizers that treat weight matrices as matrices, and send every other leaf to AdamW.

`matrices` chooses the leaves, and `matrix_shapes` shows the choice. `weight_decay` is for the matrices, and
arguments that start with `adam_` are for the rest. Unless `adam_learning_rate` is given, all share one rate.
"""

from typing import Any

from gradx import rules
from gradx.core import Stage, chain, named
from gradx.core.ranges import BELOW_ONE
from gradx.core.types import MaskOrFn, ScalarOrSchedule
from gradx.modern.adaptive import scale_by_mars
from gradx.modern.kron_rule import fading_fits, scale_by_kron
from gradx.modern.orthogonal import STANDARD, muon_momentum, orthogonalize, scale_by_neuron_rms
from gradx.modern.shampoo_rule import scale_by_shampoo
from gradx.modern.soap_rule import scale_by_soap
from gradx.modern.views import Matrices, WholeLeaves
from gradx.optimizers.pieces import decayed, rate
from gradx.wrappers.masking import masked


def _adam(b1: Any, b2: Any, eps: Any = 1e-8, eps_root: Any = 0.0, **options: Any) -> Stage:
    values = {"b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root}
    return rules.scale_by_adam(**{name: named(f"adam_{name}", x) for name, x in values.items()}, **options)


def _with_adamw(
    matrices: MaskOrFn,
    direction: Stage,
    decay: Stage,
    learning_rate: ScalarOrSchedule,
    adam: Stage,
    adam_weight_decay: ScalarOrSchedule,
    adam_learning_rate: ScalarOrSchedule | None,
) -> Stage:
    """One flat chain, with both directions before any decay, as `cautious` needs."""
    chosen = Matrices.of(matrices)

    def split(ours: Stage, adams: Stage) -> Stage:
        return chain(masked(ours, chosen), masked(adams, ~chosen))

    step = rate(learning_rate)
    if adam_learning_rate is not None:
        step = split(step, rate(named("adam_learning_rate", adam_learning_rate)))
    return chain(
        split(direction, adam), split(decay, decayed(adam_weight_decay, name="adam_weight_decay")), step
    )


def muon(
    learning_rate: ScalarOrSchedule,
    ns_coeffs: Any = STANDARD,
    ns_steps: int = 5,
    beta: ScalarOrSchedule = 0.95,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: ScalarOrSchedule = 0.9,
    adam_b2: ScalarOrSchedule = 0.999,
    adam_eps_root: ScalarOrSchedule = 0.0,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: MaskOrFn = None,
    consistent_rms: ScalarOrSchedule | None = None,
    matrices: MaskOrFn = None,
) -> Stage:
    """Muon: momentum of decay `beta`, made nearly orthogonal. See `orthogonalize` for its arguments.

    As in Optax, it takes every leaf with two axes, embeddings too, and no others. For a whole model, prefer
    `matrices="hidden"` and `consistent_rms=0.2`, with which AdamW's rate suits every leaf.
    `muon_weight_dimension_numbers` is Optax's name for `matrices`. `eps` also sets "adam_eps".
    """
    given = [choice for choice in (matrices, muon_weight_dimension_numbers) if choice is not None]
    if len(given) == 2:
        raise ValueError("muon got both matrices and muon_weight_dimension_numbers. Pass only one.")
    matrices = given[0] if given else "2d"
    options = {"consistent_rms": consistent_rms, "preconditioning": preconditioning, "adaptive": adaptive}
    direction = chain(
        muon_momentum(named("beta", beta), mu_dtype=mu_dtype, nesterov=nesterov),
        orthogonalize(ns_coeffs, ns_steps, eps, matrices=matrices, **options),  # type: ignore[arg-type]
    )
    adam = _adam(adam_b1, adam_b2, eps, adam_eps_root, mu_dtype=mu_dtype, nesterov=nesterov)
    decay = decayed(weight_decay, weight_decay_mask)
    return _with_adamw(matrices, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)


def normuon(
    learning_rate: ScalarOrSchedule,
    beta: ScalarOrSchedule = 0.95,
    b2: ScalarOrSchedule = 0.95,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = None,
    *,
    nesterov: bool = True,
    ns_coeffs: Any = STANDARD,
    ns_steps: int = 5,
    consistent_rms: ScalarOrSchedule | None = 0.2,
    matrices: MaskOrFn = "hidden",
    adam_b1: ScalarOrSchedule = 0.9,
    adam_b2: ScalarOrSchedule = 0.95,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
) -> Stage:
    """Muon with even steps for all neurons, at AdamW's rate: see `scale_by_neuron_rms`.

    The decays and each `eps` are the authors' defaults. Their code scales steps as `consistent_rms=None` does, and
    then needs two rates: 0.02, and 3e-4 for Adam.
    """
    direction = chain(
        rules.trace(named("beta", beta, BELOW_ONE), nesterov),
        orthogonalize(ns_coeffs, ns_steps, consistent_rms=consistent_rms, matrices=matrices),
        scale_by_neuron_rms(b2, named("neuron_eps", 1e-10), matrices),
    )
    decay, adam = decayed(weight_decay, weight_decay_mask), _adam(adam_b1, adam_b2, 1e-10)
    return _with_adamw(matrices, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)


def soap(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.95,
    b2: ScalarOrSchedule = 0.95,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.01,
    weight_decay_mask: MaskOrFn = None,
    *,
    shampoo_beta: ScalarOrSchedule | None = None,
    precondition_every: ScalarOrSchedule = 10,
    max_dim: int = 10_000,
    matrices: MaskOrFn = "all",
    adam_b1: ScalarOrSchedule = 0.95,
    adam_b2: ScalarOrSchedule = 0.95,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
) -> Stage:
    """SOAP, which is AdamW in a rotated basis: see `scale_by_soap`. Start from a rate of 3e-3."""
    direction = scale_by_soap(
        b1,
        b2,
        eps,
        shampoo_beta=shampoo_beta,
        precondition_every=precondition_every,
        max_dim=max_dim,
        matrices=matrices,
    )
    decay, adam = decayed(weight_decay, weight_decay_mask), _adam(adam_b1, adam_b2)
    return _with_adamw(matrices, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)


def shampoo(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = None,
    *,
    graft: str | None = "adam",
    shampoo_beta: ScalarOrSchedule | None = None,
    precondition_every: ScalarOrSchedule = 10,
    matrix_eps: ScalarOrSchedule = 1e-6,
    block_size: int = 1024,
    matrices: MaskOrFn = "all",
    adam_b1: ScalarOrSchedule = 0.9,
    adam_b2: ScalarOrSchedule = 0.999,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
) -> Stage:
    """Shampoo's direction at Adam's step length, so AdamW's settings carry over: see `scale_by_shampoo`."""
    direction = scale_by_shampoo(
        b1,
        b2,
        eps,
        graft=graft,
        shampoo_beta=shampoo_beta,
        precondition_every=precondition_every,
        matrix_eps=matrix_eps,
        block_size=block_size,
        matrices=matrices,
    )
    decay, adam = decayed(weight_decay, weight_decay_mask), _adam(adam_b1, adam_b2)
    return _with_adamw(matrices, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)


def kron(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = None,
    *,
    precond_lr: ScalarOrSchedule = 0.1,
    fit_share: ScalarOrSchedule | None = None,
    max_dim: int = 8192,
    key: Any = 0,
    matrices: MaskOrFn = "all",
    adam_b1: ScalarOrSchedule = 0.9,
    adam_b2: ScalarOrSchedule = 0.999,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
) -> Stage:
    """PSGD Kron, which whitens momentum: see `scale_by_kron`. Start from a third of AdamW's rate."""
    share = fading_fits() if fit_share is None else fit_share
    direction = chain(
        rules.ema(named("b1", b1)),
        scale_by_kron(precond_lr, fit_share=share, max_dim=max_dim, key=key, matrices=matrices),
    )
    decay, adam = decayed(weight_decay, weight_decay_mask), _adam(adam_b1, adam_b2)
    return _with_adamw(matrices, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)


def mars(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.95,
    b2: ScalarOrSchedule = 0.99,
    gamma: ScalarOrSchedule = 0.025,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = None,
    *,
    matrices: MaskOrFn = "all",
    adam_b1: ScalarOrSchedule = 0.9,
    adam_b2: ScalarOrSchedule = 0.95,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
) -> Stage:
    """AdamW with less variance on the matrices: see `scale_by_mars`. Start from a rate of 3e-3.

    The authors' code is `matrices="2d", adam_weight_decay=0.1`. Those are not the defaults, since a scanned model's
    matrices have three axes and its biases two, and `weight_decay=0` should decay nothing.
    """
    direction = scale_by_mars(b1, b2, gamma, eps)
    decay, adam = decayed(weight_decay, weight_decay_mask), _adam(adam_b1, adam_b2)
    chosen = WholeLeaves.of(matrices)
    return _with_adamw(chosen, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)

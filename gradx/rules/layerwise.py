"""Rules that scale a whole leaf, or the whole tree, by a norm."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import norms
from gradx.core.context import Context
from gradx.core.factors import LeafScale, TreeScale
from gradx.core.module import decay, hyper
from gradx.core.numerics import abs_square, below_overflow, divide, ema, largest_squarable, saturate, sqrt
from gradx.core.precision import slot_like, storage_dtype
from gradx.core.ranges import ANY, LIMIT, UNIT, check_choice
from gradx.core.roles import Role
from gradx.core.rule import At, PerLeaf
from gradx.core.sharding import Axes
from gradx.core.traits import DIAGONAL
from gradx.core.types import Array, Hyper


class scale_by_trust_ratio(LeafScale):
    """Give each leaf's update the norm of its param, times `trust_coefficient` (You et al., 2017).

    If either norm is zero, the update passes unchanged.

    Args:
        min_norm: A floor on both norms, which keeps a leaf near zero from stalling.
        trust_coefficient: The update's norm as a share of the param's: 1 in `lamb`, and 0.001 in `lars`.
        eps: Added to the update's norm, so that updates much smaller than this stay small.
    """

    min_norm: Hyper = hyper(default=0.0)
    trust_coefficient: Hyper = hyper(default=1.0)
    eps: Hyper = hyper(default=0.0)

    reads_params = True

    def factor(self, grad: Array, param: Array, across: Axes) -> Array:
        size, length = (jnp.maximum(norms.norm(x, across=across), self.min_norm) for x in (param, grad))
        ratio = below_overflow(divide(self.trust_coefficient * size, length + self.eps))
        return jnp.where((size == 0) | (length == 0), 1, ratio)


class scale_by_param_block_norm(LeafScale):
    """Multiply each leaf's update by its param's norm, or by `min_scale` if that is larger.

    Args:
        min_scale: The least factor, which lets a leaf that starts at zero move.
    """

    min_scale: Hyper = hyper(default=1e-3)

    reads_params = True
    traits = DIAGONAL.but(handles_shards=True, reads_updates=False)

    def factor(self, grad: Array, param: Array, across: Axes) -> Array:
        return jnp.maximum(norms.norm(param, across=across), self.min_scale)


class scale_by_param_block_rms(scale_by_param_block_norm):
    """Multiply each leaf's update by its param's root mean square, or by `min_scale` if that is larger.

    Args:
        min_scale: The least factor, which lets a leaf that starts at zero move.
    """

    def factor(self, grad: Array, param: Array, across: Axes) -> Array:
        return jnp.maximum(norms.rms(param, across), self.min_scale)  # type: ignore[arg-type]


class ScaleByNovogradState(NamedTuple):
    mu: Any
    nu: Any


class scale_by_novograd(PerLeaf):
    """NovoGrad: momentum over gradients divided by a moving average of their leaf's norm (Ginsburg et al., 2019).

    Args:
        b1: How much of the velocity survives a step. At the usual 0.9, steady gradients go 10 times as far.
        b2: How much of `nu` survives a step. A leaf's norm is steady, so this can be far below Adam's.
        eps: Leaves whose gradient's norm is well below this get shorter steps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        weight_decay: This times the param joins the normalised gradient, ahead of the momentum. Try 1e-3.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
    """

    b1: Hyper = hyper(default=0.9, within=UNIT)
    b2: Hyper = decay(default=0.25, within=UNIT)
    eps: Hyper = hyper(default=1e-8)
    eps_root: Hyper = hyper(default=0.0)
    weight_decay: Hyper = hyper(default=0.0)
    mu_dtype: Any = None

    reads_params = True
    traits = DIAGONAL.but(replayable=True)

    def validate(self) -> None:
        self.assign(mu_dtype=storage_dtype(self.mu_dtype))

    def slot_axes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"nu": ()}

    def init_slots(self, param: Array) -> ScaleByNovogradState:
        return ScaleByNovogradState(
            slot_like(param, self.mu_dtype), jnp.zeros((), jnp.finfo(param.dtype).dtype)
        )

    def advance(self, grad: Array, slots: ScaleByNovogradState, at: At) -> ScaleByNovogradState:
        square = jnp.minimum(jnp.sum(abs_square(grad)), largest_squarable(grad.dtype) ** 2)
        nu = jnp.where(at.step == 1, square, ema(slots.nu, square, self.b2))
        scale = divide(1.0, sqrt(nu + self.eps_root) + self.eps)
        direction = saturate(grad) * scale + self.weight_decay * at.param
        return ScaleByNovogradState(self.b1 * slots.mu + direction, nu)

    def emit(self, grad: Array, slots: ScaleByNovogradState, at: At) -> Array:
        return slots.mu


class normalize_by_update_norm(TreeScale):
    """Scale all updates together to the global norm `scale_factor`, with `eps` added to their own.

    Args:
        scale_factor: The norm of the result. A negative one turns gradients into descent steps.
        eps: Updates whose norm is well below this stay short, and are not blown up.
    """

    scale_factor: Hyper = hyper(default=1.0, within=ANY)
    eps: Hyper = hyper(default=1e-6)

    def factor(self, norm: Array, ctx: Context) -> Array:
        return divide(self.scale_factor, norm + self.eps)


class scale_by_polyak(TreeScale):
    """Scale by Polyak's step, `(value - f_min) / (‖grad‖² + eps)`, up to a limit (Loizou et al., 2021).

    Pass the loss as `update(..., value=loss)`. The sign is kept: `polyak_sgd` is the whole optimizer.

    Args:
        f_min: The lowest loss that can be reached: 0 for a model that can fit its data exactly.
        max_learning_rate: The cap on Polyak's ratio, which matters where the gradient is small and the loss
            is not.
        eps: Shortens the step where the squared norm of the gradient is below it.
        variant: With "sps", a loss below `f_min` gives a step uphill. With "sps+" it gives no step.
    """

    f_min: Hyper = hyper(default=0.0, within=ANY)
    max_learning_rate: Hyper = hyper(default=1.0, within=LIMIT)
    eps: Hyper = hyper(default=0.0)
    variant: str = "sps"

    keywords = ("value",)

    def validate(self) -> None:
        check_choice(self.variant, ("sps", "sps+"), "scale_by_polyak: variant")

    def factor(self, norm: Array, ctx: Context) -> Array:
        gap = jnp.asarray(ctx.keyword("value", self.title), norm.dtype) - self.f_min
        gap = jnp.maximum(gap, 0) if self.variant == "sps+" else gap
        unit = jnp.maximum(
            norm, sqrt(self.eps)
        )  # Squares are taken in this unit, so that they stay in range.
        ratio = divide(divide(gap, unit), divide(norm, unit) * norm + divide(self.eps, unit))
        return jnp.minimum(ratio, self.max_learning_rate)


class polyak_step(scale_by_polyak):
    """`scale_by_polyak` of `-scaling * grad`, as one factor, so that the scaled tree is never written out."""

    scaling: Hyper = hyper(default=1.0)

    def role(self) -> Role:
        return Role.SETS_STEP

    def factor(self, norm: Array, ctx: Context) -> Array:
        return -self.scaling * super().factor(self.scaling * norm, ctx)

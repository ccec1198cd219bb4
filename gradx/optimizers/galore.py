"""GaLore: another optimizer, run on a few leading directions of each matrix's gradient."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import GradientTransformation, Stage, chain, lapack, precision, xla
from gradx.core.context import Context, each, overlay
from gradx.core.grouping import LARGE
from gradx.core.module import child, hyper
from gradx.core.numerics import underivable
from gradx.core.ranges import ANY, COUNT, check_size
from gradx.core.roles import Role
from gradx.core.sharding import gathered, placed_like
from gradx.core.traits import MIXING
from gradx.core.types import Array, Hyper, Leaves, MaskOrFn, ScalarOrSchedule
from gradx.core.views import Matrices, View
from gradx.optimizers.common_stages import decayed, rate
from gradx.rules import scale_by_adam
from gradx.wrappers import Wrapper


class GaLoreState(NamedTuple):
    base_optimizer_state: Any
    projector: Any

    def pending(self) -> tuple[()]:
        return ()  # An accumulator inside sums projections, which are not shaped like the params.


class scale_by_galore(Wrapper):
    """GaLore: run `base_optimizer` on a low-rank projection of each matrix's gradient (Zhao et al., 2024).

    Other leaves go through it whole. `galore` gives the equations. It cannot be differentiated.

    Args:
        rank: The number of directions kept for each matrix, if it has as many.
        update_proj_gap: The steps between choices of those directions, each a singular value decomposition.
        scale: Multiplies the matrices' results, and not those of other leaves.
        base_optimizer: A transformation that does not read the params, by default `scale_by_adam()`.
        weight_dimension_numbers: The leaves to project, as in `matrix_shapes`. The default is "2d".
    """

    rank: int = 128
    update_proj_gap: Hyper = hyper(default=200, within=COUNT, whole=True)
    scale: Hyper = hyper(default=1.0, within=ANY)
    base_optimizer: Any = child(default=None)
    weight_dimension_numbers: Any = None

    traits = MIXING

    def validate(self) -> None:
        check_size(self.rank, "galore: rank")
        base, chosen = self.base_optimizer, self.weight_dimension_numbers
        self.assign(
            base_optimizer=scale_by_adam() if base is None else base,
            weight_dimension_numbers=Matrices.of("2d" if chosen is None else chosen),
        )
        super().validate()
        if readers := [stage.title for stage in self.wrapped.descendants() if stage.reads_params]:
            raise ValueError(
                f"galore: base_optimizer sees only projected gradients, but its {readers[0]} reads the params. "
                "Pass a rule such as scale_by_adam(), and use galore's own weight_decay."
            )

    def _views(self, ctx: Context) -> list[Any]:
        return self.weight_dimension_numbers.views(ctx.only([x is not None and x.ndim > 1 for x in ctx.like]))

    def _low_rank(self, ctx: Context, views: list[Any], bases: Leaves) -> Context:
        """The context in which each matrix is as small as its projection."""
        like = overlay(each(lambda *leaf: jnp.zeros_like(_down(*leaf)), ctx.like, views, bases), ctx.like)
        return ctx.but(like=like, has_params=False)

    def start(self, ctx: Context) -> GaLoreState:
        views = self._views(ctx)
        bases = each(functools.partial(_first_basis, self.rank), views, ctx.like)
        state = self.wrapped.start(self._low_rank(ctx, views, bases))
        return GaLoreState(state, ctx.layout.slot(bases, [()] * len(bases)))

    def step(self, updates: Leaves, slots: GaLoreState, ctx: Context) -> tuple[Leaves, GaLoreState]:
        views, old = self._views(ctx), ctx.layout.read(slots.projector)
        ctx.require_slots(old, each(lambda grad, _: grad, updates, views), "galore")
        rule = self.at(ctx.count)
        projector = xla.cond(
            ctx.count % jnp.asarray(rule.update_proj_gap, jnp.int32) == 0,
            lambda: ctx.advanced(slots.projector, _in_turn(_next_basis, updates, views, old)),
            lambda: slots.projector,
        )
        bases = each(gathered, ctx.layout.read(projector))
        small = overlay(each(_down, updates, views, bases), updates)
        small, state = self.wrapped.step(small, slots.base_optimizer_state, self._low_rank(ctx, views, bases))
        whole = each(
            placed_like, _in_turn(lambda *leaf: _up(*leaf, rule.scale), small, views, bases), ctx.like
        )
        return overlay(whole, small), GaLoreState(state, ctx.layout.write(projector, bases))


def _in_turn(function: Callable[..., Array], *inputs: Leaves) -> Leaves:
    """`each`, one large matrix after another. A CPU would otherwise hold every matrix's result at once."""
    earlier = None

    def run(x: Array, view: View, *others: Any) -> Array:
        nonlocal earlier
        is_large = math.prod(view.shape) > LARGE
        result = function(xla.after(x, earlier) if is_large and earlier is not None else x, view, *others)
        earlier = xla.opaque(jnp.abs(result[(0,) * result.ndim])) if is_large else earlier
        return result

    return each(run, *inputs)


def _longer_side(view: View) -> int:
    return 1 if view.shape[1] >= view.shape[2] else 2


def _first_basis(rank: int, view: View, param: Array) -> Array:
    """The first few axes, which serve a leaf until it has a gradient at a step that chooses others."""
    count, *sides = view.shape
    zeros = jnp.zeros_like(gathered(jnp.sum(param)), shape=(count, 1, 1))
    return zeros + jnp.eye(max(sides), min(rank, *sides), dtype=param.dtype)


@functools.partial(jax.jit, static_argnums=1)
def _next_basis(grad: Array, view: View, basis: Array) -> Array:
    grad = underivable(gathered(grad), "GaLore's directions have no derivative where singular values repeat.")
    # LAPACK may never return from an infinity. It still shows, in the projection.
    finite = view.matrices(jnp.where(jnp.isfinite(grad), grad, 0))
    return lapack.leading_vectors(finite, basis.shape[2])


@functools.partial(jax.jit, static_argnums=1)
def _down(grad: Array, view: View, basis: Array) -> Array:
    grad = view.matrices(placed_like(grad, None))
    small = jnp.matmul(basis.conj().mT, grad) if _longer_side(view) == 1 else jnp.matmul(grad, basis)
    return gathered(small[0] if len(small) == 1 else small)


@functools.partial(jax.jit, static_argnums=1)
def _up(small: Array, view: View, basis: Array, scale: Any) -> Array:
    small = precision.cast(scale, small.real.dtype) * gathered(small)
    whole = jnp.matmul(basis, small) if _longer_side(view) == 1 else jnp.matmul(small, basis.conj().mT)
    return view.restore(whole)


def galore(
    learning_rate: ScalarOrSchedule,
    rank: int = 128,
    update_proj_gap: ScalarOrSchedule = 200,
    scale: ScalarOrSchedule = 1.0,
    base_optimizer: GradientTransformation | None = None,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn = None,
    weight_dimension_numbers: MaskOrFn = None,
) -> Stage:
    """GaLore: AdamW on a low-rank projection of each matrix's gradient, to keep less state (Zhao et al., 2024).

        P ← the first `rank` singular vectors of g, at the first step and every `update_proj_gap` after it
        θ ← θ − learning_rate · (scale · P · adam(Pᵀ g) + weight_decay · θ)

    P lies along the matrix's longer side, as in Optax; the paper takes the shorter, which needs more state. Other
    leaves get AdamW. Adam's moments are kept when P changes, and the signs of its columns differ by platform, so
    runs on a CPU and a GPU part ways from then on. It cannot be differentiated.

    Start from a rate of 1e-3. It keeps 3 bytes a parameter for a square matrix of side 512, 4 · rank · (m + 2n) in
    all for one of n × m with n ≤ m, and 8 for each parameter of other leaves.

    Args:
        learning_rate: About how far a steady gradient moves each entry of the projection in a step.
        rank: The number of directions kept for each matrix, if it has as many.
        update_proj_gap: The steps between choices of P, each a singular value decomposition.
        scale: Multiplies the matrices' steps alone. The paper uses 0.25, with a rate of 1e-2.
        base_optimizer: What takes Adam's place: a rule with no rate, which does not read the params.
        weight_decay: Each step takes `learning_rate * weight_decay` of a param away. Try 0.01 to 0.1.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params to
            one.
        weight_dimension_numbers: The leaves to project, as in `matrix_shapes`. The default is "2d", which takes
            embeddings too; the paper's choice is "hidden".
    """
    direction = scale_by_galore(rank, update_proj_gap, scale, base_optimizer, weight_dimension_numbers)
    if any(stage.role() is Role.SETS_STEP for stage in direction.wrapped.descendants()):
        raise ValueError(
            "galore: base_optimizer turns its result downhill, and learning_rate would turn it uphill again. Pass "
            "a rule with no rate, such as scale_by_adam() or trace(0.9), or use scale_by_galore by itself."
        )
    return chain(direction, decayed(weight_decay, mask), rate(learning_rate))

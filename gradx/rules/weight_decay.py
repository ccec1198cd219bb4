"""Pulling params toward zero."""

from collections.abc import Iterator

import jax

from gradx.core.context import Context
from gradx.core.module import hyper
from gradx.core.pipeline import Part
from gradx.core.ranges import ANY
from gradx.core.roles import Role
from gradx.core.rule import At, Elementwise
from gradx.core.selectors import Mask
from gradx.core.traits import LINEAR
from gradx.core.types import Array, Hyper, Leaves, MaskOrFn


class add_decayed_weights(Elementwise):
    """Add `weight_decay * param` to each update.

    Before an adaptive rule this is L2 regularisation; after it and before the rate, it is decoupled decay.

    Args:
        weight_decay: The strength. As decoupled decay, try 0.01 to 0.1; as an L2 penalty, about 1e-4.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params
            to one. Biases and the scales of norms are usually left out.
    """

    weight_decay: Hyper = hyper(default=0.0, within=ANY)
    mask: MaskOrFn = None

    reads_params = True
    traits = LINEAR

    def validate(self) -> None:
        if self.mask is not None:
            self.assign(mask=Mask.of(self.mask))

    def parts(self) -> Iterator[Part]:
        yield Part(self, () if self.mask is None else (Mask.of(self.mask),))

    def step(self, updates: Leaves, slots: None, ctx: Context) -> tuple[Leaves, None]:
        if isinstance(self.weight_decay, float) and self.weight_decay == 0:
            return updates, None  # The same result without reading the params.
        # The pipeline has applied the mask. Left in, a function would keep leaves from sharing a trace.
        return Elementwise.step(self.unchecked(mask=None), updates, slots, ctx)

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        return grad + self.weight_decay * at.param


class scale_by_fromage_rate(Elementwise):
    """Step by minus the rate, then shrink the params by 1 / √(1 + rate²) so that their norm cannot grow."""

    learning_rate: Hyper = hyper()

    reads_params = True

    def role(self) -> Role:
        return Role.SETS_STEP

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        square = self.learning_rate**2
        shrink = jax.lax.rsqrt(1 + square)
        loss = square * shrink**2 / (1 + shrink)  # 1 - shrink, which would cancel at small rates.
        return -(self.learning_rate * shrink) * grad - loss * at.param

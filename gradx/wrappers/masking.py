"""Confining a transformation to some leaves, and holding others still."""

import dataclasses
from collections.abc import Iterator

from gradx.core.context import Context
from gradx.core.foreign import as_stage
from gradx.core.module import child
from gradx.core.pair import GradientTransformation
from gradx.core.pipeline import Part
from gradx.core.roles import Role
from gradx.core.selectors import Mask, all_but
from gradx.core.stage import Stage
from gradx.core.traits import LINEAR
from gradx.core.types import Leaves, MaskOrFn
from gradx.rules.scaling import set_to_zero


def confined(stage: Stage, mask: Mask) -> Iterator[Part]:
    """The parts of `stage`, each acting only on the leaves that `mask` chooses."""
    return (part._replace(masks=(mask, *part.masks)) for part in stage.parts())


class masked(Stage):
    """Apply `inner` to the leaves that `mask` chooses, and pass the other updates on unchanged.

    This does not freeze the others: see `frozen`.

    Args:
        inner: The transformation. It sees, and keeps state for, only the chosen leaves.
        mask: Path globs, a tree of bools or a prefix of one, or a function from the params to such a tree.
        mask_compatible_extra_args: Whether to mask extra keywords of `update` that are shaped like the
            params.
    """

    inner: Stage = child()
    mask: MaskOrFn
    _: dataclasses.KW_ONLY
    mask_compatible_extra_args: bool = False

    def validate(self) -> None:
        mask = dataclasses.replace(Mask.of(self.mask), covers_extra=self.mask_compatible_extra_args)
        self.assign(inner=as_stage(self.inner), mask=mask)

    def parts(self) -> Iterator[Part]:
        return confined(self.inner, Mask.of(self.mask))


class _hold_still(Stage):
    traits = LINEAR

    def role(self) -> Role:
        return Role.HOLDS_STILL

    def step(self, updates: Leaves, slots: None, ctx: Context) -> tuple[Leaves, None]:
        return [None] * len(updates), None


class frozen(Stage):
    """Run `tx` on all leaves but those that `selector` chooses.

    Those keep every bit, get no state and count toward no norm.

    Args:
        tx: The whole optimizer, so that its weight decay and clipping leave those leaves out too.
        selector: The leaves to hold still: path globs, a tree of bools, or a function from the params to one.
    """

    tx: Stage = child()
    selector: MaskOrFn

    def validate(self) -> None:
        self.assign(tx=as_stage(self.tx), selector=Mask.of(self.selector))

    def parts(self) -> Iterator[Part]:
        held = Mask.of(self.selector)
        yield from confined(self.tx, ~held)
        yield Part(_hold_still(), (held,))


def train_only(tx: GradientTransformation, selector: MaskOrFn) -> Stage:
    """Run `tx` on the leaves that `selector` chooses. The rest keep every bit and get no state, as under `frozen`.

    For LoRA, write `train_only(tx, nnx.LoRAParam)` or `train_only(tx, "*lora*")`.

    Args:
        tx: The whole optimizer, so that its weight decay and clipping leave the rest out too.
        selector: The leaves to train: path globs, an NNX filter, a tree of bools, or a function from the params to
            one.
    """
    return frozen(as_stage(tx), all_but(selector))


def selective_transform(optimizer: GradientTransformation, *, freeze_mask: MaskOrFn) -> Stage:
    """`frozen(optimizer, freeze_mask)`: train some leaves, while the rest keep every bit and get no state.

    Args:
        optimizer: The whole optimizer, so that its weight decay and clipping leave the rest out too.
        freeze_mask: The leaves to hold still: path globs, a tree of bools, or a function from the params to
            one.
    """
    return frozen(as_stage(optimizer), freeze_mask)


def freeze(mask: MaskOrFn) -> Stage:
    """Zero the updates that `mask` chooses. A later stage, such as weight decay, can still move those leaves.

    Args:
        mask: Path globs, a tree of bools, or a function from the params to one. To hold those leaves still
            for certain, and keep no state for them, use `frozen`.
    """
    return masked(set_to_zero(), mask)

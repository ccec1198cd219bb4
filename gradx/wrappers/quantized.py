"""Keeping the slots of elementwise rules as small integers, where that leaves their steps accurate."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gradx.core import GradientTransformation, Stage, as_stage, precision, xla
from gradx.core.context import Context, each
from gradx.core.layout import Layout
from gradx.core.module import child
from gradx.core.ranges import check_choice
from gradx.core.rule import Elementwise
from gradx.core.traits import ISOTROPIC, Traits
from gradx.core.types import Array, Leaves
from gradx.wrappers.base import swapped
from gradx.wrappers.codes import Plan, Slots, decode_slots, encode, encode_slots

_ADAM = Plan(("nu", "nu_max"), "mu")
_LINEAR = "trace", "ema", "muon_momentum", "look_ahead", "apply_every", "scale_by_optimistic_gradient"
# The fewest bits that keep each of gradx's rules accurate, and how. The nearest base class counts.
_RULES: dict[str, tuple[int | None, Plan]] = {
    **dict.fromkeys(_LINEAR, (8, Plan())),
    "Moments": (8, _ADAM),
    "scale_by_adamax": (8, _ADAM._replace(power=1)),
    "scale_by_adopt": (8, _ADAM._replace(power=0)),
    "scale_by_adan": (8, Plan(("n",), "m")),
    "scale_by_rss": (8, Plan(("sum_of_squares",))),
    "scale_by_rms": (8, Plan(("nu",))),
    "scale_by_rprop": (8, Plan(("step_sizes",), "prev_updates", power=1)),
    # These forget too slowly to shed their rounding errors.
    "scale_by_adadelta": (16, Plan(("e_g", "e_x"))),
    "scale_by_ademamix": (16, Plan(("nu",), "m1")),
    "scale_by_amsgrad": (16, _ADAM),
    # The smallest momentum of a block takes as long a step as the largest.
    "scale_by_lion": (16, Plan()),
    # These divide by a difference, which under a steady gradient is mostly rounding error.
    "scale_by_belief": (16, _ADAM),
    "scale_by_stddev": (None, Plan()),
    "Elementwise": (None, Plan()),
}


def _needs(rule: Elementwise) -> tuple[int | None, Plan]:
    """The rule's row of `_RULES`. Someone else's subclass may do anything with the slots that it inherits."""
    if not type(rule).__module__.startswith("gradx."):
        return _RULES["Elementwise"]
    if getattr(rule, "amsgrad", False):  # An option of PyTorch's and Keras's Adam.
        return _RULES["scale_by_amsgrad"]
    return next(_RULES[base.__name__] for base in type(rule).__mro__ if base.__name__ in _RULES)


class QuantizedState(NamedTuple):
    codes: Any
    """The rule's own slots. Those that have scales hold integers."""
    scales: Any


class _Quantized(Stage):
    rule: Elementwise = child()
    bits: int

    title = "quantized"

    @property
    def traits(self) -> Traits:
        return ISOTROPIC.but(key=f"quantized_{self.rule.name}")

    @property
    def _dtype(self) -> Any:
        return jnp.dtype(f"int{self.bits}")

    def _own(self, slots: Any) -> list[str]:
        return [field for field in slots._fields if field not in self.rule.shared]

    def _first_row(self, param: Array, ctx: Context) -> tuple[Slots, Slots]:
        # Leaf by leaf, so that the float32 state never exists all at once.
        slots = self.rule.start(ctx.but(layout=Layout(param), like=[param]))
        own = {field: slot for field in self._own(slots) if (slot := getattr(slots, field)) is not None}
        real = {field: x for field, x in own.items() if x.size and jnp.issubdtype(x.dtype, jnp.floating)}
        pairs = {field: encode(x, x, np.uint32(0), self._dtype) for field, x in real.items()}
        return own | {f: pair[0] for f, pair in pairs.items()}, {f: pair[1] for f, pair in pairs.items()}

    def start(self, ctx: Context) -> QuantizedState:
        empty = self.rule.start(ctx.only([False] * len(ctx.like)))
        rows = each(lambda param: self._first_row(param, ctx), ctx.like)
        codes, scales = (
            {f: ctx.layout.slot([row and row[half].get(f) for row in rows], axes) for f in self._own(empty)}
            for half, axes in enumerate([None, [()] * len(rows)])
        )
        return QuantizedState(empty._replace(**codes), type(empty)(**dict.fromkeys(empty._fields) | scales))

    def _rows(self, tree: Any, ctx: Context) -> list[Slots]:
        own = {field: ctx.layout.read(getattr(tree, field)) for field in self._own(tree)}
        return [
            {f: x[index] for f, x in own.items() if x[index] is not None} for index in range(len(ctx.like))
        ]

    def _decoded(self, slots: QuantizedState, ctx: Context) -> Any:
        """The rule's slots as floats."""
        rows, scales = (self._rows(tree, ctx) for tree in slots)
        for row, scale, like in zip(rows, scales, ctx.like, strict=True):
            if scale and like is not None:
                values = decode_slots({field: row[field] for field in scale}, scale, _needs(self.rule)[1])
                row |= {f: precision.cast(x, jnp.finfo(like.dtype).dtype) for f, x in values.items()}
        return slots.codes._replace(
            **{f: ctx.layout.bare([row.get(f) for row in rows]) for f in self._own(slots.codes)}
        )

    def report(self, params: Leaves, slots: QuantizedState, ctx: Context) -> Leaves:
        is_plain = type(self.rule).report is Stage.report
        return params if is_plain else self.rule.report(params, self._decoded(slots, ctx), ctx)

    def step(self, updates: Leaves, slots: QuantizedState, ctx: Context) -> tuple[Leaves, QuantizedState]:
        fields, scales, plan = self._own(slots.codes), self._rows(slots.scales, ctx), _needs(self.rule)[1]

        def write(tree: Any, rows: list[Slots]) -> dict[str, Any]:
            return {f: ctx.layout.write(getattr(tree, f), [row.get(f) for row in rows]) for f in fields}

        def advance(slots: QuantizedState) -> tuple[Leaves, Any]:
            return self.rule.step(updates, self._decoded(slots, ctx), ctx)

        results, new = advance(slots)
        twins = self._rows(xla.recomputed(new, lambda slots: advance(slots)[1], slots), ctx)
        rows = [
            {} if update is None else row for update, row in zip(updates, self._rows(new, ctx), strict=True)
        ]
        clock = jnp.asarray(ctx.count).astype(jnp.uint32) * np.uint32(0x9E3779B1)
        # The same for every leaf, so that leaves of one shape share their kernels.
        seeds = {field: clock + np.uint32(salt * 0x27D4EB2F % 2**32) for salt, field in enumerate(fields)}
        for index, row in enumerate(rows):
            values, twin = ({f: source[f] for f in scales[index] if row} for source in (row, twins[index]))
            codes, scales[index] = (
                encode_slots(values, twin, seeds, plan, self._dtype) if values else ({}, {})
            )
            row |= codes
        return results, QuantizedState(
            new._replace(**write(slots.codes, rows)), slots.scales._replace(**write(slots.scales, scales))
        )


def quantized(tx: GradientTransformation, bits: int = 8, *, strict: bool = True) -> Stage:
    """`tx`, with the slots of each elementwise rule kept in `bits` bits, 8 or 16, plus one more for scales.

    AdamW's state falls from 8 bytes for each parameter to 2.25. Each step is computed in float32, from the
    fresh moments. Other state stays as it is: matrix factors, copies of the weights, and complex slots. The
    result cannot be differentiated.

    A rule that so few bits would lead astray is refused. Adadelta, AdaBelief, AdEMAMix, AMSGrad and Lion need 16.
    Centred RMSProp and rules of your own are taken only with `strict=False`, which promises no accuracy.

    Args:
        tx: A gradx optimizer with at least one elementwise rule that keeps slots.
        bits: The width of a code, 8 or 16. Each 32 codes share a float32 scale.
        strict: Whether to refuse a rule that this width cannot keep near float32.
    """
    check_choice(bits, (8, 16), "quantized: bits")

    def swap(stage: Any) -> Stage:
        rule = stage.rule if isinstance(stage, _Quantized) else stage
        fewest, _ = _needs(rule)
        if strict and (fewest is None or bits < fewest):
            remedy = f"Pass bits={fewest}" if fewest else "Leave that stage outside quantized"
            raise ValueError(
                f"quantized cannot keep the steps of {rule.title} near float32's in {bits} bits. {remedy}. To "
                "take the risk, or to continue a stored state of this optimizer, pass strict=False."
            )
        return _Quantized(rule, int(bits))

    return swapped(
        as_stage(tx),
        lambda stage: isinstance(stage, _Quantized) or (isinstance(stage, Elementwise) and stage.stateful),
        swap,
        "quantized found no elementwise rule that keeps state, so it would save nothing.",
    )

"""Keeping a rule's slots as small integers, with one float32 scale for each block of 32 entries.

An entry is `±(code * scale)²`. The square spends codes near zero, where most entries lie, and for a second
moment it spaces them evenly in the root that divides the step. A block with no negative entry needs no sign,
so it gets twice the codes, and says so by a negative scale. One format thus suits every slot of every rule.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from gradx.core import GradientTransformation, Stage, as_stage, precision
from gradx.core.context import Context, each, overlay
from gradx.core.layout import Layout
from gradx.core.module import child
from gradx.core.numerics import divide
from gradx.core.ranges import check_choice
from gradx.core.rule import Elementwise
from gradx.core.stage import Nested
from gradx.core.types import Array, Leaves
from gradx.modern.rewriting import swapped
from gradx.modern.sharding import resharded
from gradx.modern.underivable import underivable

BLOCK = 32


def _in_rows(shape: tuple[int, ...]) -> tuple[int, ...]:
    """`shape`, with its last axes merged until a short block at the end of each row wastes little.

    Blocks run along those rows. The other axes stay, and so does their sharding.
    """
    *lead, length = shape or (1,)
    while lead and length % BLOCK and length < 8 * BLOCK:
        length *= lead.pop()
    return *lead, length


def _extremes(rows: Array) -> list[Array]:
    """The highest and the lowest entry of each block, or 0 if that lies further out."""
    *lead, length = rows.shape
    full, rest = divmod(length, BLOCK)
    # XLA would write out all of `rows` to pad it, or to reduce it twice.
    pieces = [rows[..., : length - rest].reshape(*lead, full, BLOCK), rows[..., None, length - rest :]]
    found = [
        jax.lax.reduce(
            (piece, piece),
            (np.float32(0), np.float32(0)),
            lambda a, b: (jnp.maximum(a[0], b[0]), jnp.minimum(a[1], b[1])),
            (piece.ndim - 1,),
        )
        for piece in pieces
        if piece.size
    ]
    return [jnp.concatenate(ends, -1) for ends in zip(*found, strict=True)]


def _by_entry(by_block: Array, shape: tuple[int, ...]) -> Array:
    spread = jnp.broadcast_to(by_block[..., None], (*by_block.shape, BLOCK))
    return spread.reshape(*by_block.shape[:-1], -1)[..., : _in_rows(shape)[-1]].reshape(shape)


def _uniform(shape: tuple[int, ...], seed: Array) -> Array:
    """Noise in [0, 1), hashed from each position. Unlike `jax.random`'s, it fuses with what reads it."""
    bits = seed
    for axis in range(len(shape)):
        bits = bits * np.uint32(0x01000193) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    for shift, odd in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finaliser.
        bits = (bits ^ (bits >> shift)) * np.uint32(odd)
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2**-24


def _encode(values: Array, seed: Array, dtype: Any) -> tuple[Array, Array]:
    top = jnp.iinfo(dtype).max
    x = underivable(values, "Quantized slots are integers, and have no derivative.").astype(jnp.float32)
    x = jnp.where(jnp.isfinite(x), x, 0)  # Or one entry would spoil its block, through the scale.
    high, low = _extremes(x.reshape(_in_rows(x.shape)))
    scales = jnp.sqrt(jnp.maximum(high, -low)) * jnp.where(low < 0, np.float32(1 / top), -1 / (2 * top + 1))
    inverse = _by_entry(divide(1.0, scales), x.shape)
    exact = jnp.sqrt(jnp.abs(x)) * jnp.abs(inverse)
    below = jnp.floor(exact)
    # Round at random, with no bias in the decoded value. To the nearest code, a slow decay would never move.
    code = below + ((exact - below) * (exact + below) > _uniform(x.shape, seed) * (2 * below + 1))
    # A positive second moment must not become zero, or the next step would be divided by eps alone.
    unsigned = jnp.clip(code, x > 0, 2 * top + 1) - (top + 1)
    return jnp.where(inverse < 0, unsigned, jnp.sign(x) * jnp.minimum(code, top)).astype(dtype), scales


def _scales_like(values: Array) -> jax.ShapeDtypeStruct:
    """The scales' type. They are split over devices as `values` are, wherever they divide evenly."""
    *lead, length = _in_rows(values.shape)
    shape, sharding = (*lead, -(-length // BLOCK)), jax.typeof(values).sharding
    pieces = np.floor_divide(values.shape, sharding.shard_shape(values.shape))
    names = [
        None if size % count else name
        for size, count, name in zip(shape, pieces, sharding.spec, strict=False)
    ]
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding.update(spec=PartitionSpec(*names)))


@functools.partial(jax.jit, static_argnums=2)
def encode(values: Array, seed: Array, dtype: Any) -> tuple[Array, Array]:
    """Integer codes shaped like `values`, and their blocks' scales. Entries that are not finite become 0."""
    return resharded(functools.partial(_encode, dtype=dtype), (values, _scales_like(values)), values, seed)


@jax.jit
def decode(codes: Array, scales: Array) -> Array:
    """The float32 values that `encode` stood for."""

    def values(codes: Array, scales: Array) -> Array:
        scales = _by_entry(scales, codes.shape)
        offset = jnp.where(scales < 0, np.float32(jnp.iinfo(codes.dtype).max + 1), 0)
        root = (codes.astype(jnp.float32) + offset) * jnp.abs(scales)
        return root * jnp.abs(root)

    return resharded(values, codes, codes, scales)


class QuantizedState(NamedTuple):
    codes: Any
    """The rule's own slots. Those that have scales hold integers."""
    scales: Any


class _Quantized(Stage):
    rule: Elementwise = child()
    bits: int

    @property
    def title(self) -> str:
        return "quantized"

    @property
    def name(self) -> str:
        return f"quantized_{self.rule.name}"

    def nested(self, slots: Any) -> list[Nested]:
        return [Nested(self.rule, None)]

    def marks(self, ctx: Context) -> Any:
        return self.rule.marks(ctx)

    def _own(self, slots: Any) -> list[str]:
        return [field for field in slots._fields if field not in self.rule.shared]

    def _encoded(self, values: Array, count: Any, salt: int) -> tuple[Array, Array]:
        seed = jnp.asarray(count).astype(jnp.uint32) * np.uint32(0x9E3779B1) + np.uint32(
            salt * 0x27D4EB2F % 2**32
        )
        return encode(values, seed, jnp.dtype(f"int{self.bits}"))

    def _first_pairs(self, param: Array, ctx: Context) -> dict[str, tuple[Any, Any]]:
        # Leaf by leaf, so that the float32 state never exists all at once.
        slots = self.rule.start(ctx.but(layout=Layout(param), like=[param]))
        return {
            field: self._encoded(slot, 0, 0)
            if slot is not None and slot.size and jnp.issubdtype(slot.dtype, jnp.floating)
            else (slot, None)
            for field, slot in slots._asdict().items()
        }

    def start(self, ctx: Context) -> QuantizedState:
        empty = self.rule.start(ctx.only([False] * len(ctx.like)))
        rows = each(lambda param: self._first_pairs(param, ctx), ctx.like)
        codes, scales = (
            {f: ctx.layout.slot([row and row[f][half] for row in rows], axes) for f in self._own(empty)}
            for half, axes in enumerate([None, [()] * len(rows)])
        )
        return QuantizedState(empty._replace(**codes), type(empty)(**dict.fromkeys(empty._fields) | scales))

    def step(self, updates: Leaves, slots: QuantizedState, ctx: Context) -> tuple[Leaves, QuantizedState]:
        layout, fields = ctx.layout, self._own(slots.codes)
        old_codes, old_scales = ({f: layout.read(getattr(half, f)) for f in fields} for half in slots)

        def widened(codes: Array, scales: Array, like: Array) -> Array:
            return precision.cast(decode(codes, scales), jnp.finfo(like.dtype).dtype)

        values = {
            f: overlay(each(widened, old_codes[f], old_scales[f], ctx.like), old_codes[f]) for f in fields
        }
        results, new = self.rule.step(
            updates, slots.codes._replace(**{f: layout.bare(values[f]) for f in fields}), ctx
        )
        codes, scales = {}, {}
        for number, field in enumerate(fields):
            fresh = each(lambda value, _: value, layout.read(getattr(new, field)), updates)
            salts = list(range(number * len(fresh), (number + 1) * len(fresh)))
            pairs = each(
                lambda x, salt, _: self._encoded(x, ctx.count, salt), fresh, salts, old_scales[field]
            )
            codes[field] = layout.write(
                getattr(slots.codes, field), overlay([p and p[0] for p in pairs], fresh)
            )
            scales[field] = layout.write(getattr(slots.scales, field), [p and p[1] for p in pairs])
        return results, QuantizedState(new._replace(**codes), slots.scales._replace(**scales))


def quantized(tx: GradientTransformation, bits: int = 8) -> Stage:
    """`tx`, with the slots of each elementwise rule kept in `bits` bits, 8 or 16, plus one more for scales.

    AdamW's state falls from 8 bytes for each parameter to 2.25. Each step is computed in float32, from the
    fresh moments. Other state stays as it is: matrix factors, copies of the weights, and complex slots. The
    result cannot be differentiated.
    """
    check_choice(bits, (8, 16), "quantized: bits")
    return swapped(
        as_stage(tx),
        lambda stage: isinstance(stage, _Quantized) or (isinstance(stage, Elementwise) and stage.stateful),
        lambda stage: _Quantized(stage.rule if isinstance(stage, _Quantized) else stage, int(bits)),
        "quantized found no elementwise rule that keeps state, so it would save nothing.",
    )

"""Arrays as small integers, with one float32 scale for each block of 32 entries.

An array by itself is in the root code, `±(code * scale)²`, which spends codes near zero, where most entries lie.
A block with no negative entry needs no sign, so it gets twice the codes, and says so by a negative scale.

A slot that divides the step needs the same relative accuracy in every entry, however small. Its codes count
up from the block's floor in equal shares of an octave, and code 0 is zero. The means that it divides are kept as
quotients. Those are all of one size, so their codes are evenly spaced, and can lend the divisor their last bit or
two where it spans many octaves. The divisor's scale is its floor, whose last 6 + 2 bits hold the numbers of octaves
and of borrowed bits. If it is not positive, that block of all these slots is in the root code, as at first.

Codes are rounded at random, without bias. To the nearest code, a slow decay would never move.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from gradx.core.numerics import divide, underivable
from gradx.core.sharding import resharded
from gradx.core.types import Array

Slots: TypeAlias = dict[str, Array]

BLOCK = 32
# An entry further below its block's peak is raised, which shortens its steps, or it would coarsen the rest.
_MOST_OCTAVES = 48
# Read as an integer, a positive float32 is nearly its logarithm, in these units. That costs no arithmetic.
_OCTAVE = 2**23
_ONE, _INFINITY = 127 * _OCTAVE, 255 * _OCTAVE


class Plan(NamedTuple):
    """The parts that a rule's slots play. With no `divisors`, each is kept by itself."""

    divisors: tuple[str, ...] = ()
    """Slots that are never negative. The others are kept as quotients by the first, raised to `power`."""
    lender: str = ""
    """The mean that may give up bits to the first divisor."""
    power: float = 0.5


def _in_rows(shape: tuple[int, ...]) -> tuple[int, ...]:
    """`shape`, with its last axes merged until a short block at the end of each row wastes little.

    Blocks run along those rows. The other axes stay, and so does their sharding.
    """
    *lead, length = shape or (1,)
    while lead and length % BLOCK and length < 8 * BLOCK:
        length *= lead.pop()
    return *lead, length


def _highest(columns: Any) -> Any:
    """For each array in a tree of like ones, the highest entry of each block, or 0 if that is higher."""
    arrays, structure = jax.tree.flatten(columns)
    *lead, length = _in_rows(arrays[0].shape)
    full, rest = divmod(length, BLOCK)
    rows, zeros = [x.reshape(*lead, length) for x in arrays], [np.zeros((), x.dtype) for x in arrays]
    # XLA would write out all of `rows` to pad them, or to reduce them twice.
    pieces = (
        [x[..., : length - rest].reshape(*lead, full, BLOCK) for x in rows],
        [x[..., None, length - rest :] for x in rows],
    )
    found = [
        jax.lax.reduce(piece, zeros, lambda a, b: list(map(jax.lax.max, a, b)), (len(lead) + 1,))
        for piece in pieces
        if piece[0].size
    ]
    return jax.tree.unflatten(structure, [jnp.concatenate(ends, -1) for ends in zip(*found, strict=True)])


def _by_entry(by_block: Array, shape: tuple[int, ...]) -> Array:
    spread = jax.lax.broadcast_in_dim(by_block, (*by_block.shape, BLOCK), range(by_block.ndim))
    return spread.reshape(*by_block.shape[:-1], -1)[..., : _in_rows(shape)[-1]].reshape(shape)


def _noise(shape: tuple[int, ...], seed: Array) -> Array:
    """32 bits hashed from each position. Unlike `jax.random`'s, they fuse with what reads them."""
    bits = seed
    for axis in range(len(shape)):
        bits = bits * np.uint32(0x01000193) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    for shift, odd in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finaliser.
        bits = (bits ^ (bits >> shift)) * np.uint32(odd)
    return bits


def _bits(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: Array) -> Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def _checked(values: Array) -> Array:
    return underivable(values, "Quantized slots are integers, and have no derivative.").astype(jnp.float32)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)  # Or one entry would spoil its block, through the scale.


def _to_roots(values: Array, twin: Array, seed: Array, dtype: Any) -> tuple[Array, Array]:
    top, x, surveyed = jnp.iinfo(dtype).max, _finite(_checked(values)), _finite(_checked(twin))
    high, low = _highest([surveyed, -surveyed])
    scales = jnp.sqrt(jnp.maximum(high, low)) * jnp.where(low > 0, np.float32(1 / top), -1 / (2 * top + 1))
    inverse = _by_entry(divide(1.0, scales), x.shape)
    exact = jnp.sqrt(jnp.abs(x)) * jnp.abs(inverse)
    below = jnp.floor(exact)
    uniform = _bits(_noise(x.shape, seed) >> 8).astype(jnp.float32) * 2**-24
    code = below + ((exact - below) * (exact + below) > uniform * (2 * below + 1))
    # This may be a divisor. If it became zero, the next step would be divided by eps alone.
    unsigned = jnp.clip(code, x > 0, 2 * top + 1) - (top + 1)
    return jnp.where(inverse < 0, unsigned, jnp.sign(x) * jnp.minimum(code, top)).astype(dtype), scales


def _signed(codes: Array, scales: Array, width: int) -> Array:
    """`code * scale`, once the offset is taken from the codes of blocks with no sign."""
    offset = jnp.where(scales < 0, np.int32(2 ** (width - 1)), 0)
    return (codes + offset).astype(jnp.float32) * jnp.abs(scales)


def _floors(high: Array, low: Array, may_borrow: bool) -> Array:
    """A divisor's scales, from the bits of each block's highest and lowest positive entry."""
    low = jnp.maximum(jnp.minimum(low, high), high - (_MOST_OCTAVES - 1) * _OCTAVE)
    # The lowest entry must lie on a code, or each of its roundings would shift the codes under all the others.
    floor = jnp.clip(low - 256, _OCTAVE, _ONE + 125 * _OCTAVE)
    # With room for the code of zero, and for the unevenness of this logarithm.
    octaves = (jnp.maximum(high - floor, 0) + _OCTAVE * 7 // 4) >> 23
    # These leave about equal errors in the divisor and in the lender.
    borrowed = (octaves > 4).astype(jnp.int32) + (octaves > 20) if may_borrow else 0
    return _float((floor & ~255) | (octaves << 2) | borrowed)


def _borrowed(floors: Array) -> Array:
    return jnp.maximum(_bits(floors), 0) & 3


def _stride(floors: Array, width: Any) -> Array:
    """The distance between a divisor's codes, if they have `width` bits."""
    return (_bits(floors) & 252) << (21 - width)


def _unit(divisor: Array, power: float) -> Array:
    """The bits of roughly `divisor ** power`, for a power of 0, 1/2 or 1."""
    return (_bits(divisor) >> 1) + _ONE // 2 if power == 0.5 else _bits(divisor) if power else jnp.int32(_ONE)


def _rounded(exact: Array, noise: Array) -> Array:
    """`exact` as an integer, rounded at random. Adding `shift` leaves no fraction, and is quicker than a cast."""
    shift = np.float32(3 * 2**22)
    return _bits(exact + _bits(noise) * np.float32(2**-32) + shift) - shift.view(np.int32)


def _to_heights(x: Array, floors: Array, noise: Array, width: Any) -> Array:
    """The codes of a divisor's positive entries. They have `width` bits, which may differ by block."""
    inverse, density = 1 / jnp.stack([floors, _stride(floors, width).astype(jnp.float32)])  # In one kernel.
    # Without `abs`, XLA would write out `x` for the two passes that read it.
    strides = (_bits(jnp.abs(x) * _by_entry(inverse, x.shape)) - _ONE) * _by_entry(density, x.shape)
    return jnp.maximum(_rounded(strides, noise), 0) + 1


def _sorted_out(values: Slots, plan: Plan) -> tuple[Slots, Slots, Slots, Array]:
    """The divisors' bits; the means; where each divisor is positive and finite; and the means' unit."""
    divisors = {f: _bits(values[f]) for f in plan.divisors if f in values}
    means = {f: _finite(x) for f, x in values.items() if f not in divisors}
    # Where the first is not valid, its means become zero with it.
    valid = {f: (x - _OCTAVE).astype(jnp.uint32) < _INFINITY - _OCTAVE for f, x in divisors.items()}
    return divisors, means, valid, _unit(values[plan.divisors[0]], plan.power)


def _to_planned(values: Slots, twin: Slots, seeds: Slots, plan: Plan, dtype: Any) -> tuple[Slots, Slots]:
    values, twin = jax.tree.map(_checked, (values, twin))
    width, first = jnp.iinfo(dtype).bits, plan.divisors[0]
    shape, (divisors, means, valid, unit) = values[first].shape, _sorted_out(twin, plan)
    highs, depths, largest = _highest([
        {f: jnp.where(valid[f], x, 0) for f, x in divisors.items()},
        {f: jnp.where(valid[f], _INFINITY - x, 0) for f, x in divisors.items()},
        # A difference of these logarithms is never below the quotient's, and at most an eighth above it.
        {f: jnp.where(valid[first], _bits(jnp.abs(x)) - unit + _ONE, 0) for f, x in means.items()},
    ])  # fmt: skip
    scales = {
        f: _floors(highs[f], _INFINITY - depths[f], f == first and plan.lender in means) for f in divisors
    }
    _, means, valid, unit = _sorted_out(values, plan)
    # The lender's kernel rounds the first divisor too, and uses the other half of that hash.
    noise = {f: _noise(shape, seed) for f, seed in seeds.items() if f != plan.lender}
    codes, lent = {}, _borrowed(scales[first])
    for f in divisors:
        bits = width + (lent if f == first else 0)
        codes[f] = jnp.where(valid[f], _to_heights(values[f], scales[f], noise[f], bits), 0)
    if plan.power:  # Raising a divisor to its floor must not raise its means, step after step.
        unit = jnp.maximum(unit, _by_entry(_unit(scales[first], plan.power), shape))
    for f, x in means.items():
        spacing = 1 << (lent if f == plan.lender else 0)
        scales[f] = _float(largest[f]) / (2 ** (width - 1) - spacing * 1.0625)
        # The minus signs do what `abs` does in `_to_heights`.
        exact = divide(-x, _float(unit) * _by_entry(-spacing * scales[f], shape))
        codes[f] = jnp.where(valid[first], _rounded(exact, noise.get(f, noise[first] << 16)), 0)
    if plan.lender in means:
        lent = _by_entry(lent, shape)
        codes[plan.lender] = (codes[plan.lender] << lent) | (codes[first] & ((1 << lent) - 1))
        codes[first] >>= lent
    return {f: (x if f in means else x - 2 ** (width - 1)).astype(dtype) for f, x in codes.items()}, scales


def _from_planned(codes: Slots, scales: Slots, plan: Plan) -> Slots:
    first, values = plan.divisors[0], {}
    scales = {f: _by_entry(x, codes[f].shape) for f, x in scales.items()}
    width, lent, spare = jnp.iinfo(codes[first].dtype).bits, 0, 0  # type: int, Any, Any
    if plan.lender in codes:
        lent = _borrowed(scales[first])
        spare = codes[plan.lender] & ((1 << lent) - 1)
    for f in (f for f in plan.divisors if f in codes):
        code, scale, bits = codes[f].astype(jnp.int32) + 2 ** (width - 1), scales[f], width
        if f == first:
            code, bits = (code << lent) | spare, width + lent
        factor = jnp.where(scale > 0, _float(_ONE + (code - 1) * _stride(scale, bits)), code * scale * code)
        values[f] = jnp.where(code == 0, 0, factor * scale)
    unit = _float(_unit(values[first], plan.power))
    for f in (f for f in codes if f not in plan.divisors):
        x = _signed(codes[f] - (spare if f == plan.lender else 0), scales[f], width)
        values[f] = x * jnp.where(scales[first] > 0, unit, jnp.abs(x))
    return values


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


@functools.partial(jax.jit, static_argnums=3)
def encode(values: Array, twin: Array, seed: Array, dtype: Any) -> tuple[Array, Array]:
    """Integer codes shaped like `values`, and their blocks' scales. Entries that are not finite become 0.

    The scales are found from `twin`, which holds the same numbers: see `xla.recomputed`.
    """
    return resharded(
        functools.partial(_to_roots, dtype=dtype), (values, _scales_like(values)), values, twin, seed
    )


@jax.jit
def decode(codes: Array, scales: Array) -> Array:
    """The float32 values that `encode` stood for."""

    def values(codes: Array, scales: Array) -> Array:
        root = _signed(codes, _by_entry(scales, codes.shape), jnp.iinfo(codes.dtype).bits)
        return root * jnp.abs(root)

    return resharded(values, codes, codes, scales)


@functools.partial(jax.jit, static_argnums=(3, 4))
def encode_slots(values: Slots, twin: Slots, seeds: Slots, plan: Plan, dtype: Any) -> tuple[Slots, Slots]:
    """The codes and the scales of one leaf's slots."""
    if not plan.divisors:
        pairs = {f: encode(x, twin[f], seeds[f], dtype) for f, x in values.items()}
        return {f: pair[0] for f, pair in pairs.items()}, {f: pair[1] for f, pair in pairs.items()}
    like = values, jax.tree.map(_scales_like, values)
    return resharded(functools.partial(_to_planned, plan=plan, dtype=dtype), like, values, twin, seeds)


@functools.partial(jax.jit, static_argnums=2)
def decode_slots(codes: Slots, scales: Slots, plan: Plan) -> Slots:
    """The float32 values that `encode_slots` stood for, or `encode` for each slot."""
    if not plan.divisors:
        return jax.tree.map(decode, codes, scales)
    return resharded(functools.partial(_from_planned, plan=plan), codes, codes, scales)

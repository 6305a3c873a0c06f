# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Reading packed weights, as `packing.py` lays them out, for any `Form`.

A place is a (panel, group, row within the panel), and stands for that group's 32 weights.
"""

import triton
import triton.language as tl

from treadle.cuda import packing

PANEL = tl.constexpr(packing.PANEL)
GROUP = tl.constexpr(packing.GROUP)
_EACH_BYTE = tl.constexpr(packing.EACH_BYTE)
_SIGNS = tl.constexpr(0x80 * packing.EACH_BYTE)
_FLOAT16_MAX = tl.constexpr(65504.0)


@triton.jit
def dot4(a, b, total):
    """`total` plus the products of two words' signed bytes."""
    return tl.inline_asm_elementwise(
        "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1
    )


@triton.jit
def pick_bytes(low, high, selectors):
    """The bytes of `high:low` that the four low nibbles of `selectors` name."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.uint32, True, 1
    )


@triton.jit
def _word(VALUE: tl.constexpr):
    return tl.full((), VALUE, tl.uint32)


@triton.jit
def _look_up(nibbles, FORM: tl.constexpr):
    """The table's entries for a word's four low nibbles."""
    within_half = nibbles & 0x7777
    lower = pick_bytes(_word(FORM.table[0]), _word(FORM.table[1]), within_half)
    upper = pick_bytes(_word(FORM.table[2]), _word(FORM.table[3]), within_half)
    return pick_bytes(lower, upper, ((nibbles >> 1) & 0x4444) | 0x3210)


@triton.jit
def _code_word(w, place, word, live, FORM: tl.constexpr):
    panel, group, row = place
    at = (panel * FORM.bits + word) * w.groups + group
    return tl.load(w.codes + at * PANEL + row, live, other=0)


@triton.jit
def _plane(w, place, quad, live, PLANE: tl.constexpr, FORM: tl.constexpr):
    low: tl.constexpr = FORM.planes[PLANE][0]
    width: tl.constexpr = FORM.planes[PLANE][1]
    bits = _code_word(w, place, low + quad * width // 8, live, FORM) >> (quad * width % 8)
    mask: tl.constexpr = ((1 << width) - 1) * _EACH_BYTE
    return (bits & mask) << low


@triton.jit
def read_levels(w, place, quad, live, FORM: tl.constexpr):
    """A quad's four levels, as signed bytes. The compiler merges repeated loads of a word."""
    if FORM.table is not None:
        word = _code_word(w, place, quad // 2, live, FORM)
        evens_or_odds = _word(0x6420) + quad % 2 * 0x1111
        levels = pick_bytes(_look_up(word, FORM), _look_up(word >> 16, FORM), evens_or_odds)
    else:
        levels = _word(0)
        for plane in tl.static_range(len(FORM.planes)):
            levels |= _plane(w, place, quad, live, plane, FORM)
        levels *= FORM.levels.step
        if FORM.levels.start != 0:
            # With 128 added no byte is negative, so none borrows from the next.
            levels = (levels + (128 + FORM.levels.start) * _EACH_BYTE) ^ _SIGNS
    return levels


@triton.jit
def _factor(byte, FORM: tl.constexpr):
    byte = byte.to(tl.int32)
    if FORM.factor == "e8m0":
        value = tl.where(byte < 2, 0x200000 << (byte & 1), (byte - 1) << 23)
        value = value.to(tl.float32, bitcast=True)
    elif FORM.factor == "ue4m3":
        exponent, mantissa = (byte >> 3) & 15, byte & 7
        digits = tl.where(byte == 0x7F, 0, tl.where(exponent > 0, mantissa + 8, 2 * mantissa))
        value = digits * ((exponent + 127 - 11) << 23).to(tl.float32, bitcast=True)
    elif FORM.factor == "uint4":
        value = (byte & 15).to(tl.float32)
    else:
        value = byte.to(tl.int8).to(tl.float32)
    return value


@triton.jit
def _fetch(field, place, at, count, live, DTYPE: tl.constexpr):
    """A panel's four entries come as one integer, since narrower loads cannot be prefetched."""
    panel, _, row = place
    four = tl.load(field + panel * count + at, live, other=0)
    return (four >> (row * DTYPE.primitive_bitwidth)).to(DTYPE)


@triton.jit
def _per_block(field, place, w, live, FORM: tl.constexpr):
    groups: tl.constexpr = FORM.block // GROUP
    bits = _fetch(field, place, place[1] // groups, w.groups // groups, live, tl.int16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _per_span(field, place, quad, w, live, FORM: tl.constexpr):
    if FORM.span == GROUP:
        byte = _fetch(field, place, place[1], w.groups, live, tl.uint8)
    else:
        byte = _fetch(field, place, 2 * place[1] + quad // 4, 2 * w.groups, live, tl.uint8)
    return byte


@triton.jit
def read_scales(w, place, quad, live, FORM: tl.constexpr):
    """What multiplies a quad's levels, and what is then added."""
    scale, minimum = tl.full((), FORM.unit, tl.float32), tl.zeros((), tl.float32)
    if FORM.factor is not None:
        factor = _per_span(w.factors, place, quad, w, live, FORM)
        scale *= _factor(factor, FORM)
    if FORM.scale:
        scale *= _per_block(w.scale, place, w, live, FORM)
    if FORM.row_scale:
        panel, _, row = place
        scale *= tl.load(w.row_scale + panel * PANEL + row, panel < w.panels, other=0)
    if FORM.minimum:
        minimum = _per_block(w.minimum, place, w, live, FORM)
        if FORM.factor_bytes == 2:
            minimum *= _factor(_per_span(w.min_factors, place, quad, w, live, FORM), FORM)
        elif FORM.factor is not None:
            minimum *= _factor(factor >> 4, FORM)
    return scale, minimum


@triton.jit
def exceeds_float16(w, place, live, FORM: tl.constexpr):
    """For each place, whether a weight could overflow float16, or lose bits as a subnormal."""
    exceeds = tl.zeros(live.shape, tl.int1)
    for span in tl.static_range(GROUP // FORM.span):
        scale, minimum = read_scales(w, place, span * FORM.span // 4, live, FORM)
        step = tl.abs(scale)
        in_range = step * FORM.largest_level + tl.abs(minimum) <= _FLOAT16_MAX
        keeps_bits = tl.abs(step.to(tl.float16).to(tl.float32) - step) <= step * 2.0**-11
        exceeds |= live & ~(in_range & keeps_bits)
    return exceeds


@triton.jit
def _weights(levels, byte, scale, minimum, FORM: tl.constexpr):
    # Put the byte in the mantissa of 2**23, which is far faster than a conversion.
    bits = pick_bytes(levels ^ _SIGNS, _word(0x4B000000), 0x7440 + byte)
    weights = (bits.to(tl.float32, bitcast=True) - (2.0**23 + 128)) * scale
    return weights + minimum if FORM.minimum else weights


@triton.jit
def read_weights(w, place, live, FORM: tl.constexpr, DTYPE: tl.constexpr):
    """The weights of a 3-D tile of places, along further axes of 32 elements in all."""
    quad, pair = tl.arange(0, 8)[:, None, None, None], tl.arange(0, 2)[:, None, None, None, None]
    levels = read_levels(w, place, quad, live, FORM)
    scale, minimum = read_scales(w, place, quad, live, FORM)
    even = _weights(levels, 2 * pair, scale, minimum, FORM).to(DTYPE)
    odd = _weights(levels, 2 * pair + 1, scale, minimum, FORM).to(DTYPE)
    # Tensor cores take neighbours from one thread. Given a join, Triton decodes straight into
    # their registers; given a broadcast, it spreads a group over threads and repeats its scales.
    return tl.join(even, odd).permute(2, 3, 4, 1, 0, 5)

"""The block formats: for each, one function to the common form and one row of `FORMATS`.

Backends work out how to repack a format by probing its function. Where a format only rearranges
bits, so does its function, and it drops none.
"""

import numpy as np

from treadle.quant import codebooks
from treadle.quant.bits import fields, half, joined
from treadle.quant.form import Blocks, Bytes, Factor, Form, Format
from treadle_interfaces import QuantType


def _int8(raw: Bytes) -> Blocks:
    return Blocks(raw ^ np.uint8(128))


def _q8_0(raw: Bytes) -> Blocks:
    return Blocks(raw[:, 2:] ^ np.uint8(128), half(raw, 0))


def _q4_0(raw: Bytes) -> Blocks:
    return Blocks(fields(raw[:, 2:], 4, 16), half(raw, 0))


def _q4_1(raw: Bytes) -> Blocks:
    return Blocks(fields(raw[:, 4:], 4, 16), half(raw, 0), half(raw, 2))


def _q5_0(raw: Bytes) -> Blocks:
    return Blocks(joined(fields(raw[:, 6:], 4, 16), fields(raw[:, 2:6], 1), 4), half(raw, 0))


def _q5_1(raw: Bytes) -> Blocks:
    codes = joined(fields(raw[:, 8:], 4, 16), fields(raw[:, 4:8], 1), 4)
    return Blocks(codes, half(raw, 0), half(raw, 2))


def _q2_0(raw: Bytes) -> Blocks:
    return Blocks(fields(raw[:, 2:], 2), half(raw, 0))


def _q1_0(raw: Bytes) -> Blocks:
    return Blocks(fields(raw[:, 2:], 1), half(raw, 0))


def _q2_k(raw: Bytes) -> Blocks:
    codes, factors = fields(raw[:, 16:80], 2, 32), fields(raw[:, :16], 4, 16)
    return Blocks(codes, half(raw, 80), -half(raw, 82), factors[:, :16], factors[:, 16:])


def _q3_k(raw: Bytes) -> Blocks:
    codes = joined(fields(raw[:, 32:96], 2, 32), fields(raw[:, :32], 1, 32), 2)
    factors = joined(fields(raw[:, 96:104], 4, 8), fields(raw[:, 104:108], 2, 4), 4)
    return Blocks(codes, half(raw, 108), factors=factors - np.uint8(32))


def _with_six_bit_factors(raw: Bytes, codes: Bytes) -> Blocks:
    """Q4_K and Q5_K start alike: a scale, a negated minimum, and eight factors for each."""
    first, rest = raw[:, 4:12].reshape(-1, 2, 4), fields(raw[:, 12:16], 4, 4).reshape(-1, 2, 4)
    factors = np.concatenate([first & np.uint8(63), joined(rest, first >> np.uint8(6), 4)], axis=2)
    return Blocks(codes, half(raw, 0), -half(raw, 2), factors[:, 0], factors[:, 1])


def _q4_k(raw: Bytes) -> Blocks:
    return _with_six_bit_factors(raw, fields(raw[:, 16:], 4, 32))


def _q5_k(raw: Bytes) -> Blocks:
    codes = joined(fields(raw[:, 48:], 4, 32), fields(raw[:, 16:48], 1, 32), 4)
    return _with_six_bit_factors(raw, codes)


def _q6_k(raw: Bytes) -> Blocks:
    codes = joined(fields(raw[:, :128], 4, 64), fields(raw[:, 128:192], 2, 32), 4)
    return Blocks(codes, half(raw, 208), factors=raw[:, 192:208])


def _iq4_xs(raw: Bytes) -> Blocks:
    factors = joined(fields(raw[:, 4:8], 4), fields(raw[:, 2:4], 2), 4)
    return Blocks(fields(raw[:, 8:], 4, 16), half(raw, 0), factors=factors - np.uint8(32))


def _mxfp4(raw: Bytes) -> Blocks:
    return Blocks(fields(raw[:, 1:], 4, 16), factors=raw[:, :1])


def _nvfp4(raw: Bytes) -> Blocks:
    return Blocks(fields(raw[:, 4:], 4, 8), factors=raw[:, :4])


def _tq1_0(raw: Bytes) -> Blocks:
    # A byte is a base-3 fraction of 256. Multiplying by 3 drops its first digit.
    runs = (raw[:, :32], 5), (raw[:, 32:48], 5), (raw[:, 48:52], 4)
    fractions = np.hstack([run * np.uint8(3**at) for run, digits in runs for at in range(digits)])
    return Blocks(((fractions * np.uint16(3)) >> 8).astype(np.uint8), half(raw, 52))


def _tq2_0(raw: Bytes) -> Blocks:
    return Blocks(fields(raw[:, :64], 2, 32), half(raw, 64))


def _k(levels: range | tuple[int, ...], span: int, unit: float = 1, minimum: bool = False) -> Form:
    """256 weights under one scale, with an int8 factor for each `span` of them."""
    return Form(256, levels, minimum=minimum, factor=Factor.INT8, span=span, unit=unit)


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

_INT8 = Form(32, range(-128, 128), scale=False, row_scale=True)
_Q2_K = Form(256, range(4), minimum=True, factor=Factor.UINT4, span=16)
_MXFP4 = Form(32, _E2M1_DOUBLED, scale=False, factor=Factor.E8M0)
_NVFP4 = Form(64, _E2M1_DOUBLED, scale=False, factor=Factor.UE4M3, span=16)

FORMATS = {
    format.qtype: format
    for format in (
        Format(QuantType.INT8, 32, _INT8, _int8),
        Format(QuantType.Q8_0, 34, Form(32, range(-128, 128)), _q8_0),
        Format(QuantType.Q4_0, 18, Form(32, range(-8, 8)), _q4_0),
        Format(QuantType.Q4_1, 20, Form(32, range(16), minimum=True), _q4_1),
        Format(QuantType.Q5_0, 22, Form(32, range(-16, 16)), _q5_0),
        Format(QuantType.Q5_1, 24, Form(32, range(32), minimum=True), _q5_1),
        Format(QuantType.Q2_0, 18, Form(64, range(-1, 3)), _q2_0),
        Format(QuantType.Q1_0, 18, Form(128, range(-1, 2, 2)), _q1_0),
        Format(QuantType.Q2_K, 84, _Q2_K, _q2_k),
        Format(QuantType.Q3_K, 110, _k(range(-4, 4), 16), _q3_k),
        Format(QuantType.Q4_K, 144, _k(range(16), 32, minimum=True), _q4_k),
        Format(QuantType.Q5_K, 176, _k(range(32), 32, minimum=True), _q5_k),
        Format(QuantType.Q6_K, 210, _k(range(-32, 32), 16), _q6_k),
        Format(QuantType.IQ4_NL, 18, Form(32, _IQ4), _q4_0),
        Format(QuantType.IQ4_XS, 136, _k(_IQ4, 32), _iq4_xs),
        Format(QuantType.MXFP4, 17, _MXFP4, _mxfp4),
        Format(QuantType.NVFP4, 36, _NVFP4, _nvfp4),
        Format(QuantType.TQ1_0, 54, Form(256, range(-1, 3)), _tq1_0),
        Format(QuantType.TQ2_0, 66, Form(256, range(-1, 3)), _tq2_0),
        Format(QuantType.IQ1_S, 50, _k(codebooks.IQ1, 32, 1 / 8), codebooks.iq1_s),
        Format(QuantType.IQ1_M, 56, _k(codebooks.IQ1, 16, 1 / 8), codebooks.iq1_m),
        Format(QuantType.IQ2_XXS, 66, _k(codebooks.IQ2, 32, 1 / 8), codebooks.iq2_xxs),
        Format(QuantType.IQ2_XS, 74, _k(codebooks.IQ2, 16, 1 / 8), codebooks.iq2_xs),
        Format(QuantType.IQ2_S, 82, _k(codebooks.IQ2, 16, 1 / 8), codebooks.iq2_s),
        Format(QuantType.IQ3_XXS, 98, _k(codebooks.IQ3_XXS, 32, 1 / 4), codebooks.iq3_xxs),
        Format(QuantType.IQ3_S, 110, _k(codebooks.IQ3_S, 32), codebooks.iq3_s),
    )
}

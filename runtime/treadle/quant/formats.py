"""GGUF's block formats: for each, one function to the common form and one row of `FORMATS`."""

import numpy as np
from numpy.typing import NDArray

from treadle.quant.form import Blocks, Bytes, Factor, Form, Format
from treadle_interfaces import QuantType


def _half(raw: Bytes, at: int) -> NDArray[np.float16]:
    return raw[:, at : at + 2].copy().view("<f2")[:, 0]


def _fields(raw: Bytes, bits: int, run: int) -> Bytes:
    """Split each `run` bytes into `bits`-wide fields: every byte's lowest, then every next one."""
    runs = raw.reshape(len(raw), raw.shape[1] // run, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Bytes = runs >> shifts & np.uint8((1 << bits) - 1)
    return fields.reshape(len(raw), raw.shape[1] * 8 // bits)


def _q8_0(raw: Bytes) -> Blocks:
    return Blocks(raw[:, 2:] ^ np.uint8(128), _half(raw, 0))


def _q4_0(raw: Bytes) -> Blocks:
    return Blocks(_fields(raw[:, 2:], 4, 16), _half(raw, 0))


def _q5_0(raw: Bytes) -> Blocks:
    return Blocks(_fields(raw[:, 6:], 4, 16) | _fields(raw[:, 2:6], 1, 1) << 4, _half(raw, 0))


def _q4_k(raw: Bytes) -> Blocks:
    low, rest = raw[:, 4:12].reshape(-1, 2, 4), _fields(raw[:, 12:16], 4, 4).reshape(-1, 2, 4)
    factors = np.concatenate([low & 63, rest | low >> 6 << 4], axis=2)
    codes = _fields(raw[:, 16:], 4, 32)
    return Blocks(codes, _half(raw, 0), -_half(raw, 2), factors[:, 0], factors[:, 1])


def _q6_k(raw: Bytes) -> Blocks:
    codes = _fields(raw[:, :128], 4, 64) | _fields(raw[:, 128:192], 2, 32) << 4
    return Blocks(codes, _half(raw, 208), factors=raw[:, 192:208])


def _q1_0(raw: Bytes) -> Blocks:
    return Blocks(_fields(raw[:, 2:], 1, 1), _half(raw, 0))


FORMATS = {
    row.qtype: row
    for row in (
        Format(QuantType.Q8_0, 34, Form(32, range(-128, 128)), _q8_0),
        Format(QuantType.Q4_0, 18, Form(32, range(-8, 8)), _q4_0),
        Format(QuantType.Q5_0, 22, Form(32, range(-16, 16)), _q5_0),
        Format(QuantType.Q4_K, 144, Form(256, range(16), minimum=True, factor=Factor.INT8), _q4_k),
        Format(QuantType.Q6_K, 210, Form(256, range(-32, 32), factor=Factor.INT8, span=16), _q6_k),
        Format(QuantType.Q1_0, 18, Form(128, range(-1, 2, 2)), _q1_0),
    )
}

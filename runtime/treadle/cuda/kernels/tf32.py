# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Products of float32 tiles from three TF32 products, right up to overflow.

Triton's own "tf32x3" takes the same steps. But it keeps a correction that has overflowed, which
spoils an infinite result, and it rounds the largest floats up to infinity.
"""

import triton
import triton.language as tl

from treadle.cuda.kernels.access import INFINITY


@triton.jit
def _split(x):
    """The nearest finite value of 11 bits, and what that leaves."""
    bits = x.to(tl.uint32, bitcast=True)
    nudged = tl.where(tl.abs(x) < 3.4e38, bits + 0x1000, bits)
    high = (nudged & 0xFFFFE000).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    """As `tl.dot`. `total` may be None."""
    if a.dtype == tl.float32 and PRECISION == "tf32x3":
        a_high, a_low = _split(a)
        b_high, b_low = _split(b)
        correction = tl.dot(a_low, b_high, input_precision="tf32")
        correction = tl.dot(a_high, b_low, correction, input_precision="tf32")
        correction = tl.where(tl.abs(correction) < INFINITY, correction, 0.0)
        result = tl.dot(a_high, b_high, correction, input_precision="tf32")
        if total is not None:
            result += total
    else:
        result = tl.dot(a, b, total, input_precision=PRECISION)
    return result

"""float32 products and quotients as Triton compiles them. Its interpreter computes them exactly."""

import numpy as np

_TF32_BITS = np.uint32(0xFFFFE000)
_HALF_A_STEP = np.uint32(0x1000)


def _truncated(x):
    return (x.view(np.uint32) & _TF32_BITS).view(np.float32)


def _rounded(x):
    """`cvt.rna.tf32.f32`: to nearest, with ties away from zero."""
    nudged = (x.view(np.uint32) + _HALF_A_STEP).view(np.float32)
    return _truncated(np.where(np.isfinite(x), nudged, x))


def tf32_product(a, b):
    """Tensor cores ignore each operand's last 13 bits."""
    return _truncated(a) @ _truncated(b)


def tf32x3_product(a, b):
    """What Triton's F32DotTC pass makes of it. The correction loses NaN, but keeps infinity."""
    a_high, b_high = _rounded(a), _rounded(b)
    correction = tf32_product(a - a_high, b_high) + tf32_product(a_high, b - b_high)
    return tf32_product(a_high, b_high) + np.where(np.isnan(correction), 0, correction)


def quotient(a, b):
    """`div.full.f32`: a product with the reciprocal, after scaling to keep that in range.

    The hardware's reciprocal may be one more place off than this one.
    """
    if b.dtype != np.float32:
        return a / b
    size = np.abs(b)
    scale = np.select([size > 2.0**126, size < 2.0**-126], [0.25, 2.0**24], 1).astype(np.float32)
    return (a * scale) * (1 / (b * scale))

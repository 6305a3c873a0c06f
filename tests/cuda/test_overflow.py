"""Three TF32 products must overflow where float32 does, and nowhere else."""

import numpy as np
import pytest

pytestmark = pytest.mark.anyio

PRODUCTS = {
    "matmul": lambda ops, x, w: ops.matmul(x, w, transpose_b=True),
    "linear": lambda ops, x, w: ops.linear(x, w),
    "conv": lambda ops, x, w: ops.conv(x[..., None], w[..., None])[..., 0],
}


@pytest.mark.parametrize("product", PRODUCTS)
async def test_a_product_overflows_as_in_float32(backend, product):
    """Of the middle two, TF32 rounds one up and one down, so their corrections differ in sign."""
    values = np.float32([np.finfo(np.float32).min, 1.0002 * 2**100, 1.0008 * 2**100, np.inf])
    factors = np.float32([-(2.0**100), 2.0**100, 0.3, 0])
    x, w = np.zeros((2, 4, 16), np.float32)
    x[:, 0], w[:, 0] = values, factors
    got = PRODUCTS[product](backend.ops, *map(backend.factory.from_numpy, (x, w))).to_numpy()
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, np.outer(values, factors), rtol=1e-6)

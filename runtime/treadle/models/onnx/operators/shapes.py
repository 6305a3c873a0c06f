"""Operators that read or change a tensor's shape."""

import numpy as np

from treadle.models.onnx.contract import Context, Either, Host, Tensor, operator


@operator("Shape")
def shape(on: Context, x: Either, *, start: int = 0, end: int | None = None) -> Host:
    return np.array(x.shape[start:end], np.int64)


@operator("Reshape", host=True)
def reshape(on: Context, x: Tensor, shape: Host, *, allowzero: int = 0) -> Tensor:
    sizes = shape.tolist()
    if not allowzero:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)

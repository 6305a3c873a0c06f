"""The mock's kernels for ops that join, split and reorder."""

import numpy as np

from treadle_testkit.arrays import Kernels

KERNELS: Kernels = {
    "concat": lambda tensors, axis: np.concatenate(tensors, axis),
    "stack": lambda tensors, axis: np.stack(tensors, axis),
}

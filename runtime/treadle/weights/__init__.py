"""The named store, and the files that fill it."""

from treadle.weights.inspection import ModelInfo, TensorInfo, inspect

__all__ = ["ModelInfo", "TensorInfo", "inspect"]

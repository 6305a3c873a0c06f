"""The named store, and the files that fill it."""

from treadle.weights.filesystem import FileSystem
from treadle.weights.inspection import ModelInfo, TensorInfo, inspect
from treadle_interfaces import Recipe

__all__ = ["FileSystem", "ModelInfo", "Recipe", "TensorInfo", "inspect"]

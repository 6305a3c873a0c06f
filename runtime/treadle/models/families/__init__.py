"""The built-in families. Importing a file registers those that it holds."""

from treadle.models.families import llama

__all__ = ["llama"]

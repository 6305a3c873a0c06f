"""Name a checkpoint, and it runs right or is refused."""

from treadle.models.errors import ModelError

__all__ = ["ModelError"]

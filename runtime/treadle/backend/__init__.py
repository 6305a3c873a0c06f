"""What makes an engine a backend: dispatch, the factory, capture and the lifecycle."""

from treadle.backend.lifecycle import Backend, version

__all__ = ["Backend", "version"]

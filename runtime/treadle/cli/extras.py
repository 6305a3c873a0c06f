"""What a command says when the packages of its extra are not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from treadle_interfaces import UnsupportedError


@contextmanager
def importing(extra: str) -> Iterator[None]:
    """For the imports that only `extra` provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"this command needs {error.name}. In Treadle's folder, run: pip install '.[{extra}]'"
        ) from None

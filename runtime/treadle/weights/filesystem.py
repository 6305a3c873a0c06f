"""Where `inspect` finds files that it cannot simply open."""

from io import BufferedReader
from pathlib import Path
from typing import Protocol


class FileSystem(Protocol):
    """Files that are not on this machine's disk. Its methods raise what `os`'s would."""

    def isdir(self, path: Path, /) -> bool: ...
    def listdir(self, path: Path, /) -> list[str]: ...
    def size(self, path: Path, /) -> int: ...

    def open(self, path: Path, /) -> BufferedReader:
        """A stream that can seek. Only the file's header is read from it."""

"""A weight file on disk, the tensors that its header lists, and the limits on both."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from treadle.core.layout import Shape, dense
from treadle.core.sizes import aligned
from treadle.weights import types
from treadle.weights.filesystem import FileSystem
from treadle_interfaces import DataType, MissingFileError, ShapeError, WeightFileError

MAX_HEADER_BYTES = 128 << 20
MAX_TENSORS = 1 << 20
MAX_SHARDS = 1 << 14
MAX_KEYS = 1 << 16
MAX_ARRAYS = 1 << 16
MAX_VALUES = 1 << 23
"""In all of a header's arrays together."""
MAX_NESTING = 8


@contextmanager
def accessing(path: Path) -> Iterator[None]:
    """Turn the system's errors into Treadle's."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        link = ", although a link to it does" if os.path.islink(path) else ""
        raise MissingFileError(f"{path} does not exist{link}") from None
    except OSError as error:
        raise WeightFileError(f"{path}: cannot be read: {error.strerror}") from error


class File:
    """A file as it was when first seen. It is read and never mapped, so it may safely shrink."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with accessing(path):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise self.error("this is not a regular file")
        self.size, self._modified = status.st_size, status.st_mtime_ns

    @contextmanager
    def open(self) -> Iterator[BufferedReader]:
        """A stream of the caller's own. Leaving checks that what it gave can be trusted."""
        with accessing(self.path), self.path.open("rb") as stream:
            try:
                yield stream
            finally:
                status = os.fstat(stream.fileno())
                if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
                    raise self.error(
                        f"the file changed while it was being read: it had {self.size:,} bytes, "
                        f"and now has {status.st_size:,}"
                    )

    def sibling(self, path: Path) -> "File":
        """Another file of the same file system."""
        return File(path)

    def error(self, reason: str) -> WeightFileError:
        return WeightFileError(f"{self.path}: {reason}")

    def require_size(self, size: int, what: str) -> None:
        if size > self.size:
            raise self.error(
                f"the file has {self.size:,} bytes, but needs {size:,} for {what}. "
                "It is cut short or damaged: download it again"
            )

    def require_within(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self.error(f"found {count:,} {what}, but the limit is {limit:,}")

    def entry(self, name: str, shape: Shape, kind: types.FileType, offset: int) -> "Entry":
        try:
            dense(shape, DataType.UINT8)
            row = types.nbytes(kind, prod(shape[-1:]))
        except ShapeError as error:
            raise self.error(f"tensor {name!r}: {error}") from None
        return Entry(name, shape, kind, self, offset, row * prod(shape[:-1]))

    def check_extents(self, entries: list["Entry"], header_end: int, alignment: int = 1) -> None:
        """Tensors lie apart and within the file, which so bounds the memory that they take.

        Only padding, up to a multiple of `alignment`, may follow the last one.
        """
        end, previous = header_end, ""
        for entry in sorted(entries, key=lambda entry: entry.offset):
            if entry.nbytes:
                if entry.offset < end:
                    raise self.error(f"tensors {previous!r} and {entry.name!r} overlap")
                end, previous = entry.offset + entry.nbytes, entry.name
        self.require_size(end, "its tensors")
        if self.size > (padded_end := aligned(end, alignment)):
            raise self.error(
                f"the file has {self.size:,} bytes, but its header accounts for {padded_end:,}. "
                "A download may have restarted partway: delete the file, and download it again"
            )


class RemoteFile(File):
    """A file of a caller's own file system."""

    def __init__(self, path: Path, filesystem: FileSystem) -> None:
        self.path, self._filesystem = path, filesystem
        with accessing(path):
            self.size = filesystem.size(path)

    @contextmanager
    def open(self) -> Iterator[BufferedReader]:
        with accessing(self.path), self._filesystem.open(self.path) as stream:
            yield stream

    def sibling(self, path: Path) -> File:
        return RemoteFile(path, self._filesystem)


class Entry(NamedTuple):
    """One tensor of a file."""

    name: str
    shape: Shape
    kind: types.FileType
    file: File
    offset: int
    nbytes: int


class Header(NamedTuple):
    """What one file, or all the shards of one model, hold."""

    entries: list[Entry]
    metadata: dict[str, Any]

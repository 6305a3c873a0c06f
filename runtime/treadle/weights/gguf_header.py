"""The header of a GGUF file, versions 1 to 3.

The `gguf` package's reader makes several arrays for each string, so it takes many seconds over a
large vocabulary.
"""

import struct
import time
from io import BufferedReader
from typing import Any

from treadle.core.jobs import current
from treadle.core.layout import MAX_DIMS, Shape
from treadle.core.sizes import aligned
from treadle.weights.file import (
    MAX_ARRAYS,
    MAX_HEADER_BYTES,
    MAX_KEYS,
    MAX_NESTING,
    MAX_TENSORS,
    MAX_VALUES,
    File,
    Header,
)
from treadle.weights.types import NUMBERS, FileType
from treadle_interfaces import QuantType

MAGIC = b"GGUF"

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
"""The `struct` code for each id of a metadata type."""

_NUMBERS = {0: "F32", 1: "F16", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 30: "BF16"}
_TYPES: dict[int, FileType] = {
    **{number: NUMBERS[name] for number, name in _NUMBERS.items()},
    **{qtype.value: qtype for qtype in QuantType if qtype is not QuantType.INT8},
}
_INTERNAL = {9: "Q8_1", 15: "Q8_K"}
_RETIRED = {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
}


def read(file: File) -> Header:
    with file.open() as stream:
        return _Parser(file, stream).header()


class _Parser:
    """Reads a header from front to back, checking each size before it acts on it."""

    def __init__(self, file: File, stream: BufferedReader) -> None:
        self._file, self._stream = file, stream
        self._at = self._arrays = self._values = 0
        self._end = min(file.size, MAX_HEADER_BYTES)
        self._size_code = "Q"

    def header(self) -> Header:
        file = self._file
        self._preamble()
        tensor_count, key_count = self._numbers(self._size_code, 2)
        file.require_within(tensor_count, MAX_TENSORS, "tensors")
        file.require_within(key_count, MAX_KEYS, "metadata keys")
        self._expect(20 * tensor_count + 9 * key_count)  # The least that each can take.

        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            (key,) = self._strings(1)
            if key in metadata:
                raise file.error(f"metadata key {key!r} appears twice")
            (metadata[key],) = self._items(key, self._number("I"), 1, depth=0)
        tensors = [self._tensor() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise file.error(f"general.alignment must be a positive integer, not {alignment!r:.40}")
        start = aligned(self._at, alignment)
        entries = [file.entry(name, shape, kind, start + at) for name, shape, kind, at in tensors]
        file.check_extents(entries, self._at, alignment)
        return Header(entries, metadata)

    def _preamble(self) -> None:
        _, version = self._numbers("I", 2)
        if version in (1 << 24, 2 << 24, 3 << 24):
            raise self._file.error(
                "this is a big-endian GGUF. Convert it with `gguf-convert-endian FILE little`"
            )
        if version not in (1, 2, 3):
            raise self._file.error(
                f"this is GGUF version {version}, but Treadle reads versions 1 to 3"
            )
        if version == 1:
            self._size_code = "I"

    def _tensor(self) -> tuple[str, Shape, FileType, int]:
        (name,), axes = self._strings(1), self._number("I")
        self._file.require_within(axes, MAX_DIMS, f"axes in tensor {name!r}")
        shape, kind = self._numbers(self._size_code, axes)[::-1], self._number("I")
        if kind in _TYPES:
            return name, shape, _TYPES[kind], self._number("Q")
        if kind in _RETIRED:
            problem = f"{_RETIRED[kind]}, which ggml has retired"
        elif kind in _INTERNAL:
            problem = f"{_INTERNAL[kind]}, which ggml keeps for activations"
        else:
            problem = f"{kind}, which is unknown"
        raise self._file.error(f"tensor {name!r} has type {problem}. Use another quantization")

    def _items(self, key: str, kind: int, count: int, depth: int) -> list[Any]:
        if kind in _SCALARS:
            return list(self._numbers(_SCALARS[kind], count))
        if kind not in (_STRING, _ARRAY):
            raise self._file.error(f"metadata key {key!r} has type {kind}, which is unknown")
        self._expect(count * struct.calcsize(self._size_code))
        if kind == _STRING:
            return self._strings(count)
        return [self._array(key, depth + 1) for _ in range(count)]

    def _array(self, key: str, depth: int) -> list[Any]:
        kind, count = self._number("I"), self._number(self._size_code)
        self._arrays += 1
        self._values += count
        self._file.require_within(self._arrays, MAX_ARRAYS, "arrays")
        self._file.require_within(depth, MAX_NESTING, "levels of nested arrays")
        self._file.require_within(self._values, MAX_VALUES, "values in arrays")
        return self._items(key, kind, count, depth)

    def _strings(self, count: int) -> list[str]:
        """The one hot loop. Bytes that are not UTF-8 survive as surrogates."""
        current.job.checkpoint()
        read, from_bytes = self._stream.read, int.from_bytes
        width = struct.calcsize(self._size_code)
        at, end, strings = self._at, self._end, []
        for number in range(count):
            if number % 4096 == 4095:
                time.sleep(0)  # Refilling the buffer restarts the event loop's wait for the GIL.
            length = from_bytes(read(width), "little")
            at += width + length
            if at > end:
                self._expect(at - self._at)
            strings.append(read(length).decode("utf-8", "surrogateescape"))
        self._at = at
        return strings

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        nbytes = count * struct.calcsize(code)
        self._expect(nbytes)
        self._at += nbytes
        return struct.unpack(f"<{count}{code}", self._stream.read(nbytes))

    def _number(self, code: str) -> int:
        number: int = self._numbers(code, 1)[0]
        return number

    def _expect(self, nbytes: int) -> None:
        self._file.require_size(self._at + nbytes, "its header alone")
        self._file.require_within(self._at + nbytes, MAX_HEADER_BYTES, "bytes of header")

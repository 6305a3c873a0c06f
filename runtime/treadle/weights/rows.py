"""Reading some rows of a weight from its file, with its recipe applied."""

from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle import quant
from treadle.core.jobs import current
from treadle.core.sizes import aligned
from treadle.quant.form import Bytes
from treadle.weights import types
from treadle.weights.file import Entry
from treadle.weights.plan import Part, Plan, Scales
from treadle_interfaces import DataType, QuantType

_BAND_BYTES = 1 << 20
_SEEK_BYTES = 32 << 10
"""Reading past fewer bytes than this costs less than a seek does."""


class Matrix(NamedTuple):
    """One matrix of a part. Rows count as in the weight: after any transposing."""

    plan: Plan
    part: Part
    number: int

    def raw(self, stream: BufferedReader, rows: range) -> Bytes:
        """The rows' flat bytes, in the file's own type."""
        entry, (_, height, width) = self.part.entry, self.plan.grid
        start = self.number * height * width
        if self.plan.transpose:
            return _read_columns(stream, entry, start, height, width, rows)
        return _read(stream, entry, start + rows.start * width, len(rows) * width)

    def values(self, stream: BufferedReader, rows: range, dtype: DataType) -> NDArray[Any]:
        """The rows' flat values, scaled and offset."""
        (entry, scales), offset = self.part, self.plan.offset
        try:
            if scales is None and not offset:
                return self._stored_values(stream, rows, dtype)
            values = self._stored_values(stream, rows, DataType.FLOAT32)
            with np.errstate(all="ignore", over="raise"):
                if scales is not None:
                    values *= self._scale_of_each(scales, rows)
                if offset:
                    values += np.float32(offset)
            return types.cast(values, dtype)
        except ArithmeticError:
            raise entry.file.error(
                f"tensor {entry.name!r} holds a value that is too large for {dtype}"
            ) from None

    def _stored_values(self, stream: BufferedReader, rows: range, dtype: DataType) -> NDArray[Any]:
        kind = self.part.entry.kind
        if not isinstance(kind, QuantType):
            return types.convert(self.raw(stream, rows), kind, dtype)
        # This is a vector, whose rows are single values. They may begin or end within a block.
        block = quant.FORMATS[kind].form.block
        before = rows.start % block
        blocks = self.raw(stream, range(rows.start - before, aligned(rows.stop, block)))
        return types.convert(blocks, kind, dtype)[before : before + len(rows)]

    def _scale_of_each(self, scales: Scales, rows: range) -> NDArray[Any]:
        entry, (matrices, height, width), block_height, block_width = scales
        start = self.number % matrices * height * width
        row_block, column_block = block_height, block_width
        if self.plan.transpose:
            row_block, column_block = block_width, block_height
        bands = range(rows.start // row_block, rows[-1] // row_block + 1)
        with entry.file.open() as stream:
            if self.plan.transpose:
                raw = _read_columns(stream, entry, start, height, width, bands)
            else:
                raw = _read(stream, entry, start + bands.start * width, len(bands) * width)
        table = types.convert(raw, entry.kind, DataType.FLOAT32).reshape(len(bands), -1)
        band_of_row = np.arange(rows.start, rows.stop) // row_block - bands.start
        block_of_column = np.arange(self.plan.row_length) // column_block
        return table.take(block_of_column, axis=1).take(band_of_row, axis=0).reshape(-1)


def _read(stream: BufferedReader, entry: Entry, start: int, count: int) -> Bytes:
    """The bytes of `count` consecutive values."""
    current.job.checkpoint()
    raw = np.empty(types.nbytes(entry.kind, count), np.uint8)
    stream.seek(entry.offset + types.nbytes(entry.kind, start))
    if stream.readinto(raw.data) != raw.size:
        raise entry.file.error(f"the file ends within tensor {entry.name!r}")
    return raw


def _read_columns(
    stream: BufferedReader, entry: Entry, start: int, height: int, width: int, columns: range
) -> Bytes:
    """The bytes of some columns of the matrix at `start`, one column after another."""
    itemsize = types.nbytes(entry.kind, 1)
    result = np.empty((len(columns), height), f"u{itemsize}")
    if (width - len(columns)) * itemsize > _SEEK_BYTES:
        for row in range(height):
            raw = _read(stream, entry, start + row * width + columns.start, len(columns))
            result[:, row] = raw.view(result.dtype)
    else:
        step = max(1, _BAND_BYTES // (width * itemsize))
        for row in range(0, height, step):
            raw = _read(stream, entry, start + row * width, min(step, height - row) * width)
            band = raw.view(result.dtype).reshape(-1, width)
            result[:, row : row + step] = band[:, columns.start : columns.stop].T
    return result.reshape(-1).view(np.uint8)

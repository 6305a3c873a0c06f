"""How a quantized matrix lies in device memory.

Rows go in panels of 4, and every part of the common form is an array `[panel, count, 4]`. A thread
owns a group of 32 weights in each row of a panel. So at any code width it reads codes 16 bytes at a
time, next to its neighbours' reads, and needs nothing from another thread.

A group's codes are 8 quads, with a code in each byte of a quad. A code is cut into planes of 8, 4,
2 or 1 bits. A plane of width w takes w words: quad q is in word `q * w // 8`, shifted by
`q * w % 8`. The codes of a panel are then `[word, group, 4]`.

For 5-bit codes, each byte of a group's five words holds these pieces of quads q0 to q7:

    bit       7   6   5   4   3   2   1   0
    word 0  [   q1 bits 0-3 ][   q0 bits 0-3 ]    and so on to q7, in words 1 to 3
    word 4   q7  q6  q5  q4  q3  q2  q1  q0       bit 4 of each
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.core.layout import QuantLayout
from treadle.core.sizes import aligned, ceil_div
from treadle.cuda.plan import varying
from treadle.engine.planning import Ref
from treadle.quant import FORMATS, row_nbytes, row_scales
from treadle.quant.form import Blocks, Bytes, Form
from treadle.quant.rewiring import way_back
from treadle_interfaces import DataType

PANEL = 4
GROUP = 32
EACH_BYTE = 0x01010101
_READ_AS = {
    "codes": DataType.UINT32,
    "scale": DataType.INT64,
    "minimum": DataType.INT64,
    "factors": DataType.UINT32,
    "min_factors": DataType.UINT32,
    "row_scale": DataType.FLOAT32,
}
"""Kernels read a panel's four float16 scales, or four factors, as one integer."""


class PackedForm(Form):
    """A form, with what packing and the kernels derive from it."""

    @property
    def planes(self) -> tuple[tuple[int, int], ...]:
        """Each one's lowest bit in a code, which is also its first word, and its width."""
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        return tuple(zip(accumulate(widths, initial=0), widths, strict=False))

    @property
    def largest_level(self) -> int:
        """By magnitude."""
        return max(map(abs, self.levels))

    @property
    def table(self) -> tuple[int, ...] | None:
        """The levels, four to a word, unless they are evenly spaced."""
        if isinstance(self.levels, range):
            return None
        return tuple(np.array(self.levels, np.int8).view(np.uint32).tolist())


class Field(NamedTuple):
    dtype: DataType
    per_row: int
    offset: int


class Packed(NamedTuple):
    """A matrix as a kernel sees it. The parts that its form lacks are never read."""

    panels: Any
    groups: Any
    codes: Any
    scale: Any
    minimum: Any
    factors: Any
    min_factors: Any
    row_scale: Any


class Packing:
    """The layout of one matrix."""

    def __init__(self, layout: QuantLayout) -> None:
        self.format = FORMATS[layout.qtype]
        self.form = form = PackedForm(**vars(self.format.form))
        self.rows, self.length = layout.shape[-2:]
        blocks = form.blocks_in(self.length)
        self.groups, self.panels = blocks * form.block // GROUP, ceil_div(self.rows, PANEL)
        spans, file_nbytes = blocks * form.block // form.span, row_nbytes(layout.qtype, self.length)
        self._way_back = way_back(self.format)
        self.fields: dict[str, Field] = {}
        self.nbytes = 0
        for name, present, dtype, per_row in (
            ("codes", True, DataType.UINT32, self.groups * form.bits),
            ("scale", form.scale, DataType.FLOAT16, blocks),
            ("minimum", form.minimum, DataType.FLOAT16, blocks),
            ("factors", form.factor, DataType.UINT8, spans),
            ("min_factors", form.factor_bytes == 2, DataType.UINT8, spans),
            ("row_scale", form.row_scale, DataType.FLOAT32, 1),
            ("original", not self._way_back, DataType.UINT8, file_nbytes),
        ):
            if present:
                self.fields[name] = Field(dtype, per_row, self.nbytes)
                self.nbytes += aligned(self.panels * per_row * PANEL * dtype.itemsize)

    def argument(self, matrix: Ref) -> Packed:
        offsets = {name: field.offset for name, field in self.fields.items()}
        pointers = {
            name: matrix.address(dtype, offsets.get(name, 0)) for name, dtype in _READ_AS.items()
        }
        return Packed(varying(self.panels), varying(self.groups), **pointers)

    def pack(self, first_row: int, raw: Bytes) -> Iterator[tuple[int, NDArray[Any]]]:
        """For `[rows, bytes]` GGUF blocks that start a panel: each array, and its offset."""
        raw = np.pad(raw, ((0, -len(raw) % PANEL), (0, 0)))
        parts: dict[str, Any] = {"original": raw}
        if self.form.row_scale:
            parts["row_scale"], raw = row_scales.split(raw, self.form)
        blocks = self.format.decode(raw.reshape(-1, self.format.nbytes))
        parts |= blocks._asdict() | {"codes": self._to_words(blocks.codes, len(raw))}
        if self.form.shares_factor_byte:
            parts["factors"] = parts["factors"] | (parts["min_factors"] << 4)
        for name, (dtype, per_row, offset) in self.fields.items():
            panels = parts[name].reshape(len(raw) // PANEL, PANEL, per_row).swapaxes(1, 2)
            yield offset + first_row * per_row * dtype.itemsize, np.ascontiguousarray(panels)

    def unpack(self, stored: Bytes) -> Bytes:
        """The GGUF blocks again."""
        parts: dict[str, Any] = {}
        for name, (dtype, per_row, offset) in self.fields.items():
            flat = np.frombuffer(stored, dtype.numpy, self.panels * per_row * PANEL, offset)
            panels = flat.reshape(self.panels, per_row, PANEL).swapaxes(1, 2)
            parts[name] = panels.reshape(self.panels * PANEL, per_row)[: self.rows]
        if self._way_back is None:
            return np.ascontiguousarray(parts["original"])
        parts["codes"] = self._to_codes(parts["codes"])
        if self.form.shares_factor_byte:
            parts["min_factors"], parts["factors"] = np.divmod(parts["factors"], 16)
        scales, count = parts.pop("row_scale", None), parts["codes"].size // self.form.block
        raw = self._way_back(Blocks(**parts).side_by_side(count)) if count else np.empty(0, "u1")
        if scales is None:
            return raw
        return row_scales.join(scales, raw.reshape(self.rows, self.groups * GROUP), self.length)

    def _quad_places(self) -> Iterator[tuple[int, int, int, int, int]]:
        """For each piece of each quad: the quad, its low bit, its word, its shift and its mask."""
        for low, width in self.form.planes:
            for quad in range(8):
                word, shift = divmod(quad * width, 8)
                yield quad, low, low + word, shift, (2**width - 1) * EACH_BYTE

    def _to_words(self, codes: Bytes, rows: int) -> NDArray[np.uint32]:
        quads = np.ascontiguousarray(codes).view(np.uint32).reshape(rows, self.groups, 8)
        words = np.zeros((len(quads), self.form.bits, self.groups), np.uint32)
        for quad, low, word, shift, mask in self._quad_places():
            words[:, word] |= ((quads[..., quad] >> low) & mask) << shift
        return words

    def _to_codes(self, words: NDArray[np.uint32]) -> Bytes:
        words = words.reshape(len(words), self.form.bits, self.groups)
        quads = np.zeros((len(words), self.groups, 8), np.uint32)
        for quad, low, word, shift, mask in self._quad_places():
            quads[..., quad] |= ((words[:, word] >> shift) & mask) << low
        return quads.view(np.uint8)


def packing_of(matrix: Ref) -> Packing | None:
    """None for floats."""
    return Packing(matrix.layout) if isinstance(matrix.layout, QuantLayout) else None

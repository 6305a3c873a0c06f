"""Quantized weights as the CPU stores them: panels in which each lane is one weight row.

A row's block becomes a record of units: its scale, its minimum, its factors, and 32-bit words of
codes. A panel interleaves the records of `PANEL_ROWS` rows unit by unit, so one load fetches a
unit for a whole register of rows, and a product reads its panel as one stream.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from treadle.cpu.target import TARGET
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Static,
    Tile,
    load_row,
    pointer_to,
    primitive,
    store_tile,
    where,
)
from treadle.cpu.vector.integers import look_up_bytes
from treadle.quant.form import Blocks, Bytes, Factor, Form

GROUP = 32
"""Columns that share an activation scale."""
QUADS = GROUP // 4
PANEL_ROWS = 32 if LANES == 16 else 16 if TARGET.registers == 32 or LANES == 8 else 8
COLUMNS = PANEL_ROWS // LANES


class Field(NamedTuple):
    """`width` bits of a quad's codes, from bit `low`, stored at bit `shift` of a word's bytes."""

    word: int
    shift: int
    width: int
    low: int


@cache
def quad_fields(bits: int) -> list[list[Field]]:
    """Where each quad lies in a group's words. As many as can be are whole, to unpack cheaply."""
    whole = 8 // bits
    quads = [[Field(word, at * bits, bits, 0)] for word in range(bits) for at in range(whole)]
    spare = [(word, shift) for word in range(bits) for shift in range(whole * bits, 8)]
    for start in range(0, len(spare), bits):
        fields: list[Field] = []
        for low, (word, shift) in enumerate(spare[start : start + bits]):
            if fields and fields[-1].word == word:
                fields[-1] = fields[-1]._replace(width=fields[-1].width + 1)
            else:
                fields.append(Field(word, shift, 1, low))
        quads.append(fields)
    # Quads that share a word follow each other, so that it is not kept in a register for long.
    return sorted(quads, key=lambda fields: (fields[-1].word, len(fields)))


@dataclass(frozen=True)
class Packing(Static):
    """Where a form's parts lie in a record, and how its codes become unsigned bytes."""

    form: Form

    @cached_property
    def groups(self) -> int:
        return self.form.block // GROUP

    @cached_property
    def spans(self) -> int:
        """Per group."""
        return GROUP // self.form.span

    @cached_property
    def has_minimum(self) -> bool:
        return self.form.minimum

    @cached_property
    def factors_at(self) -> int:
        return 2 * (self.form.scale + self.form.minimum)

    @cached_property
    def min_factors_at(self) -> int:
        return self.factors_at + (self.form.factor_bytes == 2) * self.groups * self.spans

    @cached_property
    def words_at(self) -> int:
        return self.factors_at + self.form.factor_bytes * self.groups * self.spans

    @cached_property
    def zero(self) -> int:
        """An unpacked byte is a weight's level plus this."""
        return -min(self.form.levels)

    @cached_property
    def largest(self) -> int:
        return max(self.form.levels) + self.zero

    @cached_property
    def units(self) -> list[tuple[int, int]]:
        """Each unit's offset and size in the record."""
        edges = 0, self.factors_at, self.words_at, self.form.nbytes
        return [
            (at, size)
            for start, end, size in zip(edges, edges[1:], (2, 1, 4), strict=False)
            for at in range(start, end, size)
        ]

    def records(self, blocks: Blocks) -> Bytes:
        count, bits = len(blocks.codes), self.form.bits
        halves = [x[:, None].copy() for x in (blocks.scale, blocks.minimum) if x is not None]
        factors = [x for x in (blocks.factors, blocks.min_factors) if x is not None]
        if self.form.shares_factor_byte:
            factors = [factors[0] | factors[1] << np.uint8(4)]
        quads = np.ascontiguousarray(blocks.codes).view(np.uint32).reshape(count, self.groups, 8)
        words = np.zeros((count, self.groups, bits), np.uint32)
        for quad, fields in enumerate(quad_fields(bits)):
            for word, shift, width, low in fields:
                words[..., word] |= (quads[..., quad] >> low & _byte_mask(width)) << shift
        parts: list[Any] = [*halves, *factors, words.reshape(count, self.groups * bits)]
        return np.concatenate([np.ascontiguousarray(x).view(np.uint8) for x in parts], axis=1)

    def codes(self, panel: Pointer, group: Any, quad: int) -> Tile:
        """Four columns' levels, each plus `zero`, as the bytes of each row's lane."""
        form, within = self.form, Tile.of(group) & self.groups - 1
        words = self._unit(panel, group, "int32", within * 4 * form.bits + self.words_at)
        spaced = form.levels.step - 1 if isinstance(form.levels, range) else 0
        codes = Tile.of(0, "int32")
        for word, shift, width, low in quad_fields(form.bits)[quad]:
            packed, place = load_row(words + word * PANEL_ROWS, COLUMNS), low + spaced
            moved = packed >> shift - place if shift >= place else packed << place - shift
            codes = codes | moved & _byte_mask(width) << place
        if isinstance(form.levels, range):
            return codes
        return look_up_bytes([level + self.zero for level in form.levels], codes)

    def scales(self, panel: Pointer, group: Any, span: int) -> Tile:
        """What each row's levels are multiplied by, in one span of a group."""
        scale = Tile.of(self.form.unit)
        if self.form.factor is not None:
            scale *= self._factor(panel, group, span, False)
        if self.form.scale:
            scale *= load_row(self._unit(panel, group, "float16", 0), COLUMNS)
        return scale

    def minimums(self, panel: Pointer, group: Any, span: int) -> Tile:
        """What is added to each row's scaled levels, where the form has a minimum."""
        minimum = load_row(self._unit(panel, group, "float16", 2 * self.form.scale), COLUMNS)
        if self.form.factor is None:
            return minimum
        return minimum * self._factor(panel, group, span, True)

    def _unit(self, panel: Pointer, group: Any, dtype: str, at: Any) -> Pointer:
        """The unit at byte `at` of the record that holds this group."""
        block = Tile.of(group) >> self.groups.bit_length() - 1
        return pointer_to(dtype, panel + (block * self.form.nbytes + at) * PANEL_ROWS)

    def _factor(self, panel: Pointer, group: Any, span: int, of_minimum: bool) -> Tile:
        kind, start = self.form.factor, self.min_factors_at if of_minimum else self.factors_at
        at = (Tile.of(group) & self.groups - 1) * self.spans + span + start
        dtype = "int8" if kind is Factor.INT8 else "uint8"
        byte = load_row(self._unit(panel, group, dtype, at), COLUMNS)
        if kind is Factor.E8M0:
            return where(byte < 2, (byte + 1) << 21, (byte - 1) << 23).bits_as("float32")
        if kind is Factor.UE4M3:
            size = byte & 0x7F
            normal = ((size << 20) + (119 << 23)).bits_as("float32")
            return where(byte == 0x7F, 0, where(size < 8, size.to("float32") * 2.0**-10, normal))
        if kind is Factor.UINT4:
            byte = byte >> 4 if of_minimum else byte & 15
        return byte.to("float32")


def _byte_mask(width: int) -> int:
    return ((1 << width) - 1) * 0x01010101


@dataclass(frozen=True)
class Unpacked(Packing):
    """A panel's working copy: for each group, its codes as bytes and the rest as float32."""

    @cached_property
    def group_nbytes(self) -> int:
        return 4 * (QUADS + self.spans * (1 + self.has_minimum)) * PANEL_ROWS

    def place(self, panel: Pointer, group: Any, dtype: str, part: int) -> Pointer:
        return pointer_to(
            dtype, panel + (Tile.of(group) * self.group_nbytes + 4 * part * PANEL_ROWS)
        )

    def codes(self, panel: Pointer, group: Any, quad: int) -> Tile:
        return load_row(self.place(panel, group, "int32", quad), COLUMNS)

    def scales(self, panel: Pointer, group: Any, span: int) -> Tile:
        return load_row(self.place(panel, group, "float32", QUADS + span), COLUMNS)

    def minimums(self, panel: Pointer, group: Any, span: int) -> Tile:
        return self.scales(panel, group, self.spans + span)


@primitive
def unpack_group(copy: Unpacked, source: Pointer, group: int, target: Pointer) -> None:
    packing, spans = Packing(copy.form), range(copy.spans)
    parts = chain(
        (packing.codes(source, group, quad) for quad in range(QUADS)),
        (packing.scales(source, group, span) for span in spans),
        (packing.minimums(source, group, span) for span in spans if copy.has_minimum),
    )
    for at, part in enumerate(parts):
        store_tile(copy.place(target, group, part.kind, at), part, 0)

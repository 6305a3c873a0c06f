"""Quantized weights as the CPU stores them: panels in which each lane is one weight row.

One block of a row becomes a record, which is made of units. Its form may lack any but the last:

    | scale   | minimum | factors     | min factors | words of codes |
    | 2 bytes | 2 bytes | 1 byte each | 1 byte each | 4 bytes each   |

A panel interleaves the records of `PANEL_ROWS` rows unit by unit, so one load fetches a unit for a
whole register of rows, and a product reads its panel as one stream:

    | scale of rows 0, 1, ... | minimum of rows 0, 1, ... | ... | word 0 of rows 0, 1, ... | ...

If rows have scales of their own, those follow the last block, as float32.

A quad is four adjacent columns, which one byte-product instruction takes at once. Each of its codes
lies at the same bits of one byte of a word, so one shift and one mask unpack all four. A group's
eight quads, a to h, fill as many words as a code has bits. One byte of each word, high bit first:

    4 bits:  bbbbaaaa  ddddcccc  ffffeeee  hhhhgggg
    3 bits:  eebbbaaa  hedddccc  hhgggfff       (e and h are pieced together from the spare bits)
"""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from math import log2
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
COLUMNS = 4 if LANES == 4 and TARGET.registers == 32 else 2
"""Registers that hold one unit of all of a panel's rows."""
PANEL_ROWS = COLUMNS * LANES


class Field(NamedTuple):
    """Some adjacent bits of a quad's codes, and where they lie in each byte of a word."""

    word: int
    byte_bit: int
    width: int
    code_bit: int
    """The field starts at this bit of a code, and at `byte_bit` of a byte."""


@cache
def quad_fields(bits: int) -> list[list[Field]]:
    """Where each quad lies in a group's words. As many as can be are whole, to unpack cheaply."""
    words, whole_per_word = range(bits), 8 // bits
    quads = [[Field(word, at * bits, bits, 0)] for word in words for at in range(whole_per_word)]
    spare_bits = [(word, bit) for word in words for bit in range(whole_per_word * bits, 8)]
    for start in range(0, len(spare_bits), bits):
        quads.append(_as_fields(spare_bits[start : start + bits]))
    # Quads that share a word follow each other, so that it is not kept in a register for long.
    return sorted(quads, key=lambda fields: (fields[-1].word, len(fields)))


def _as_fields(places: list[tuple[int, int]]) -> list[Field]:
    """One field for each word, from the word and bit at which each bit of a code lies."""
    fields: list[Field] = []
    for code_bit, (word, byte_bit) in enumerate(places):
        if fields and fields[-1].word == word:
            fields[-1] = fields[-1]._replace(width=fields[-1].width + 1)
        else:
            fields.append(Field(word, byte_bit, 1, code_bit))
    return fields


def _move_bits(words: Any, width: int, source: int, target: int) -> Any:
    """In each byte, move `width` bits from bit `source` to bit `target`, and clear the others."""
    moved = words >> (source - target) if source >= target else words << (target - source)
    in_one_byte = ((1 << width) - 1) << target
    return moved & (in_one_byte * 0x01010101)


@dataclass(frozen=True)
class Packing(Static):
    """Where a form's parts lie in a record, and how its codes become unsigned bytes."""

    form: Form

    @cached_property
    def groups(self) -> int:
        """Per block. It is a power of two."""
        return self.form.block // GROUP

    @cached_property
    def spans(self) -> int:
        """Per group. A span is the weights that share a factor."""
        return GROUP // self.form.span

    @cached_property
    def has_minimum(self) -> bool:
        return self.form.minimum

    # Where each part starts in a record, in bytes. The scale is at 0.

    @cached_property
    def minimum_at(self) -> int:
        return 2 if self.form.scale else 0

    @cached_property
    def factors_at(self) -> int:
        return self.minimum_at + (2 if self.form.minimum else 0)

    @cached_property
    def min_factors_at(self) -> int:
        have_their_own_bytes = self.form.factor_bytes == 2
        return self.factors_at + (self.groups * self.spans if have_their_own_bytes else 0)

    @cached_property
    def words_at(self) -> int:
        return self.factors_at + self.form.factor_bytes * self.groups * self.spans

    @cached_property
    def zero(self) -> int:
        """An unpacked byte is a weight's level plus this. It is 128 if they need all 8 bits."""
        levels = self.form.levels
        return 128 if max(levels) - min(levels) > 127 else -min(levels)

    @cached_property
    def largest(self) -> int:
        """Of the unpacked bytes."""
        return max(self.form.levels) + self.zero

    @cached_property
    def units(self) -> list[tuple[int, int]]:
        """Each unit's offset and size in the record."""
        halves = [(at, 2) for at in range(0, self.factors_at, 2)]
        factors = [(at, 1) for at in range(self.factors_at, self.words_at)]
        words = [(at, 4) for at in range(self.words_at, self.form.nbytes, 4)]
        return halves + factors + words

    def records(self, blocks: Blocks) -> Bytes:
        """Each block's record, as a row of bytes."""
        halves = [x[:, None].copy() for x in (blocks.scale, blocks.minimum) if x is not None]
        factors = [x for x in (blocks.factors, blocks.min_factors) if x is not None]
        if self.form.shares_factor_byte:
            factors = [factors[0] | (factors[1] << np.uint8(4))]
        parts: list[Any] = [*halves, *factors, self._words(blocks.codes)]
        return np.concatenate([np.ascontiguousarray(x).view(np.uint8) for x in parts], axis=1)

    def _words(self, codes: Bytes) -> NDArray[np.uint32]:
        count, bits = len(codes), self.form.bits
        quads = np.ascontiguousarray(codes).view(np.uint32).reshape(count, self.groups, QUADS)
        words = np.zeros((count, self.groups, bits), np.uint32)
        for quad, fields in enumerate(quad_fields(bits)):
            for word, byte_bit, width, code_bit in fields:
                words[..., word] |= _move_bits(quads[..., quad], width, code_bit, byte_bit)
        return words.reshape(count, self.groups * bits)

    # The rest emits a kernel's instructions. `group` counts along the whole row, at run time.

    def codes(self, panel: Pointer, group: Any, quad: int) -> Tile:
        """Four columns' levels, each plus `zero`, as the bytes of each row's lane."""
        levels, bits = self.form.levels, self.form.bits
        group_at = self._within_block(group) * 4 * bits + self.words_at
        words = self._unit(panel, group, "int32", group_at)
        # Levels that are 2 apart are the codes doubled, so those land one bit higher.
        doubling = 1 if isinstance(levels, range) and levels.step == 2 else 0
        codes = Tile.of(0, "int32")
        for word, byte_bit, width, code_bit in quad_fields(bits)[quad]:
            packed = load_row(words + word * PANEL_ROWS, COLUMNS)
            codes |= _move_bits(packed, width, byte_bit, code_bit + doubling)
        if isinstance(levels, range):
            return codes
        return look_up_bytes([level + self.zero for level in levels], codes)

    def scales(self, panel: Pointer, group: Any, span: int) -> Tile:
        """What each row's levels are multiplied by, in one span of a group."""
        scale = Tile.of(self.form.unit)
        if self.form.factor is not None:
            scale *= self._factor(panel, group, span, of_minimum=False)
        if self.form.scale:
            scale *= load_row(self._unit(panel, group, "float16", 0), COLUMNS)
        return scale

    def row_scales(self, panel: Pointer, groups: Any) -> Tile:
        """What all of each row is multiplied by, where the form has that."""
        return load_row(self._unit(panel, groups, "float32", 0), COLUMNS)

    def minimums(self, panel: Pointer, group: Any, span: int) -> Tile:
        """What is added to each row's scaled levels, where the form has a minimum."""
        minimum = load_row(self._unit(panel, group, "float16", self.minimum_at), COLUMNS)
        if self.form.factor is None:
            return minimum
        return minimum * self._factor(panel, group, span, of_minimum=True)

    def _within_block(self, group: Any) -> Tile:
        return Tile.of(group) & (self.groups - 1)

    def _unit(self, panel: Pointer, group: Any, dtype: str, at: Any) -> Pointer:
        """The unit at byte `at` of the record that holds this group."""
        block = Tile.of(group) >> int(log2(self.groups))
        return pointer_to(dtype, panel + (block * self.form.nbytes + at) * PANEL_ROWS)

    def _factor(self, panel: Pointer, group: Any, span: int, of_minimum: bool) -> Tile:
        kind = self.form.factor
        start = self.min_factors_at if of_minimum else self.factors_at
        at = self._within_block(group) * self.spans + span + start
        dtype = "int8" if kind is Factor.INT8 else "uint8"
        byte = load_row(self._unit(panel, group, dtype, at), COLUMNS)
        if kind is Factor.E8M0:
            return _from_e8m0(byte)
        if kind is Factor.UE4M3:
            return _from_ue4m3(byte)
        if kind is Factor.UINT4:
            byte = byte >> 4 if of_minimum else byte & 15
        return byte.to("float32")


def _from_e8m0(byte: Tile) -> Tile:
    """`2 ** (byte - 128)`, built as a float32's bits. The two smallest are subnormal."""
    subnormal, normal = (byte + 1) << 21, (byte - 1) << 23
    return where(byte < 2, subnormal, normal).bits_as("float32")


def _from_ue4m3(byte: Tile) -> Tile:
    """Half of a float with 4 bits of exponent and 3 of fraction. 0x7F is 0."""
    size = byte & 0x7F
    rebias = 127 - 7 - 1  # To float32's exponent bias from 7, and one less to halve it.
    normal = ((size << 20) + (rebias << 23)).bits_as("float32")
    subnormal = size.to("float32") * 2.0**-10
    return where(byte == 0x7F, 0, where(size < 8, subnormal, normal))


@dataclass(frozen=True)
class Unpacked(Packing):
    """A panel's working copy, with a byte for each code and a float32 for each of the rest.

    Each group has these units, of four bytes for each row:

        | the codes of each quad | the scale of each span | the minimum of each span, if any |
    """

    @cached_property
    def group_nbytes(self) -> int:
        units = QUADS + self.spans + (self.spans if self.has_minimum else 0)
        return units * 4 * PANEL_ROWS

    def place(self, panel: Pointer, group: Any, dtype: str, unit: int) -> Pointer:
        offset = Tile.of(group) * self.group_nbytes + unit * 4 * PANEL_ROWS
        return pointer_to(dtype, panel + offset)

    def codes(self, panel: Pointer, group: Any, quad: int) -> Tile:
        return load_row(self.place(panel, group, "int32", quad), COLUMNS)

    def scales(self, panel: Pointer, group: Any, span: int) -> Tile:
        return load_row(self.place(panel, group, "float32", QUADS + span), COLUMNS)

    def minimums(self, panel: Pointer, group: Any, span: int) -> Tile:
        return load_row(self.place(panel, group, "float32", QUADS + self.spans + span), COLUMNS)


@primitive
def unpack_group(copy: Unpacked, source: Pointer, group: int, target: Pointer) -> None:
    """Copy one group from the panel at `source` to its working copy at `target`."""
    packing, spans = Packing(copy.form), range(copy.spans)
    # These are lazy, so that each unit is stored before the next takes registers.
    units = chain(
        (packing.codes(source, group, quad) for quad in range(QUADS)),
        (packing.scales(source, group, span) for span in spans),
        (packing.minimums(source, group, span) for span in spans if copy.has_minimum),
    )
    for index, unit in enumerate(units):
        store_tile(copy.place(target, group, unit.kind, index), unit, 0)

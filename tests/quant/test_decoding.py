import struct

import gguf
import numpy as np
import pytest

from treadle import DTypeError, QuantType, ShapeError, quant

UNKNOWN_TO_GGUF = {QuantType.Q1_0, QuantType.Q2_0, QuantType.INT8}
KNOWN_TO_GGUF = [qtype for qtype in QuantType if qtype not in UNKNOWN_TO_GGUF]


def random_blocks(qtype, count):
    return np.random.default_rng(0).integers(0, 256, (count, quant.FORMATS[qtype].nbytes), np.uint8)


def block(scale, payload):
    return np.frombuffer(np.float16(scale).tobytes() + payload, np.uint8)


@pytest.mark.parametrize("qtype", KNOWN_TO_GGUF, ids=str)
def test_any_bytes_decode_exactly_as_the_gguf_package_does(qtype):
    raw = random_blocks(qtype, 2048)  # Enough to reach every scale byte and code-book entry.
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(raw, gguf.GGMLQuantizationType[qtype.name])
    np.testing.assert_array_equal(quant.dequantize(raw, qtype), expected.reshape(-1), strict=True)


@pytest.mark.parametrize("container", [bytes, bytearray, memoryview, np.asarray])
@pytest.mark.parametrize("qtype", ["q8_0", "Q8_0", 8, QuantType.Q8_0], ids=repr)
def test_blocks_and_formats_may_be_given_in_any_form(container, qtype):
    raw = container(block(0.5, bytes(range(32))))
    assert quant.dequantize(raw, qtype).tolist() == [code / 2 for code in range(32)]
    assert quant.dequantize(raw[:0], qtype).tolist() == []
    assert quant.row_nbytes(qtype, 64) == 68


def test_what_is_not_whole_blocks_is_refused():
    with pytest.raises(ShapeError, match="35 bytes are not whole Q8_0 blocks"):
        quant.dequantize(bytes(35), "q8_0")
    for data in np.ones(34, np.float32), "text":
        with pytest.raises(DTypeError, match="expected bytes"):
            quant.dequantize(data, "q8_0")


def test_q1_0_is_a_scale_and_then_signs_lowest_first():
    raw = np.concatenate([block(2, b"\x06" + b"\0" * 14 + b"\x80"), block(0.5, b"\xff" * 16)])
    expected = [-2, 2, 2] + [-2] * 124 + [2] + [0.5] * 128
    assert quant.dequantize(raw, QuantType.Q1_0).tolist() == expected


def test_q2_0_is_a_scale_and_then_two_bit_codes_lowest_first():
    raw = block(0.5, bytes([0b11_10_01_00] + [0b01_01_01_01] * 14 + [0b00_01_01_11]))
    expected = [-0.5, 0, 0.5, 1] + [0] * 56 + [1, 0, 0, -0.5]
    assert quant.dequantize(raw, QuantType.Q2_0).tolist() == expected


def test_int8_is_a_float32_scale_and_then_a_byte_for_each_weight():
    raw = struct.pack("<f3bf3b", 0.5, 1, -128, 127, 2.0, 0, -1, 3)
    assert quant.dequantize(raw, "int8", 3).tolist() == [0.5, -64, 63.5, 0, -2, 6]
    assert quant.quantize([[63.5, -1, 0.2]], "int8").tobytes() == struct.pack(
        "<f3b", 0.5, 127, -2, 0
    )
    with pytest.raises(ShapeError, match="INT8 needs the length of a row"):
        quant.dequantize(raw, "int8")
    with pytest.raises(ShapeError, match="14 bytes are not whole INT8 rows"):
        quant.dequantize(raw, "int8", 4)


@pytest.mark.parametrize("count", [0, 1, 50])
@pytest.mark.parametrize("qtype", QuantType, ids=str)
def test_decoded_parts_are_what_the_form_declares(qtype, count):
    form, decode = quant.FORMATS[qtype].form, quant.FORMATS[qtype].decode
    blocks = decode(random_blocks(qtype, count))
    halves, factors = ((count,), np.float16), ((count, form.block // form.span), np.uint8)
    assert [part if part is None else (part.shape, part.dtype) for part in blocks] == [
        ((count, form.block), np.uint8),
        halves if form.scale else None,
        halves if form.minimum else None,
        factors if form.factor else None,
        factors if form.factor and form.minimum else None,
    ]
    assert blocks.codes.max(initial=0) < len(form.levels) == 2**form.bits


@pytest.mark.parametrize(
    "qtype", [q for q in QuantType if not q.name.startswith(("IQ1", "IQ2", "IQ3", "TQ1"))], ids=str
)
def test_plain_formats_only_rearrange_bits_and_lose_none(qtype):
    """Backends rely on this to derive their repacking from probes."""
    row = quant.FORMATS[qtype]

    def decoded_bits(raw):
        parts = [part.copy().view(np.uint8) for part in row.decode(raw) if part is not None]
        return np.unpackbits(np.hstack([part.reshape(len(raw), -1) for part in parts]), axis=1)

    base = decoded_bits(np.zeros((1, row.nbytes), np.uint8))
    effects = decoded_bits(np.packbits(np.eye(8 * row.nbytes, dtype=bool), axis=1)) ^ base
    assert effects.any(axis=1).all()
    assert effects.sum(axis=0).max() == 1
    raw = random_blocks(qtype, 8)
    np.testing.assert_array_equal(decoded_bits(raw), np.unpackbits(raw, axis=1) @ effects ^ base)


def test_a_row_must_be_whole_blocks():
    assert quant.row_nbytes(QuantType.Q1_0, 256) == 36
    with pytest.raises(ShapeError, match="multiples of 128, not of 192"):
        quant.row_nbytes(QuantType.Q1_0, 192)

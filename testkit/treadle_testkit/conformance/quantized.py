"""Quantized weights: storage, lookups and products."""

from typing import Any

import numpy as np
import pytest

from treadle import quant
from treadle_interfaces import (
    ComputeBackend,
    DataType,
    QuantizedTensor,
    QuantType,
    ShapeError,
    UnsupportedError,
)
from treadle_testkit.conformance.base import Suite, needs
from treadle_testkit.conformance.placing import place, widened
from treadle_testkit.conformance.samples import Array
from treadle_testkit.helpers import assert_close, random_quantized

MAX_ERROR = 0.006
MAX_PRECISE_ERROR = 0.0005

each_small_format = pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1"])


def random_weight(
    backend: ComputeBackend, qtype: QuantType, *shape: int
) -> tuple[QuantizedTensor, Array]:
    needs(backend, quant_types=[qtype])
    data, values = random_quantized(qtype, shape)
    return backend.weights.put_quantized("w", data, qtype, shape, replace=True), widened(values)


def rounding_bound(x: Array, values: Array) -> float:
    """For each result. `MAX_ERROR` is an average, which only many rows can measure."""
    # Rounding to 8 bits moves each x by at most 1/254 of the largest; these add at random.
    spread = np.abs(x).max(initial=0) / 254 * np.linalg.norm(values, axis=-1).max()
    return float(3 * spread)


def _half(value: float) -> bytes:
    return np.array(value, "<f2").tobytes()


def _zeros_and_ones(backend: ComputeBackend, name: str, row: list[int]) -> QuantizedTensor:
    """One row of 32 weights, exactly."""
    needs(backend, quant_types=[name], ops=["linear"])
    if name == "q8_0":
        data = _half(1) + bytes(row)
    else:
        offset, minimum = (8, b"") if name == "q4_0" else (-min(row), _half(min(row)))
        codes = np.array(row) + offset
        data = _half(1) + minimum + bytes((codes[:16] | (codes[16:] << 4)).tolist())
    return backend.weights.put_quantized("w", data, name, (1, 32), replace=True)


def _product(backend: ComputeBackend, x: Any, weight: QuantizedTensor, **options: Any) -> Array:
    return backend.ops.linear(
        backend.factory.from_numpy(x, "float32"), weight, **options
    ).to_numpy()


def relative_error(actual: Array, expected: Array) -> float:
    assert actual.shape == expected.shape
    return float(np.linalg.norm(widened(actual) - expected) / np.linalg.norm(expected))


class QuantizedTests(Suite):
    def _gaussian(self, *shape: int) -> Array:
        return np.random.default_rng(self.seed).standard_normal(shape, np.float32)

    def test_quantized_weights_are_stored_exactly(
        self, backend: ComputeBackend, qtype: QuantType
    ) -> None:
        weight, values = random_weight(backend, qtype, 19, 512)
        assert (weight.shape, weight.qtype) == ((19, 512), qtype)
        assert_close(weight.dequantize(), values, rtol=0, atol=0)
        # Some formats can spell one value in two ways, so the bytes are compared by meaning.
        read_back = quant.dequantize(np.frombuffer(weight.to_bytes(), np.uint8), qtype, 512)
        assert_close(read_back, values.reshape(-1), rtol=0, atol=0)
        needs(backend, ops=["embedding"])
        ids = np.array([[18, 0], [7, 18]], np.int32)
        assert_close(
            backend.ops.embedding(weight, place(backend, ids)), values[ids], rtol=0, atol=0
        )

    def test_quantized_product_is_accurate(self, backend: ComputeBackend, qtype: QuantType) -> None:
        needs(backend, ops=["linear"])
        weight, values = random_weight(backend, qtype, 2048, 256)
        x = self._gaussian(32, 256)
        result = np.concatenate([_product(backend, rows, weight) for rows in (x[:8], x[8:])])
        assert relative_error(result, x @ values.T) < MAX_ERROR

    def test_quantized_product_takes_any_number_of_rows(
        self, backend: ComputeBackend, qtype: QuantType
    ) -> None:
        needs(backend, ops=["linear"])
        length = 3 * quant.FORMATS[qtype].form.block
        for rows, outputs in (0, 5), (1, 1), (1, 37), (3, 16), (5, 67), (19, 33):
            weight, values = random_weight(backend, qtype, outputs, length)
            x = self._gaussian(rows, length)
            assert_close(_product(backend, x, weight), x @ values.T, atol=rounding_bound(x, values))

    @pytest.mark.parametrize("length", [0, 1, 7, 33, 100, 1001])
    def test_int8_takes_rows_of_any_length(self, backend: ComputeBackend, length: int) -> None:
        needs(backend, ops=["linear", "embedding"])
        stack, values = random_weight(backend, QuantType.INT8, 2, 37, length)
        assert stack.to_bytes() == random_quantized(QuantType.INT8, stack.shape).data
        assert_close(stack.dequantize(), values, rtol=0, atol=0)
        ids = np.array([36, 0], np.int32)
        rows = backend.ops.embedding(stack[1], place(backend, ids))
        assert_close(rows, values[1][ids], rtol=0, atol=0)
        for tokens in 1, 19:
            # Whatever lies past the end of a row must not be read as part of it.
            wider = np.pad(self._gaussian(tokens, length), ((0, 0), (0, 5)), constant_values=np.nan)
            x, expected = place(backend, wider)[:, :length], wider[:, :length] @ values[1].T
            bound = rounding_bound(wider[:, :length], values)
            assert_close(backend.ops.linear(x, stack[1]), expected, atol=bound)
            experts = place(backend, np.ones((tokens, 1), np.int32))
            chosen = backend.ops.linear(x, stack, experts=experts)
            assert_close(chosen, expected[:, None], atol=bound)

    @pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
    def test_a_packed_matrix_gives_the_same_product(
        self, backend: ComputeBackend, dtype: str
    ) -> None:
        needs(backend, ops=["linear"], dtypes=[dtype])
        for outputs, inputs in (1, 1), (70, 45), (33, 600):
            values = self._gaussian(outputs, inputs).astype(DataType(dtype).numpy)
            backend.weights.put("w", values, replace=True)
            weight, bias = backend.weights.pack("w"), np.arange(outputs, dtype=np.float32)
            assert (weight.shape, weight.dtype) == (values.shape, dtype)
            for rows in (), (0,), (3,), (2, 17):
                x = self._gaussian(*rows, inputs)
                result = backend.ops.linear(place(backend, x), weight, place(backend, bias))
                assert_close(result, x @ widened(values).T + bias, atol=1e-4)

    def test_a_stack_is_indexed_by_expert(self, backend: ComputeBackend, qtype: QuantType) -> None:
        needs(backend, ops=["linear"])
        stack, values = random_weight(backend, qtype, 3, 21, 256)
        assert_close(stack.dequantize(), values, rtol=0, atol=0)
        x = self._gaussian(2, 256)
        for expert in 1, -1:
            result = _product(backend, x, stack[expert], precise=True)
            assert relative_error(result, x @ values[expert].T) < MAX_PRECISE_ERROR
        with pytest.raises(ShapeError, match="Index the stack"):
            _product(backend, x, stack)

    @pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
    def test_quantized_product_takes_bias_strides_and_any_float(
        self, backend: ComputeBackend, dtype: str
    ) -> None:
        needs(backend, ops=["linear"], dtypes=[dtype])
        weight, values = random_weight(backend, QuantType.Q8_0, 35, 96)
        x = backend.factory.from_numpy(self._gaussian(2, 3, 192), dtype)[::-1, :, ::2]
        bias = backend.factory.from_numpy(np.arange(35.0))
        result = backend.ops.linear(x, weight, bias, precise=True)
        assert result.dtype == dtype
        assert_close(result, widened(x.to_numpy()) @ values.T + np.arange(35), atol=0.01)

    @each_small_format
    @pytest.mark.parametrize("outliers", [1, 3])
    def test_outliers_do_not_erase_their_neighbours(
        self, backend: ComputeBackend, name: str, outliers: int
    ) -> None:
        weight = _zeros_and_ones(backend, name, [0] * outliers + [1] * (32 - outliers))
        x = [1000] * outliers + [1] * (32 - outliers)
        assert_close(_product(backend, x, weight), [32 - outliers], rtol=0.02)

    @each_small_format
    def test_block_sums_do_not_overflow(self, backend: ComputeBackend, name: str) -> None:
        weight = _zeros_and_ones(backend, name, [1] * 32)
        assert_close(_product(backend, [3000] * 32, weight), [96000], rtol=1e-4)

    @pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_k"])
    @pytest.mark.parametrize("size", [1e-38, 1e-37, 1e-20, 1e20, 1e36, 5e37])
    def test_quantized_product_is_accurate_on_activations_of_any_size(
        self, backend: ComputeBackend, name: str, size: float
    ) -> None:
        needs(backend, quant_types=[name], ops=["linear"])
        qtype, shape = QuantType.parse(name), (128, 256)
        data = quant.quantize(self._gaussian(*shape) / 50, qtype)
        weight = backend.weights.put_quantized("w", data, qtype, shape)
        values = widened(quant.dequantize(data, qtype)).reshape(shape)
        x = self._gaussian(shape[1], 18).T * np.float32(size)
        for rows in x[:2], x[2:]:  # A backend may have one kernel for few rows and one for many.
            expected = widened(rows) @ values.T
            assert relative_error(_product(backend, rows, weight), expected) < MAX_ERROR

    @each_small_format
    @pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
    def test_a_row_that_is_not_finite_spoils_only_itself(
        self, backend: ComputeBackend, name: str, poison: float
    ) -> None:
        needs(backend, ops=["linear"])
        weight, _ = random_weight(backend, QuantType.parse(name), 9, 64)
        x = self._gaussian(3, 64)
        x[2] = 0
        clean = _product(backend, x, weight)
        x[1, 40] = poison
        result = _product(backend, x, weight)
        assert not np.isfinite(result[1]).any()
        assert_close(result[::2], [clean[0], np.zeros(9)], rtol=0, atol=0)

    def test_q1_0_gives_known_values(self, backend: ComputeBackend) -> None:
        needs(backend, quant_types=["q1_0"], ops=["linear"])
        on, off, ones = b"\xff" * 16, bytes(16), np.ones(128)
        for data, x, expected in (
            (_half(1) + on, np.arange(128), [8128]),
            (_half(1) + off, ones, [-128]),
            (_half(2) + on + _half(0.5) + off, ones, [256, -64]),
            (_half(1) + on + _half(1) + off, np.ones(256), [0]),
            (_half(1) + b"\x01" + off[1:], np.eye(128)[:2], [[1], [-1]]),
        ):
            shape = len(data) // 18 * 128 // x.shape[-1], x.shape[-1]
            weight = backend.weights.put_quantized("w", data, "q1_0", shape, replace=True)
            assert_close(_product(backend, x, weight), expected, rtol=1 / 8128, atol=1e-3)
        with pytest.raises(ShapeError):
            _product(backend, np.ones(64), weight)
        with pytest.raises(ShapeError):
            backend.weights.put_quantized("odd", _half(1) + on, "q1_0", (2, 64))

    def test_unclaimed_formats_are_refused(self, backend: ComputeBackend) -> None:
        for qtype in set(QuantType) - backend.capabilities().supported_quant_types:
            data = bytes(quant.row_nbytes(qtype, 256))
            with pytest.raises(UnsupportedError, match=qtype.name):
                backend.weights.put_quantized("w", data, qtype, (1, 256))

"""`weights.pack`, on the backend that rearranges."""

import anyio
import numpy as np
import pytest

from treadle import DTypeError, GraphError

RANDOM = np.random.default_rng(0)
MATRIX, ROWS = (RANDOM.standard_normal(shape, np.float32) for shape in ((128, 700), (41, 700)))


def test_the_packed_matrix_takes_the_place_of_the_original(cpu):
    cpu.weights.put("w", MATRIX, replace=True)
    before = cpu.memory.info().used
    packed = cpu.weights.pack("w")
    assert cpu.memory.info().used == before
    assert cpu.weights["w"] is packed is cpu.weights.pack("w")


def test_a_row_has_the_same_bits_in_any_batch_and_in_a_graph(cpu):
    cpu.weights.put("w", MATRIX, replace=True)
    weight, x = cpu.weights.pack("w"), cpu.factory.from_numpy(ROWS)

    def layer(x):
        return cpu.ops.gelu(cpu.ops.linear(x, weight)) * cpu.ops.linear(x * 2, weight)

    whole = layer(x).to_numpy()
    with cpu.compile(layer) as compiled:
        for count in 1, 5, 6, 25, 41:
            np.testing.assert_array_equal(layer(x[-count:]).to_numpy(), whole[-count:])
            np.testing.assert_array_equal(compiled(x[-count:]).to_numpy(), whole[-count:])


def test_nothing_else_reads_a_packed_matrix(cpu):
    plain = cpu.weights.put("w", MATRIX, replace=True)
    x = cpu.factory.from_numpy(ROWS)
    graph = anyio.run(cpu.capture, lambda x: cpu.ops.linear(x, cpu.weights["w"]), x)
    packed = cpu.weights.pack("w")
    for misuse in (
        lambda: cpu.ops.linear(packed, plain),
        lambda: cpu.ops.matmul(x, packed, transpose_b=True),
        lambda: cpu.ops.concat([plain, packed]),
        lambda: cpu.ops.transpose(packed, 0, 1),
        lambda: cpu.ops.embedding(packed, cpu.factory.arange(2)),
        lambda: cpu.factory.from_tensor(packed),
    ):
        with pytest.raises(DTypeError):
            misuse()
    with pytest.raises(AttributeError, match=r"before weights\.pack"):
        packed.tolist()
    with pytest.raises(GraphError, match="has been replaced"):
        graph(x)
    np.testing.assert_array_equal(plain.to_numpy(), MATRIX)

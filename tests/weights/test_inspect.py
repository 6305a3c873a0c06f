import gguf
import numpy as np
import pytest

from treadle import DataType, QuantType, quant
from treadle.core.layout import quantized
from treadle.weights import TensorInfo, inspect
from weights.writers import Q8_0, gaussian, gguf_bytes, write_gguf, write_safetensors


def test_inspect_lists_tensors_as_stored_and_as_they_would_load(tmp_path):
    tensors = {"up": (gguf.quantize(gaussian(32, 64), Q8_0), Q8_0), "ids": np.ones(32, np.int16)}
    path = write_gguf(tmp_path / "m.gguf", tensors)
    model = inspect(path)
    assert model.tensors == {
        "up": TensorInfo((32, 64), path, "Q8_0", 64 * 34, QuantType.Q8_0, 64 * 34),
        "ids": TensorInfo((32,), path, "I16", 64, DataType.INT32, 128),
    }
    assert (model.parameters, model.file_nbytes, model.memory) == (2080, 2240, 2304)
    assert model.metadata == {"general.architecture": "llama"}


def test_inspect_reads_no_tensor_data(tmp_path):
    """Reading this sparse terabyte would not end."""
    with (tmp_path / "m.gguf").open("wb") as file:
        size = file.write(gguf_bytes([], [(b"w", (1 << 19, 1 << 19), 0, 0)]))
        file.truncate(size + (1 << 40))
    assert inspect(tmp_path / "m.gguf").memory == 1 << 40
    assert inspect(tmp_path / "m.gguf", quantize="q8_0").memory == (1 << 38) // 32 * 34


@pytest.mark.asyncio
@pytest.mark.parametrize("quantize", [None, "q8_0", "q4_k"])
async def test_the_estimate_is_what_loading_takes(backend, tmp_path, quantize):
    tensors = {"a": gaussian(256, 512), "b": gaussian(512, 96), "norm": gaussian(96)}
    path = write_safetensors(tmp_path / "m.safetensors", tensors)
    await backend.weights.load(path, quantize=quantize)
    assert inspect(path, quantize).memory == pytest.approx(backend.memory.info().used, rel=0.02)


@pytest.mark.asyncio
@pytest.mark.parametrize("qtype", [q for q in QuantType if q is not QuantType.INT8], ids=str)
async def test_the_estimate_allows_for_formats_that_widen(backend, tmp_path, qtype):
    data = bytes(256 * quant.row_nbytes(qtype, 1024))
    (tmp_path / "m").write_bytes(gguf_bytes([], [(b"w", (1024, 256), qtype, 0)], data))
    actual = backend.dispatcher.stored_nbytes(quantized((256, 1024), qtype))
    assert inspect(tmp_path / "m").memory == pytest.approx(actual, rel=0.02)

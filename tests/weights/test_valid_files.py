import json
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest

import treadle
from treadle import QuantType, quant
from treadle.weights import inspect
from weights.writers import (
    Q8_0,
    described,
    gaussian,
    gguf_bytes,
    safetensors_bytes,
    string,
    write_gguf,
    write_safetensors,
    write_sharded,
)

A, B, C = (gaussian(3, 5, seed=seed) for seed in range(3))


def assert_holds(backend, **arrays):
    assert set(backend.weights) == set(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(backend.weights[name].to_numpy(), array, name, strict=True)


@pytest.mark.asyncio
async def test_safetensors_types_load_exactly(backend, tmp_path):
    kept = {name: np.array([[0, 1, 127]], name) for name in map(str, treadle.DataType)}
    kept |= {"scalar": np.array(2.5, np.float32), "empty": np.zeros((0, 3), np.float32)}
    changed = {
        "float64": ([0.1, -np.inf, np.nan], "float32"),
        "int16": ([-32768, 32767], "int32"),
        "uint16": ([65535], "int32"),
        "uint64": ([2**63 - 1], "int64"),
    }
    written = {name: np.array(values, name) for name, (values, _) in changed.items()}
    path = write_safetensors(tmp_path / "m.safetensors", kept | written, {"format": "pt"})
    assert await backend.weights.load(path) == {"format": "pt"}
    assert_holds(backend, **kept, **{name: np.array(*pair) for name, pair in changed.items()})


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("F8_E4M3", ml_dtypes.float8_e4m3fn),
        ("F8_E4M3FNUZ", ml_dtypes.float8_e4m3fnuz),
        ("F8_E5M2", ml_dtypes.float8_e5m2),
        ("F8_E5M2FNUZ", ml_dtypes.float8_e5m2fnuz),
        ("F8_E8M0", ml_dtypes.float8_e8m0fnu),
    ],
)
async def test_every_float8_value_widens_exactly(backend, tmp_path, name, dtype):
    data = bytes(range(256))
    (tmp_path / "m").write_bytes(safetensors_bytes({"w": described(name, [256], 0, 256)}, data))
    await backend.weights.load(tmp_path / "m")
    expected = [float(value) for value in np.frombuffer(data, dtype)]
    np.testing.assert_array_equal(backend.weights["w"].tolist(), expected)


@pytest.mark.asyncio
async def test_safetensors_may_be_unaligned_unordered_and_padded(backend, tmp_path):
    header = {"b": described("F32", [3, 5], 3, 63), "a": described("BOOL", [3], 0, 3)}
    text = b" " + json.dumps(header | {"__metadata__": None}).encode() + b"\n "
    (tmp_path / "m").write_bytes(safetensors_bytes(text, b"\0\1\7" + B.tobytes()))
    assert await backend.weights.load(tmp_path / "m") == {}
    assert_holds(backend, a=np.array([False, True, True]), b=B)
    assert backend.weights["a"].to_numpy().tobytes() == b"\0\1\1"


@pytest.mark.asyncio
@pytest.mark.parametrize("alignment", [8, 32, 4096])
async def test_gguf_tensors_load_row_major_at_any_alignment(backend, tmp_path, alignment):
    kept = {name: gaussian(3, 5, dtype=name) for name in ("float32", "float16", "int8", "int64")}
    bfloat16, blocks = A.astype(ml_dtypes.bfloat16), gguf.quantize(gaussian(64), Q8_0)
    others = {
        "bfloat16": (bfloat16.view(np.uint8), gguf.GGMLQuantizationType.BF16),
        "vector": (blocks, Q8_0),
        "int16": np.array([-3], np.int16),
        "float64": A.astype(np.float64),
    }
    path = write_gguf(tmp_path / "m", kept | others, lambda w: w.add_custom_alignment(alignment))
    await backend.weights.load(path)
    vector, int16 = gguf.dequantize(blocks, Q8_0), np.array([-3], np.int32)
    assert_holds(backend, **kept, bfloat16=bfloat16, vector=vector, int16=int16, float64=A)


@pytest.mark.parametrize("tensors", [{}, {"a": A}, {"a": A, "empty": A[:0]}], ids=len)
def test_a_gguf_may_end_with_or_without_its_padding(tmp_path, tensors):
    path = write_gguf(tmp_path / "m", tensors, lambda writer: writer.add_custom_alignment(4096))
    assert path.stat().st_size % 4096 == 0
    assert list(inspect(path).tensors) == list(tensors)
    path.write_bytes(path.read_bytes()[:-2000])
    assert list(inspect(path).tensors) == list(tensors)


@pytest.mark.asyncio
@pytest.mark.parametrize(("version", "size"), [(1, "I"), (2, "Q"), (3, "Q")])
async def test_every_gguf_version_loads(backend, tmp_path, version, size):
    words = struct.pack(f"<I{size}", 8, 2) + string(b"ab", size) + string(b"\xff", size)
    content = gguf_bytes([(b"words", 9, words)], [(b"a", (5, 3), 0, 0)], A.tobytes(), version)
    (tmp_path / "m").write_bytes(content)
    assert await backend.weights.load(tmp_path / "m") == {"words": ["ab", "\udcff"]}
    assert_holds(backend, a=A)


@pytest.mark.exhaustive
@pytest.mark.asyncio
@pytest.mark.parametrize("qtype", [q for q in QuantType if q is not QuantType.INT8], ids=str)
async def test_every_block_format_loads_with_its_values_intact(backend, tmp_path, qtype):
    rng, shape = np.random.default_rng(0), (2, 19, 512)
    raw = rng.integers(0, 256, quant.row_nbytes(qtype, 2 * 19 * 512), np.uint8)
    (tmp_path / "m").write_bytes(gguf_bytes([], [(b"w", shape[::-1], qtype, 0)], raw.tobytes()))
    await backend.weights.load(tmp_path / "m")
    loaded = np.stack([backend.weights["w"][at].dequantize().to_numpy() for at in range(2)])
    np.testing.assert_array_equal(loaded, quant.dequantize(raw, qtype).reshape(shape))
    assert backend.weights["w"].to_bytes() == raw.tobytes()


def test_gguf_metadata_is_plain_python(tmp_path):
    scalars = {"uint8": 255, "int8": -128, "uint16": 65535, "int16": -32768, "uint32": 2**32 - 1}
    scalars |= {"int32": -(2**31), "uint64": 2**64 - 1, "int64": -(2**63), "bool": True}
    scalars |= {"float32": 0.5, "float64": 0.1, "string": "naïve 模型"}
    arrays = {"ints": [1, -2], "floats": [0.25], "nested": [["a"], ["b", ""]]}
    arrays["tokens"] = [f"Ġ{at}" for at in range(262_000)]

    def describe(writer):
        for kind, value in scalars.items():
            getattr(writer, f"add_{kind}")(kind, value)
        for key, values in arrays.items():
            writer.add_array(key, values)

    metadata = inspect(write_gguf(tmp_path / "vocabulary.gguf", {}, describe)).metadata
    expected = {"general.architecture": "llama", **scalars, **arrays}
    assert json.dumps(metadata) == json.dumps(expected)


@pytest.mark.asyncio
@pytest.mark.parametrize("name", ["m-00001-of-00003.gguf", "m-00003-of-00003.gguf", ""])
async def test_a_split_gguf_loads_from_any_shard_or_its_folder(backend, tmp_path, name):
    tensors = {"a": A, "b": B, "c": C}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=2, small_first_shard=True)
    metadata = await backend.weights.load(tmp_path / name)
    assert (metadata["general.architecture"], metadata["split.no"]) == ("llama", 0)
    assert_holds(backend, **tensors)


@pytest.mark.asyncio
@pytest.mark.parametrize("name", ["model.safetensors.index.json", ""])
async def test_sharded_safetensors_load_from_the_index_or_its_folder(backend, tmp_path, name):
    write_sharded(tmp_path, [{"a": A, "c": A}, {"b": B, "c": C}])
    write_safetensors(tmp_path / "consolidated.safetensors", {"other": A})
    assert await backend.weights.load(tmp_path / name) == {"format": "pt"}
    assert_holds(backend, a=A, b=B, c=C)


def test_without_an_index_a_folder_means_every_shard_and_a_file_only_itself(tmp_path):
    shards = write_sharded(tmp_path, [{"a": A}, {"b": B}])
    (tmp_path / "model.safetensors.index.json").unlink()
    (tmp_path / "._model.safetensors").write_bytes(b"left by macOS")
    assert list(inspect(tmp_path).tensors) == ["a", "b"]
    assert list(inspect(shards[1]).tensors) == ["b"]


@pytest.mark.asyncio
async def test_a_cache_of_links_with_spaces_and_accents_loads(backend, tmp_path):
    snapshot = tmp_path / "mon modèle [v2]"
    snapshot.mkdir()
    write_gguf(snapshot / "é m.gguf", {"a": A, "b": B}, split_max_tensors=1)
    for at, shard in enumerate(sorted(snapshot.iterdir())):
        shard.rename(tmp_path / f"blob{at}")
        shard.symlink_to(f"../blob{at}")
    await backend.weights.load(str(snapshot / "é m-00001-of-00002.gguf"))
    assert_holds(backend, a=A, b=B)

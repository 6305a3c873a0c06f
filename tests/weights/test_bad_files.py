import contextlib
import io
import json
import os
import pickle
import struct
import tracemalloc
import zipfile

import gguf
import numpy as np
import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle import MissingFileError, WeightFileError
from treadle.weights import inspect
from weights.writers import (
    Q8_0,
    described,
    gaussian,
    gguf_bytes,
    safetensors_bytes,
    write_gguf,
    write_safetensors,
    write_sharded,
)

A = gaussian(4, 32)
INDEX = "model.safetensors.index.json"


def rewrite(path, content):
    """Emptying a file and filling it again makes ext4 wait for the disk. A new file does not."""
    path.unlink()
    path.write_bytes(content)


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


def array(kind, count):
    return struct.pack("<IQ", kind, count)


def one_tensor(*fields):
    return safetensors_bytes({"w": described(*fields)}, bytes(8))


BAD_CONTENT = {
    "this file is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML page": b"\n<!DOCTYPE html><title>404</title>",
    "a Python pickle": pickle.dumps({"w": [1.0]}, protocol=2),
    "PyTorch pickle": zipped(),
    "GGML format that GGUF replaced": b"tjgg\3\0\0\0",
    "unfinished download": bytes(4096),
    "neither GGUF nor safetensors.*Entry not found": b"Entry not found",
    "JSON, but it has no weight_map": b'{"meta":{"model_type": "llama"}}',
    # GGUF
    "GGUF version 4": gguf_bytes(version=4),
    "'w' has type Q4_0_4_4, which ggml has retired": gguf_bytes([], [(b"w", (32,), 31, 0)]),
    "'w' has type Q8_K": gguf_bytes([], [(b"w", (256,), 15, 0)]),
    "'w' has type 999, which is unknown": gguf_bytes([], [(b"w", (32,), 999, 0)]),
    "'w': Q4_K holds rows in multiples of 256": gguf_bytes([], [(b"w", (32, 8), 12, 0)]),
    "'w': shape .* has more than": gguf_bytes([], [(b"w", (2**63, 0, 2), 0, 0)]),
    "'w' appears twice": gguf_bytes([], [(b"w", (1,), 0, 0), (b"w", (1,), 0, 4)], bytes(8)),
    "'v' and 'w' overlap": gguf_bytes([], [(b"v", (2,), 0, 0), (b"w", (1,), 0, 4)], bytes(8)),
    "key 'k' appears twice": gguf_bytes([(b"k", 0, b"\0")] * 2),
    "key 'k' has type 13": gguf_bytes([(b"k", 13, b"")]),
    "alignment must be a positive integer": gguf_bytes([(b"general.alignment", 4, bytes(4))]),
    "one of 2 shards, but its name": gguf_bytes([(b"split.count", 2, b"\2\0")]),
    # Counts and sizes beyond the file's length
    "has 32 bytes, but needs 20,000,024": gguf_bytes(counts=(10**6, 0)),
    "has 64 bytes, but needs 1,000,000,000,045": gguf_bytes([(b"k", 8, struct.pack("<Q", 10**12))]),
    "has 64 bytes, but needs 4,000,049": gguf_bytes([(b"k", 9, array(6, 10**6))]),
    "has 64 bytes, but needs 8,000,049": gguf_bytes([(b"k", 9, array(8, 10**6))]),
    "has 64 bytes, but needs 4,000,000,064": gguf_bytes([], [(b"w", (10**9,), 0, 0)]),
    "has 10 bytes, but needs 1,000,000,008": struct.pack("<Q", 10**9) + b"{}",
    # Stated limits
    "tensors, but the limit is 1,048,576": gguf_bytes(counts=(2**60, 0)),
    "metadata keys, but the limit is 65,536": gguf_bytes(counts=(0, 2**16 + 1)),
    "values in arrays, but the limit is 8,388,608": gguf_bytes([(b"k", 9, array(0, 2**23 + 1))]),
    "arrays, but the limit is 65,536": gguf_bytes([(b"k", 9, array(9, 2**16) + bytes(12 << 16))]),
    "nested arrays, but the limit is 8": gguf_bytes([(b"k", 9, array(9, 1) * 50)]),
    "axes in tensor 'w', but the limit is 32": gguf_bytes([], [(b"w", (1,) * 33, 0, 0)]),
    "nested too deeply": safetensors_bytes(b'{"w":' + b"[" * 100_000),
    # safetensors
    "header is damaged: Expecting": safetensors_bytes(b'{"w":}'),
    "header is damaged: 'utf-8'": safetensors_bytes(b'{"\xff":1}'),
    "header is damaged: 'w' appears twice": safetensors_bytes(b'{"w":1,"w":2}'),
    "__metadata__ must be a JSON object": safetensors_bytes({"__metadata__": [1]}),
    "'w' has type C64": one_tensor("C64", [1], 0, 8),
    r"'w' needs a dtype, shape and data_offsets.*\[-2\]": one_tensor("F32", [-2], 8, 0),
    r"'w' needs a dtype, shape and data_offsets.*\[2\.0\]": one_tensor("F32", [2.0], 0, 8),
    "takes 12 bytes, but its offsets span 8": one_tensor("F32", [3], 0, 8),
    "must give a file name": b'{"weight_map": {"w": 1}}',
    "outside the index's folder": b'{"weight_map": {"w": "../other.safetensors"}}',
}


@pytest.mark.parametrize("message", BAD_CONTENT)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, message):
    (tmp_path / "model.safetensors").write_bytes(BAD_CONTENT[message])
    with pytest.raises(WeightFileError, match=rf"model\.safetensors: .*{message}"):
        inspect(tmp_path)


@pytest.mark.parametrize(
    "start",
    [gguf_bytes([(b"k", 8, struct.pack("<Q", 1 << 28))]), struct.pack("<Qc", 1 << 28, b"{")],
)
def test_a_header_over_the_limit_is_refused_even_if_the_file_is_that_long(tmp_path, start):
    (tmp_path / "m").write_bytes(start)
    os.truncate(tmp_path / "m", 1 << 29)
    with pytest.raises(WeightFileError, match="bytes of header, but the limit is 134,217,728"):
        inspect(tmp_path / "m")


def test_a_big_endian_gguf_is_refused_by_name(tmp_path):
    with pytest.raises(WeightFileError, match="big-endian"):
        inspect(write_gguf(tmp_path / "m.gguf", {"a": A}, endianess=gguf.GGUFEndian.BIG))


@pytest.mark.asyncio
@pytest.mark.parametrize("write", [write_gguf, write_safetensors])
async def test_a_download_cut_short_gives_both_sizes_and_changes_nothing(backend, tmp_path, write):
    kept, path = backend.weights.put("a", [1.0]), write(tmp_path / "m", {"a": A, "b": A})
    size = path.stat().st_size
    os.truncate(path, size - 1)
    with pytest.raises(WeightFileError, match=f"has {size - 1:,} bytes, but needs {size:,}"):
        await backend.weights.load(path, replace=True)
    assert dict(backend.weights) == {"a": kept}


@pytest.mark.asyncio
@pytest.mark.parametrize("write", [write_gguf, write_safetensors])
async def test_a_restarted_download_is_refused_wherever_it_stopped(backend, tmp_path, write):
    path = write(tmp_path / "m", {"a": A, "b": A[0, :3]})
    whole = path.read_bytes()
    for stopped_at in range(1, len(whole) + 1):
        rewrite(path, whole[:stopped_at] + whole)
        with pytest.raises(WeightFileError):
            inspect(path)
    path.write_bytes(whole[: len(whole) // 2] + whole)
    with pytest.raises(WeightFileError, match=f"accounts for {len(whole):,}.*download it again"):
        await backend.weights.load(path)


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_restarted_download_of_one_shard_is_named(tmp_path, kind):
    if kind == "gguf":
        write_gguf(tmp_path / "model.gguf", {"a": A, "b": A}, split_max_tensors=1)
    else:
        write_sharded(tmp_path, [{"a": A}, {"b": A}])
    shard = tmp_path / f"model-00002-of-00002.{kind}"
    whole = shard.read_bytes()
    shard.write_bytes(whole[: len(whole) // 2] + whole)
    with pytest.raises(WeightFileError, match=f"{shard.name}: .* header accounts for"):
        inspect(tmp_path)


@pytest.mark.asyncio
@pytest.mark.parametrize("values", [np.array([2**63], np.uint64), np.array([1e300])])
async def test_a_value_that_no_tensor_can_hold_is_refused(backend, tmp_path, values):
    with pytest.raises(WeightFileError, match="'w' holds a value that is too large"):
        await backend.weights.load(write_safetensors(tmp_path / "m", {"w": values}))


@pytest.mark.parametrize("layout", ["gguf", "indexed", "numbered"])
@pytest.mark.parametrize("number", [1, 2])
def test_a_missing_shard_is_named(tmp_path, layout, number):
    if layout == "gguf":
        write_gguf(tmp_path / "model.gguf", {"a": A, "b": A}, split_max_tensors=1)
    else:
        write_sharded(tmp_path, [{"a": A}, {"b": A}])
    if layout == "numbered":
        (tmp_path / INDEX).unlink()
    (shard,) = tmp_path.glob(f"model-0000{number}-*")
    shard.unlink()
    with pytest.raises(MissingFileError, match=f"{shard.name} does not exist"):
        inspect(tmp_path)


def test_shards_that_disagree_are_refused(tmp_path):
    write_gguf(tmp_path / "x.gguf", {"a": A, "b": A}, split_max_tensors=1)
    write_gguf(tmp_path / "y.gguf", {"a": A, "b": A, "c": A}, split_max_tensors=2)
    (tmp_path / "y-00001-of-00002.gguf").replace(tmp_path / "x-00001-of-00002.gguf")
    with pytest.raises(WeightFileError, match=r"split\.tensors\.count is 2, not 3"):
        inspect(tmp_path / "x-00001-of-00002.gguf")

    first, _ = write_sharded(tmp_path, [{"a": A}, {"b": A}])
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"b": first.name}}))
    with pytest.raises(WeightFileError, match=f"'b' should be in {first.name}"):
        inspect(tmp_path)


def test_a_folder_without_exactly_one_model_says_what_it_holds(tmp_path):
    with pytest.raises(MissingFileError, match=r"holds no \.safetensors or \.gguf"):
        inspect(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(zipped())
    with pytest.raises(WeightFileError, match="PyTorch pickle"):
        inspect(tmp_path)
    for name in "q4.gguf", "q8.gguf":
        write_gguf(tmp_path / name, {"a": A})
    with pytest.raises(WeightFileError, match=r"several models.*q4\.gguf, q8\.gguf"):
        inspect(tmp_path)


def test_a_path_that_is_no_file_is_refused_without_blocking(tmp_path):
    (tmp_path / "dangling").symlink_to("gone")
    (tmp_path / "circular").symlink_to("circular")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        inspect(tmp_path / "absent")
    for name, message in {
        "dangling": "link",
        "circular": "cannot be read",
        "pipe": "regular",
    }.items():
        with pytest.raises(WeightFileError, match=f"{name}.* {message}"):
            inspect(tmp_path / name)


def valid_gguf(folder):
    def describe(writer):
        writer.add_custom_alignment(32)
        writer.add_array("tokens", ["a", "bc"])
        writer.add_array("nested", [[1, 2], [3]])

    tensors = {"q": (gguf.quantize(A[:2], Q8_0), Q8_0), "f": A[:2], "v": A[0, :8]}
    return write_gguf(folder / "m.gguf", tensors, describe)


def valid_safetensors(folder):
    tensors = {"f": A[:2].astype(np.float16), "i": np.arange(3, dtype=np.int16)}
    return write_safetensors(folder / "model.safetensors", tensors, {"format": "pt"})


def valid_index(folder):
    write_sharded(folder, [{"a": A}, {"b": A}])
    return folder / INDEX


VALID = [valid_gguf, valid_safetensors, valid_index]
EXTREMES = [struct.pack("<Q", n) for n in (0, 1, 2**20, 2**31, 2**32 - 1, 2**63, 2**64 - 1)]
PATCHES = st.binary(min_size=1, max_size=2) | st.sampled_from(
    [*EXTREMES, *(bytes([c]) for c in b'\0\x08\x09-09e"[]{},/'), bytes(4)]
)


@pytest.mark.parametrize("write", VALID)
def test_truncation_at_every_length_is_refused(tmp_path, write):
    path = write(tmp_path)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(WeightFileError):
            inspect(path)


@pytest.mark.parametrize("write", VALID)
def test_corruption_loads_or_is_refused_and_never_allocates_much(tmp_path, write):
    path = write(tmp_path)
    original, backend = path.read_bytes(), treadle.registry.create("cpu")
    places = st.sampled_from(range(min(len(original), 400)))

    @settings(derandomize=True, database=None, deadline=None, max_examples=300)
    @given(st.lists(st.tuples(places, PATCHES), min_size=1, max_size=3), st.booleans())
    def check(patches, quantize):
        content = bytearray(original)
        for at, patch in patches:
            content[at : at + len(patch)] = patch
        rewrite(path, content)
        tracemalloc.start()
        with contextlib.suppress(treadle.TreadleError):
            inspect(path)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        try:
            portal.call(lambda: backend.weights.load(path, quantize="q8_0" if quantize else None))
        except treadle.TreadleError:
            assert backend.memory.info().used == 0
        backend.weights.clear()
        assert max(peak, backend.memory.info().peak) < 1 << 20

    inspect(path)  # So that no import is traced.
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(backend):
        check()

"""Recipes give what NumPy gives on whole arrays, and refuse from headers what they cannot do."""

import os
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest

import treadle
from treadle import DTypeError, InvalidArgumentError, ShapeError, WeightNotFoundError
from treadle.weights import Recipe, inspect, rows, transfer
from weights.writers import Q8_0, gaussian, gguf_bytes, write_gguf, write_safetensors, write_sharded

pytestmark = pytest.mark.asyncio
FP8 = ml_dtypes.float8_e4m3fn


@pytest.fixture
def weights(host_backend):
    return host_backend.weights


@pytest.fixture(params=["whole", "pieces", "seeks"])
def piece_size(request, monkeypatch):
    """Small tensors then take the paths of large ones."""
    if request.param != "whole":
        monkeypatch.setattr(transfer, "_PIECE_WEIGHTS", 700)
        monkeypatch.setattr(transfer, "_TRANSPOSED_PIECE_WEIGHTS", 2000)
        monkeypatch.setattr(transfer, "PIECE", 1024)
        monkeypatch.setattr(rows, "_BAND_BYTES", 3000)
    if request.param == "seeks":
        monkeypatch.setattr(rows, "_SEEK_BYTES", 0)
    return request.param


def random_case(rng):
    """A file's tensors, a recipe's fields, and the float32 values that they stand for."""
    stack = [(), (), (2,)][rng.integers(3)]
    height, width = (int(size) for size in rng.choice([32, 96, 288], 2))
    kind = [np.float32, np.float16, ml_dtypes.bfloat16, FP8][rng.integers(4)]
    names = ("a", "b", "c") if not stack and rng.random() < 0.4 else ("a",)
    tensors = {name: rng.normal(size=(*stack, height, width)).astype(kind) for name in names}
    values = [tensor.astype(np.float32) for tensor in tensors.values()]
    fields = {"tensor": names if len(names) > 1 else "a"}

    block = [None, (height, width), (1, width), (16, 8), (40, 56)][rng.integers(5)]
    if block:
        grid = -(-height // block[0]), -(-width // block[1])
        for name, value in zip(names, values, strict=True):
            scale = rng.uniform(0.5, 2, (*stack, *grid)).astype(np.float32)
            tensors[f"{name}.scale"] = scale
            value *= np.kron(scale, np.ones(block, np.float32))[..., :height, :width]
        fields["scale"] = tuple(f"{name}.scale" for name in names)
        fields["scale_block"] = block if block == (40, 56) else None
    expected = np.stack(values) if len(names) > 1 else values[0]
    if rng.random() < 0.3:
        fields["offset"], expected = 1.0, expected + np.float32(1)
    if rng.random() < 0.5:
        fields["transpose"], expected = True, expected.swapaxes(-1, -2)
    if rng.random() < 0.5:
        start, stop = int(rng.integers(10)), expected.shape[-2] - int(rng.integers(10))
        fields["rows"], expected = range(start, stop), expected[..., start:stop, :]
    return tensors, fields, np.ascontiguousarray(expected)


async def test_any_mix_of_steps_gives_what_numpy_does(weights, tmp_path, piece_size):
    rng = np.random.default_rng(list(piece_size.encode()))
    for case in range(16):
        tensors, fields, expected = random_case(rng)
        path = write_safetensors(tmp_path / f"{case}", tensors)
        recipes = {
            "float32": Recipe(**fields, dtype="float32"),
            "float16": Recipe(**fields, dtype=np.float16),
            "bfloat16": Recipe(**fields, dtype="bfloat16"),
            "blocks": Recipe(**fields, quantize="q4_0"),
        }
        await weights.load(path, recipes=recipes, replace=True)
        for dtype in np.float32, np.float16, ml_dtypes.bfloat16:
            stored = weights[np.dtype(dtype).name].to_numpy().astype(np.float32)
            np.testing.assert_array_equal(stored, expected.astype(dtype).astype("f"), str(fields))
        blocks = gguf.quantize(expected, gguf.GGMLQuantizationType.Q4_0)
        assert weights["blocks"].to_bytes() == blocks.tobytes(), fields
        planned = inspect(path).planned(recipes).tensors
        assert {info.shape for info in planned.values()} == {expected.shape}
        assert [info.loads_as for info in planned.values()] == [*list(recipes)[:3], "q4_0"]


async def test_quantized_tensors_are_split_and_stacked_as_blocks(backend, tmp_path):
    a, b, stack = (
        gguf.quantize(gaussian(*s, seed=at), Q8_0)
        for at, s in enumerate([(600, 64), (600, 64), (3, 40, 64)])
    )
    path = write_gguf(tmp_path / "m", {"a": (a, Q8_0), "b": (b, Q8_0), "stack": (stack, Q8_0)})
    recipes = {
        "part": Recipe("a", rows=range(7, 590), dtype="float16", quantize="q4_0"),
        "experts": Recipe(("b", "a"), rows=range(300, 600)),
        "up": Recipe("stack", rows=range(20, 40)),
    }
    await backend.weights.load(path, "m.", recipes=recipes)
    assert {name: weight.to_bytes() for name, weight in backend.weights.items()} == {
        "m.part": a[7:590].tobytes(),
        "m.experts": np.stack([b, a])[:, 300:].tobytes(),
        "m.up": stack[:, 20:].tobytes(),
    }
    memory = inspect(path).planned(recipes).memory
    assert memory == pytest.approx(backend.memory.info().used, rel=0.1)


async def test_vectors_are_sliced_offset_and_stacked_but_never_quantized(weights, tmp_path):
    bias, blocks = gaussian(96, dtype=np.float16), gguf.quantize(gaussian(96), Q8_0)
    tensors = {"bias": bias, "blocks": (blocks, Q8_0), "ids": np.arange(9, dtype=np.int32)}
    recipes = {
        "keys": Recipe("bias", rows=range(32, 64)),
        "norm": Recipe("bias", offset=1),
        "biases": Recipe(("bias", "bias"), rows=range(64), quantize="q8_0"),
        "decoded": Recipe("blocks", rows=range(5, 70), offset=-2),
        "ids": Recipe("ids", rows=range(2, 4), dtype="float16"),
    }
    await weights.load(write_gguf(tmp_path / "m", tensors), recipes=recipes)
    expected = {
        "keys": bias[32:64],
        "norm": bias.astype(np.float32) + 1,
        "biases": np.stack([bias[:64]] * 2),
        "decoded": gguf.dequantize(blocks, Q8_0)[5:70] - 2,
        "ids": np.int32([2, 3]),
    }
    for name, array in expected.items():
        np.testing.assert_array_equal(weights[name].to_numpy(), array, strict=True)


@pytest.mark.parametrize(
    ("shape", "scale_shape", "spread"),
    [
        ((4, 4), (), ()),
        ((4, 4), (1,), ()),
        ((4, 4), (4,), (4, 1)),
        ((4, 4), (1, 4), (1, 4)),
        ((4,), (4,), (4,)),
        ((3, 4, 4), (), ()),
        ((3, 4, 4), (3,), (3, 1, 1)),
        ((3, 4, 4), (3, 4), (3, 4, 1)),
    ],
)
async def test_scales_in_another_shard_apply_by_their_shape(
    weights, tmp_path, shape, scale_shape, spread
):
    codes = gaussian(*shape, dtype=FP8)
    scale = np.asarray(gaussian(*scale_shape, seed=1, dtype=ml_dtypes.bfloat16))
    write_sharded(tmp_path, [{"w": codes}, {"s": scale}])
    await weights.load(tmp_path, recipes={"w": Recipe("w", scale="s")})
    expected = codes.astype(np.float32) * scale.astype(np.float32).reshape(spread)
    np.testing.assert_array_equal(weights["w"].to_numpy(), expected, strict=True)


async def test_a_weight_that_no_format_holds_is_stored_as_dtype(weights, tmp_path):
    path = write_safetensors(tmp_path / "m", {"w": gaussian(48, 64)})
    recipe = Recipe("w", transpose=True, dtype="float16", quantize="q8_0")
    await weights.load(path, recipes={"w": recipe})
    assert (weights["w"].shape, weights["w"].dtype) == ((64, 48), "float16")


async def test_progress_counts_the_bytes_of_each_stored_weight(weights, tmp_path):
    path, reports = write_safetensors(tmp_path / "m", {"w": gaussian(8, 4)}), []
    recipes = {"top": Recipe("w", rows=range(2)), "two": Recipe(("w", "w"))}
    await weights.load(path, "m.", recipes=recipes, progress=reports.append)
    assert reports == [
        treadle.LoadProgress("m.top", 32, 288),
        treadle.LoadProgress("m.two", 288, 288),
    ]


async def test_a_value_too_large_for_dtype_fails_the_whole_load(weights, tmp_path):
    path = write_safetensors(tmp_path / "m", {"w": np.float32([1, 1e6])})
    with pytest.raises(treadle.WeightFileError, match=r"'w' holds .* too large for float16"):
        await weights.load(path, recipes={"a": Recipe("w"), "b": Recipe("w", dtype="float16")})
    assert not list(weights)


@pytest.mark.parametrize(
    ("recipe", "error", "message"),
    [
        (Recipe("absent"), WeightNotFoundError, "no tensor named 'absent'"),
        (Recipe("w", scale="absent"), WeightNotFoundError, "no tensor named 'absent'"),
        (Recipe(()), DTypeError, "'x': tensor must be a name or a tuple"),
        ("w", DTypeError, "must map names to Recipes"),
        (Recipe(("w", "three")), ShapeError, "cannot be stacked"),
        (Recipe(("w", "blocks")), ShapeError, "cannot be stacked"),
        (Recipe("blocks", transpose=True), DTypeError, "quantized.*cannot take transpose"),
        (Recipe("blocks", scale="three"), DTypeError, "quantized.*cannot take scale"),
        (Recipe("blocks", offset=1), DTypeError, "quantized.*cannot take offset"),
        (Recipe("three", transpose=True), ShapeError, "no two axes"),
        (Recipe("w", rows=range(7)), ShapeError, "some of the 6"),
        (Recipe("w", rows=range(-1, 2)), ShapeError, "some of the 6"),
        (Recipe("w", rows=range(2, 2)), ShapeError, "some of the 6"),
        (Recipe("w", rows=range(0, 6, 2)), InvalidArgumentError, "step of 1"),
        (Recipe("w", rows=slice(2)), InvalidArgumentError, "must be a range"),
        (Recipe("w", scale="three"), ShapeError, r"'three' \(F32\[3\]\) cannot scale 'w'"),
        (Recipe("w", scale="grid"), ShapeError, "need scale_block"),
        (Recipe("w", scale="grid", scale_block=(4, 16)), ShapeError, "block of 4 by 16"),
        (Recipe("w", scale="grid", scale_block=(0, 4)), ShapeError, "two positive integers"),
        (Recipe("w", scale_block=(2, 2)), InvalidArgumentError, "needs scale"),
        (Recipe("w", scale="ids"), DTypeError, "scales must be floats"),
        (Recipe(("w", "w"), scale="grid"), ShapeError, "each of 2 tensors needs a scale"),
        (Recipe("w", offset=float("nan")), InvalidArgumentError, "finite"),
        (Recipe("w", dtype="int8"), DTypeError, "must be a float type"),
        (Recipe("w", quantize="q6_k"), InvalidArgumentError, "read but not made"),
    ],
)
async def test_what_cannot_be_done_is_refused_from_headers(
    host_backend, tmp_path, recipe, error, message
):
    tensors = {
        "w": gaussian(6, 32),
        "blocks": (gguf.quantize(gaussian(6, 32), Q8_0), Q8_0),
        "three": gaussian(3),
        "grid": gaussian(2, 3),
        "ids": np.ones(6, np.int32),
    }
    path, recipes = write_gguf(tmp_path / "m", tensors), {"fine": Recipe("w"), "x": recipe}
    with pytest.raises(error, match=message):
        inspect(path).planned(recipes)
    with pytest.raises(error, match=message):
        await host_backend.weights.load(path, recipes=recipes)
    assert host_backend.memory.info().peak == 0


@pytest.mark.parametrize("other", [{"only": ["w"]}, {"quantize": "q8_0"}])
async def test_recipes_do_not_silently_override_other_arguments(weights, other):
    with pytest.raises(InvalidArgumentError, match="cannot be combined"):
        await weights.load("unread", recipes={}, **other)


async def test_what_was_inspected_is_what_loads(weights, tmp_path):
    path = write_gguf(tmp_path / "m", {"w": gaussian(2, 2)})
    model = inspect(path)
    assert await weights.load(model) == {"general.architecture": "llama"}
    np.testing.assert_array_equal(weights["w"].to_numpy(), gaussian(2, 2))
    os.utime(path, (0, 0))
    with pytest.raises(treadle.WeightFileError, match="changed"):
        await weights.load(model, replace=True)


@pytest.mark.parametrize("transpose", [False, True])
async def test_a_large_tensor_is_never_whole_in_host_memory(
    host_backend, tmp_path, monkeypatch, transpose
):
    monkeypatch.setattr(transfer, "cpu_quota", lambda: 1)
    with (tmp_path / "m").open("wb") as file:
        size = file.write(gguf_bytes([], [(b"w", (4096, 8192), 0, 0)]))
        file.truncate(size + (128 << 20))
    recipe = Recipe("w", transpose=transpose, offset=1, quantize="q8_0")
    tracemalloc.start()
    try:
        await host_backend.weights.load(tmp_path / "m", recipes={"w": recipe})
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - kept < 64 << 20

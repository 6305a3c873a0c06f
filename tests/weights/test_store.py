import gguf
import numpy as np
import pytest

import treadle
from weights.writers import Q8_0, gaussian

pytestmark = pytest.mark.asyncio


async def test_the_store_is_a_mapping_of_copies(backend):
    array, weights = gaussian(3, 4), backend.weights
    stored = weights.put("a", array.T)
    weights.put("b", [1.5])
    array[:] = 0
    assert weights["a"] is weights.get("a") is stored
    np.testing.assert_array_equal(stored.to_numpy(), gaussian(3, 4).T)
    assert (list(weights), len(weights), "b" in weights) == (["a", "b"], 2, True)
    assert (weights.get("c"), "c" in weights) == (None, False)
    assert dict(weights.items()) == dict(zip(weights.keys(), weights.values(), strict=True))


@pytest.mark.parametrize(
    ("given", "stored"),
    [("float64", "float32"), (">f2", "float16"), ("int16", "int32"), ("uint64", "int64")],
)
async def test_put_takes_the_types_that_load_does(backend, given, stored):
    weight = backend.weights.put("w", np.array([1, 300], given))
    assert (weight.dtype, weight.tolist()) == (stored, [1, 300])


async def test_weights_are_read_only(backend):
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(backend.weights.put("w", [1.0])[:1])[0] = 2


async def test_a_name_in_use_is_an_error_unless_replacing(backend):
    first = backend.weights.put("w", [1.0])
    with pytest.raises(treadle.InvalidArgumentError, match=r"'w' is in use.*replace=True"):
        backend.weights.put("w", [2.0])
    assert backend.weights["w"] is first
    backend.weights.put("w", [3.0], replace=True)
    assert (backend.weights["w"].tolist(), first.tolist()) == ([3], [1])


async def test_a_missing_name_suggests_a_close_one(backend):
    backend.weights.put("blk.0.attn_q.weight", [1.0])
    with pytest.raises(treadle.WeightNotFoundError, match=r"mean 'blk\.0\.attn_q\.weight'"):
        backend.weights["blk.0.attn_q"]
    with pytest.raises(KeyError, match="named 'other'"):
        backend.weights.remove("other")


async def test_a_removed_weight_lives_until_its_last_user_lets_go(backend):
    held = backend.weights.put("held", np.ones(1024, np.float32))
    backend.weights.put("other", np.ones(1024, np.float32))
    for name in backend.weights:
        backend.weights.remove(name)
    assert (backend.memory.info().used, held.tolist()) == (4096, [1] * 1024)
    del held
    assert backend.memory.info().used == 0


async def test_the_store_works_only_between_initialize_and_shutdown(backend):
    backend.weights.put("w", [1.0])
    await backend.shutdown()
    assert len(backend.weights) == 0
    with pytest.raises(treadle.NotInitializedError):
        backend.weights.put("w", [1.0])
    with pytest.raises(treadle.NotInitializedError):
        await backend.weights.load("model.gguf")


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, np.asfortranarray])
async def test_raw_blocks_come_back_unchanged_and_stacks_index_by_expert(backend, wrap):
    blocks = gguf.quantize(gaussian(3, 5, 64), Q8_0)
    stack = backend.weights.put_quantized("experts", wrap(blocks), "q8_0", (3, 5, 64))
    assert stack.to_bytes() == blocks.tobytes()
    np.testing.assert_array_equal(
        stack[2].dequantize().to_numpy(), gguf.dequantize(blocks[2], Q8_0)
    )


async def test_put_quantizes_as_the_gguf_package_does(backend):
    weight = backend.weights.put("w", gaussian(7, 96), quantize="Q4_0")
    expected = gguf.quantize(gaussian(7, 96), gguf.GGMLQuantizationType.Q4_0)
    assert (weight.shape, weight.to_bytes()) == ((7, 96), expected.tobytes())


@pytest.mark.parametrize(
    ("method", "args", "message"),
    [
        ("put", (7, [1.0]), "name must be a string"),
        ("put", ("w", ["text"]), "real numbers"),
        ("put", ("w", np.array([2**63], np.uint64)), "does not fit int64"),
        ("put", ("w", np.ones(32), "q8_0"), r"'w' has shape \(32,\), but Q8_0 holds matrices"),
        ("put", ("w", np.ones((2, 192)), "q1_0"), "multiples of 128, not of 192"),
        ("put", ("w", np.full((2, 32), np.nan), "q8_0"), "'w' cannot become Q8_0.*nan"),
        ("put", ("w", np.broadcast_to(np.float32(1), (1 << 25,))), "128 MiB.*limit is 64 MiB"),
        ("put_quantized", ("w", bytes(33), "q8_0", (1, 32)), "34 bytes, but got 33"),
        ("put_quantized", ("w", bytes(34), "q8_0", (-1, -32)), "negative"),
        ("put_quantized", ("w", bytes(34), "q8_0", (1.0, 32)), "integers"),
        ("put_quantized", ("w", "text", "q8_0", (1, 32)), "expected bytes"),
        ("put_quantized", ("w", np.full(17, None), "q8_0", (4, 32)), "expected bytes"),
    ],
)
async def test_a_refused_put_leaves_nothing_behind(backend, method, args, message):
    with pytest.raises(treadle.TreadleError, match=message) as held_error:
        getattr(backend.weights, method)(*args)
    assert (len(backend.weights), backend.memory.info().used) == (0, 0), held_error

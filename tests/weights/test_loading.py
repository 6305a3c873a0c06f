"""What `load` promises whatever the file: progress, cancelling, and all or nothing."""

import asyncio
import os
import subprocess
import sys
import threading

import anyio
import gguf
import ml_dtypes
import numpy as np
import pytest

import treadle
from treadle import QuantType
from treadle.core.jobs import current
from weights.writers import Q8_0, gaussian, write_gguf, write_safetensors

NAMES = [f"layer.{at:03}" for at in range(100)]


@pytest.fixture
def model(tmp_path):
    """More tensors than the loader ever reads ahead."""
    return write_safetensors(tmp_path / "model.safetensors", dict.fromkeys(NAMES, gaussian(4, 32)))


def assert_empty(backend):
    assert (list(backend.weights), backend.memory.info().used) == ([], 0)


@pytest.mark.asyncio
async def test_progress_counts_every_tensor_in_order_off_the_loop(backend, model):
    reports = []

    def note(report):
        assert threading.current_thread() is not threading.main_thread()
        assert len(backend.weights) == 0
        reports.append(report)

    await backend.weights.load(model, progress=note)
    assert reports == [treadle.LoadProgress(n, 512 * at, 51200) for at, n in enumerate(NAMES, 1)]


@pytest.mark.asyncio
async def test_two_models_share_a_backend_under_prefixes(backend, model):
    await backend.weights.load(model, "draft.")
    await backend.weights.load(str(model), "target.")
    assert list(backend.weights) == [prefix + n for prefix in ("draft.", "target.") for n in NAMES]


@pytest.mark.asyncio
async def test_one_name_in_use_refuses_the_whole_file_unless_replacing(backend, model):
    backend.weights.put(NAMES[-1], [1.0])
    with pytest.raises(treadle.InvalidArgumentError, match=r"is in use\. Pass a prefix"):
        await backend.weights.load(model)
    assert (len(backend.weights), backend.memory.info().peak) == (1, 64)
    await backend.weights.load(model, replace=True)
    assert backend.weights[NAMES[-1]].shape == (4, 32)


@pytest.mark.asyncio
async def test_a_name_taken_during_the_load_is_not_overwritten(backend, model):
    def take(report):
        backend.weights.put(NAMES[0], [1.0], replace=True)

    with pytest.raises(treadle.InvalidArgumentError, match="is in use"):
        await backend.weights.load(model, progress=take)
    assert {name: weight.tolist() for name, weight in backend.weights.items()} == {NAMES[0]: [1]}


@pytest.mark.asyncio
async def test_a_model_over_the_limit_is_refused_before_allocating(model):
    async with treadle.registry.create("cpu", memory_limit="40KiB") as backend:
        with pytest.raises(treadle.OutOfMemoryError, match="needs 50 KiB"):
            await backend.weights.load(model)
        assert backend.memory.info().peak == 0
        assert "OutOfMemoryError" in backend.status().last_error


@pytest.mark.asyncio
async def test_a_failed_load_frees_its_memory_while_the_error_is_still_held(backend, model):
    def fail(report):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as held_error:
        await backend.weights.load(model, progress=fail)
    assert_empty(backend)
    del held_error


@pytest.mark.parametrize("library", ["asyncio", "trio"])
@pytest.mark.parametrize("moment", [NAMES[0], NAMES[-1]])
def test_cancelling_stops_the_load_and_leaves_the_store_unchanged(model, library, moment):
    async def main():
        token, scope, seen = anyio.lowlevel.current_token(), anyio.CancelScope(), []

        def cancel(report):
            seen.append(report.name)
            if report.name == moment:
                anyio.from_thread.run_sync(scope.cancel, token=token)
                while not current.job.cancelled:
                    anyio.from_thread.run(anyio.lowlevel.checkpoint, token=token)

        async with treadle.registry.create("cpu") as backend:
            with scope:
                await backend.weights.load(model, progress=cancel)
            assert scope.cancelled_caught
            assert len(seen) < NAMES.index(moment) + 50
            assert_empty(backend)

    anyio.run(main, backend=library)


@pytest.mark.asyncio
async def test_shutdown_during_a_load_leaves_the_store_empty(backend, model):
    loop, reached, resume = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    def pause(report):
        if report.done == report.total:
            loop.call_soon_threadsafe(reached.set)
            resume.wait()

    load = asyncio.create_task(backend.weights.load(model, progress=pause))
    await reached.wait()
    loop.call_soon(resume.set)
    await backend.shutdown()
    await backend.initialize()
    with pytest.raises(treadle.JobCancelledError):
        await load
    assert_empty(backend)


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("disturb", "message"),
    [
        (lambda path: os.truncate(path, 100), "changed while it was being read.*now has 100"),
        (lambda path: os.utime(path, (0, 0)), "changed while it was being read"),
        (os.remove, "does not exist"),
    ],
)
async def test_a_file_that_changes_during_the_load_is_an_error(backend, model, disturb, message):
    def progress(report):
        if report.name == NAMES[0]:
            disturb(model)

    with pytest.raises(treadle.WeightFileError, match=message) as held_error:
        await backend.weights.load(model, progress=progress)
    assert_empty(backend)
    del held_error


@pytest.mark.asyncio
async def test_tensors_larger_than_a_piece_arrive_whole(backend, tmp_path):
    values = gaussian(2, 1100, 1024)
    blocks = gguf.quantize(values, Q8_0)
    path = write_gguf(tmp_path / "big.gguf", {"float": values, "blocks": (blocks, Q8_0)})
    await backend.weights.load(path)
    await backend.weights.load(path, "q4.", quantize="q4_0")
    np.testing.assert_array_equal(backend.weights["float"].to_numpy(), values)
    assert backend.weights["blocks"].to_bytes() == blocks.tobytes()
    assert backend.weights["q4.blocks"].to_bytes() == blocks.tobytes()
    expected = gguf.quantize(values, gguf.GGMLQuantizationType.Q4_0)
    assert backend.weights["q4.float"].to_bytes() == expected.tobytes()


@pytest.mark.asyncio
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64])
async def test_any_float_type_is_quantized_from_its_own_values(backend, tmp_path, dtype):
    values = gaussian(5, 64, dtype=dtype)
    await backend.weights.load(write_safetensors(tmp_path / "m", {"w": values}), quantize="q4_0")
    expected = gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType.Q4_0)
    assert backend.weights["w"].to_bytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("wanted", "array", "result"),
    [
        ("q4_k", np.ones((2, 256)), QuantType.Q4_K),
        ("q4_k", np.ones((2, 576)), QuantType.Q4_0),
        ("q4_0", np.ones((2, 256)), QuantType.Q4_0),
        ("int8", np.ones((70, 45)), QuantType.INT8),
        ("q1_0", np.ones((3, 2, 128)), QuantType.Q1_0),
        ("q1_0", np.ones((2, 96)), QuantType.Q4_0),
        ("q8_0", np.ones((2, 48), np.float16), "float16"),
        ("q8_0", np.ones(256), "float32"),
        ("q8_0", np.ones((1, 256)), "float32"),
        ("q8_0", np.ones((4, 3, 32, 32)), "float32"),
        ("q8_0", np.ones((0, 256)), "float32"),
        ("q8_0", np.ones((2, 256), np.int32), "int32"),
    ],
)
def test_quantizing_takes_the_nearest_format_and_spares_vectors(tmp_path, wanted, array, result):
    path = write_safetensors(tmp_path / "m", {"w": array})
    assert treadle.weights.inspect(path, wanted).tensors["w"].loads_as == result


@pytest.mark.asyncio
async def test_nan_in_a_tensor_to_quantize_names_it(backend, tmp_path):
    tensors = {"fine": gaussian(2, 32), "broken": np.full((2, 32), np.nan, np.float32)}
    with pytest.raises(treadle.InvalidArgumentError, match=r"'broken'.*holds nan") as held_error:
        await backend.weights.load(write_safetensors(tmp_path / "m", tensors), quantize="q8_0")
    assert_empty(backend)
    del held_error


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": 3}, "expected the path"),
        ({"path": "a\0b"}, "expected the path"),
        ({"prefix": "q8_0"}, "Did you mean quantize='q8_0'"),
        ({"prefix": "Q4_K_M"}, "Did you mean quantize="),
        ({"prefix": "float16"}, "keep the file's type"),
        ({"prefix": "cuda:0"}, "this backend's own device"),
        ({"prefix": None}, "prefix must be a string"),
        ({"quantize": "q6_k"}, "read but not made"),
        ({"progress": 1}, "plain function"),
        ({"progress": asyncio.Queue().put}, "plain function"),
    ],
)
async def test_bad_arguments_are_refused(backend, model, arguments, message):
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        await backend.weights.load(**{"path": model, **arguments})


def test_ordinary_files_load_without_the_slow_imports(tmp_path):
    write_safetensors(tmp_path / "a", {"w": gaussian(2, 32, dtype=ml_dtypes.bfloat16)})
    write_gguf(tmp_path / "b", {"w": (gguf.quantize(gaussian(2, 32), Q8_0), Q8_0)})
    script = """
import anyio, sys, treadle
async def main():
    async with treadle.registry.create("cpu") as backend:
        await backend.weights.load("a", "a.", quantize="q8_0")
        await backend.weights.load("b", "b.")
anyio.run(main)
assert not {"gguf", "ml_dtypes", "safetensors"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

"""Whole ONNX models against the faster of ONNX Runtime and OpenVINO, and what starting one costs.

`TREADLE_ONNX_ONLY`, such as "minilm-dynamo piper", narrows the suite to those files.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import openvino_peer
from benchmarks.harness import OURS, PRINT_PEAK, Row, Setting, check, race, relative_error
from benchmarks.onnx_exports import dynamic_int8, onnx_file
from benchmarks.peers import cpu_backend, onnx_session, served
from treadle import ComputeBackend
from treadle.models import OnnxModel

Inputs = Mapping[str, Any]
Runs = dict[str, Callable[[], list[Any]]]


def _tokens(generator: np.random.Generator, length: int | None = None) -> Inputs:
    ids = generator.integers(1000, 30000, (1, length or generator.integers(100, 160)))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def _pixels(generator: np.random.Generator, least: int, most: int) -> Inputs:
    height, width = generator.integers(least, most, 2, endpoint=True)
    return {"pixel_values": generator.standard_normal((1, 3, height, width), "f4")}


def _spectrogram(generator: np.random.Generator) -> Inputs:
    return {"input_features": generator.uniform(-1, 1, (1, 80, 3000)).astype("f4")}


def _sound(generator: np.random.Generator) -> Inputs:
    return {"input_values": generator.standard_normal((1, generator.integers(40000, 60000)), "f4")}


def _phonemes(generator: np.random.Generator) -> Inputs:
    ids = generator.integers(14, 60, (1, generator.integers(50, 80)))
    without_noise = np.array([0, 1, 0], "f4")
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": without_noise}


class Model(NamedTuple):
    draw: Callable[[np.random.Generator], Inputs]
    target: str
    is_transformer: bool = False
    """If so, it also races in bfloat16 and in 8 bits."""
    tolerance: float = 1e-3
    original: str = ""
    """For a quantized file, the float one that results are checked against."""


MODELS = {
    "minilm": Model(_tokens, "1.1x", is_transformer=True),
    "minilm-dynamo": Model(_tokens, "1.1x", is_transformer=True),
    "minilm-torchscript": Model(_tokens, "1.1x", is_transformer=True),
    "minilm-quantized": Model(_tokens, "0.7x", original="minilm"),
    "vit-dynamo": Model(partial(_pixels, least=224, most=224), "1.1x", is_transformer=True),
    "whisper-encoder-dynamo": Model(_spectrogram, "1.1x", is_transformer=True),
    "wav2vec2-torchscript": Model(_sound, "1.1x", is_transformer=True),
    "resnet50-dynamo": Model(partial(_pixels, least=200, most=250), "1.0x"),
    "resnet50-torchscript": Model(partial(_pixels, least=200, most=250), "1.0x"),
    "detr-torchscript": Model(partial(_pixels, least=400, most=560), "0.7x"),
    "piper": Model(_phonemes, "0.7x", tolerance=1e-2),
}
_BFLOAT16_TOLERANCE = 0.05
_INT8_MARGIN = 1.25
"""An 8-bit result may be this many times as far from the float one as ONNX Runtime's is.

Two 8-bit results are no closer to each other, since one last bit changes how later values round.
"""

_FIRST_RESULT = """
import sys, anyio, numpy, treadle
from treadle.models import OnnxModel
async def main():
    backend = treadle.registry.create("cpu", threads=int(sys.argv[2]))
    async with backend, OnnxModel(backend, sys.argv[1]) as model:
        await model.run({"pixel_values": numpy.ones((1, 3, 224, 224), "f4")})
        print(flush=True)
anyio.run(main)
"""


def _peers(path: Path, inputs: Inputs, threads: int, label: str = "") -> Runs:
    return {
        f"onnxruntime{label}": partial(onnx_session(str(path), threads).run, None, inputs),
        f"openvino{label}": partial(openvino_peer.compile_onnx(path, "float32", threads), inputs),
    }


def _races(backend: ComputeBackend, setting: Setting, name: str) -> Iterator[Row]:
    model, path = MODELS[name], onnx_file(name)
    inputs = model.draw(setting.generator)
    title = f"{name} {next(iter(inputs.values())).shape}"
    peers = _peers(path, inputs, setting.threads)
    original = onnx_file(model.original or name)
    expected = onnx_session(str(original), setting.threads).run(None, inputs)

    def int8_tolerance(peer: str) -> float:
        return _INT8_MARGIN * max(map(relative_error, peers[peer](), expected))

    def checked(job: str, outputs: list[Any], tolerance: float) -> None:
        for got, wanted in zip(outputs, expected, strict=True):
            check(job, got, wanted, tolerance)

    def row(job: str, against: Runs, tolerance: float, target: str, **options: str) -> Row:
        with served(OnnxModel(backend, path, **options)) as ours:
            runs = {OURS: lambda: list(ours.call("run", inputs).values()), **against}
            checked(job, runs[OURS](), tolerance)
            return Row(job, race(runs, setting.rounds), target=target)

    tolerance = int8_tolerance("onnxruntime") if model.original else model.tolerance
    checked(f"{title} on OpenVINO", peers["openvino"](), tolerance)
    yield row(title, peers, tolerance, model.target)
    if not model.is_transformer:
        return

    # The peers' narrow arithmetic races however far off its results are.
    job = f"{title}, bfloat16"
    if openvino_peer.has_bfloat16():
        narrow = openvino_peer.compile_onnx(path, "bfloat16", setting.threads)
        peers["openvino bfloat16"] = partial(narrow, inputs)
    else:
        job += " (the peers have only float32 on this processor)"
    yield row(job, peers, _BFLOAT16_TOLERANCE, "1.1x", dtype="bfloat16")
    peers |= _peers(dynamic_int8(path), inputs, setting.threads, " int8")
    yield row(f"{title}, int8", peers, int8_tolerance("onnxruntime int8"), "1.5x", quantize="int8")


def _new_length(backend: ComputeBackend, setting: Setting, name: str) -> Row:
    """How much longer the first call at a length takes than the second."""
    lengths = setting.generator.choice(range(8, 128), setting.rounds + 1, replace=False)
    costs = []
    with served(OnnxModel(backend, onnx_file(name))) as ours:
        for length in lengths:
            inputs, start = _tokens(setting.generator, length), time.perf_counter()
            ours.call("run", inputs)
            between = time.perf_counter()
            ours.call("run", inputs)
            costs.append((between - start) - (time.perf_counter() - between))
    cost = statistics.median(costs[1:])  # The very first call also links the kernels.
    return Row(f"{name}: a new input length", figure=cost * 1e3, unit="ms", target="under 30 ms")


def _first_result(path: Path, threads: int) -> tuple[float, int]:
    """A new process's seconds until it has a result, and its peak bytes."""
    command = [sys.executable, "-c", _FIRST_RESULT + PRINT_PEAK, str(path), str(threads)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        child.stdout.readline()
        seconds, peak = time.perf_counter() - start, child.stdout.read()
    if child.returncode:
        raise RuntimeError(f"{path} did not run")
    return seconds, int(peak)


def _start_up(setting: Setting, name: str) -> Iterator[Row]:
    path = onnx_file(name)
    _, *warm = (_first_result(path, setting.threads) for _ in range(setting.rounds + 1))
    seconds, peak = map(statistics.median, zip(*warm, strict=True))
    yield Row(f"{name}: process start to first result", {OURS: seconds}, target="under 2 s")
    limit = 2 * path.stat().st_size / 1e6 + 250
    yield Row(f"{name}: peak memory", figure=peak / 1e6, unit="MB", target=f"under {limit:.0f} MB")


def run(setting: Setting) -> Iterator[Row]:
    openvino_peer.openvino()  # If it refuses, let that be before any export.
    for name in os.environ.get("TREADLE_ONNX_ONLY", "").split() or MODELS:
        with cpu_backend(setting.threads) as backend:
            yield from _races(backend, setting, name)
            if name.startswith("minilm"):
                yield _new_length(backend, setting, name)
        if name.startswith("resnet50"):
            yield from _start_up(setting, name)

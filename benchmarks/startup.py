"""How long things take to start: a process, a model, a test."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks.harness import OURS, PRINT_PEAK, Row, Setting
from benchmarks.models import model_file

_LOAD = """
import sys, time, anyio, treadle
async def main():
    async with treadle.registry.create("cpu") as backend:
        start = time.perf_counter()
        await backend.weights.load(sys.argv[1])
        print(time.perf_counter() - start)
anyio.run(main)
"""
_QUANTIZE = """
import sys, anyio, treadle
from treadle.models import LanguageModel
async def main():
    backend = treadle.registry.create("cpu")
    async with backend, LanguageModel(backend, sys.argv[1], quantize="q8_0"):
        print(sum(weight.nbytes for weight in backend.weights.values()))
anyio.run(main)
"""
_TINY = """
import tempfile, time, anyio
from treadle.models import LanguageModel
from treadle_testkit import MockBackend, write_checkpoint
async def main(folder):
    start = time.perf_counter()
    async with MockBackend() as backend, LanguageModel(backend, write_checkpoint(folder)):
        print(time.perf_counter() - start)
with tempfile.TemporaryDirectory() as folder:
    anyio.run(main, folder)
"""
_TESTKIT = """
import time
start = time.perf_counter()
import treadle_testkit
treadle_testkit.MockBackend
print(time.perf_counter() - start)
import anyio
async def cycles():
    start = time.perf_counter()
    for _ in range(200):
        async with treadle_testkit.MockBackend() as backend:
            x = backend.factory.ones((4, 4))
            await backend.run(backend.ops.matmul, x, x)
    print((time.perf_counter() - start) / 200)
anyio.run(cycles)
"""


def _first_token(cache: str, *args: str) -> float:
    command = [sys.executable, "-m", "treadle", "generate", "Name a colour.", *args]
    start = time.perf_counter()
    environment = os.environ | {"TREADLE_CACHE_DIR": cache}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        assert child.stdout is not None
        first, seconds = child.stdout.read(1), time.perf_counter() - start
        child.communicate()
    if child.returncode or not first:
        raise RuntimeError(f"{command} failed")
    return seconds


def _medians(rounds: int, script: str, *args: str) -> list[float]:
    """Of the numbers that a script prints, after one run to warm the caches."""
    runs = [
        subprocess.check_output([sys.executable, "-c", script, *args]) for _ in range(rounds + 1)
    ]
    columns = zip(*(map(float, output.split()) for output in runs[1:]), strict=True)
    return [statistics.median(column) for column in columns]


def run(setting: Setting) -> Iterator[Row]:
    small, large = model_file("SmolLM2", "Q4_K_M"), model_file("1B", "Q4_K_M")
    for model, args in ("SmolLM2 to Q8_0", ()), ("SmolLM2 Q4_K_M", ("--model", str(small))):
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (_first_token(cache, *args) for _ in range(setting.rounds + 1))
        job = f"{model}: process start to first token"
        yield Row(f"{job}, cold kernel cache", {OURS: cold}, target="under 45 s")
        yield Row(f"{job}, warm", {OURS: statistics.median(warm)}, target="under 3 s")

    for path in model_file("SmolLM2", "Q2_K"), large:
        (seconds, peak), size = (
            _medians(setting.rounds, _LOAD + PRINT_PEAK, str(path)),
            path.stat().st_size / 1e6,
        )
        job = f"load a {size:.0f} MB GGUF"
        yield Row(job, {OURS: seconds}, target="under 1.5 s")
        yield Row(
            f"{job}: peak memory",
            figure=peak / 1e6,
            unit="MB",
            target=f"under {1.2 * size + 300:.0f} MB",
        )

    stored, peak = _medians(1, _QUANTIZE + PRINT_PEAK, str(model_file("1B")))
    job = f"quantize the 1B shape to {stored / 1e6:.0f} MB as it loads: peak memory"
    yield Row(job, figure=peak / 1e6, unit="MB", target=f"under {stored / 1e6 + 500:.0f} MB")

    (tiny,) = _medians(setting.rounds, _TINY)
    yield Row("mock: write a tiny checkpoint and load it", {OURS: tiny}, target="under 0.5 s")
    importing, cycle = _medians(setting.rounds, _TESTKIT)
    yield Row("import treadle_testkit", {OURS: importing}, target="under 0.3 s")
    yield Row("mock: create, initialize, matmul, shut down", {OURS: cycle}, target="under 5 ms")

"""The command that proves the backend on hardware must not itself be the thing that fails."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.anyio


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.setenv("TREADLE_TEST_GPU", "0")
    from benchmarks import gpu

    monkeypatch.setattr(gpu, "REPEATS", 2)
    return gpu


async def test_the_benchmark_prints_its_whole_table(machine, benchmark, capsys):
    sizes = benchmark.Sizes(1024, (16, 256), 256, 256, 16, 20, layers=1, kv_heads=1, rounds=1)
    await benchmark.main(sizes, ["tests/cuda/test_dlpack.py", "-k", "read_only"], peer=None)
    table = capsys.readouterr().out
    assert re.search(r"Conformance +1 tests .* met", table)
    assert re.search(r"Graph replay +equal .* met", table)
    assert "share of copy bandwidth" in table
    assert table.count("PyTorch is not installed") == 2


@pytest.mark.integration
def test_the_benchmark_reports_tests_that_do_not_run(benchmark):
    assert benchmark.run_tests(["tests/cuda/no_such_test.py"]).met is False

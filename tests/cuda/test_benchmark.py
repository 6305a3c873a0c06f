"""The command that proves the backend on hardware must not itself be the thing that fails."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def part(monkeypatch):
    """Imports a module of the benchmark."""
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.gpu.{name}")


@pytest.fixture
def stage(machine, part, monkeypatch):
    monkeypatch.setattr(part("stage"), "find_peer", lambda rehearse: None)
    return lambda name, untimed=False: part("stage").main(name, rehearse=True, untimed=untimed)


def script(text):
    return [sys.executable, "-u", "-c", text]


def test_a_stage_that_fails_crashes_or_hangs_hides_no_other(part, monkeypatch, capfd):
    processes = part("processes")
    monkeypatch.setattr(processes, "GRACE", 0.2)
    deaf = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); signal.pause()"
    stages = [
        processes.Stage("fails", 60, [script("pass"), script("print('so far'); exit(1)")]),
        processes.Stage("crashes", 60, [script("import os; os.kill(os.getpid(), 9)")]),
        processes.Stage("hangs", 0.5, [script(deaf)]),
        processes.Stage("works", 60, [script("print('a result')")]),
    ]
    assert not processes.run_stages(stages, os.environ)
    in_order = "so far", "fails .* FAILED", "CRASHED with SIGKILL", "hangs .* STOPPED", "a result"
    assert re.search("(?s:.*)".join(in_order), capfd.readouterr().out)
    assert processes.run_stages(stages[-1:], os.environ)


def test_each_half_of_the_run_fits_in_ten_minutes(part):
    command, grace = part("__main__"), part("processes").GRACE
    for half in ["smoke", *command.GROUPS["timings"]], ["tests", "exhaustive"]:
        assert sum(command.LIMITS[name] + grace for name in half) < 600
    assert {"smoke", *command.TIMINGS} == set(part("stage").STAGES)


def test_a_wrong_result_is_not_timed_and_the_next_job_is(stage, part, monkeypatch, capsys):
    right, calls = part("ops")._attend, iter([-1, 1, 1])
    monkeypatch.setattr(part("ops"), "_attend", lambda *args: right(*args) * next(calls))
    assert not stage("attention")
    printed = capsys.readouterr().out
    assert re.search(r"(?s)Causal, 20 tokens: FAILED.*relative error", printed)
    assert len(re.findall(r"\d [um]s", printed)) == 2


def test_a_graph_drops_none_of_the_products_that_are_timed(stage, machine, part):
    assert stage("products", untimed=True)
    in_the_self_check, kinds = 1, 3
    assert machine.launched.count("gemv") == in_the_self_check + kinds * part("sizes").TINY.repeats


@pytest.mark.parametrize(("ratio", "verdict"), [(2.4, "MISSED"), (2.5, "met")])
def test_a_missed_target_fails_its_stage(part, capsys, ratio, verdict):
    bench = part("bench").Bench(None, None, None, None)
    bench.target_speedup({"treadle": 2, "other": 2 * ratio}, "other", 2.5)
    assert verdict in capsys.readouterr().out
    assert bench.passed == (verdict == "met")


@pytest.mark.integration
def test_a_test_that_loses_the_gpu_fails_no_other(part, monkeypatch, tmp_path):
    (tmp_path / "test_losing.py").write_text(
        "from treadle import DeviceLostError\n"
        "lost = []\n"
        "def test_loses_it(): lost.append(1); raise DeviceLostError('an illegal address')\n"
        "def test_needs_it(): assert not lost\n"
    )
    monkeypatch.setattr(part("__main__"), "MOST_WORKERS", 1)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # This may run in a worker itself.
    command = part("__main__").pytest("-c", "pyproject.toml", str(tmp_path))
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert "1 passed" in printed
    assert printed.index("an illegal address") < printed.index("= FAILURES =")


@pytest.mark.integration
def test_on_a_gpu_no_test_turns_triton_into_an_interpreter():
    collect = (
        "import os, pytest; status = pytest.main(['--collect-only', '-qq', 'tests/cuda']);"
        "exit(status or os.environ.get('TRITON_INTERPRET') == '1')"
    )
    environment = os.environ | {"TREADLE_TEST_GPU": "1", "TRITON_INTERPRET": "0"}
    subprocess.run(script(collect), cwd=ROOT, env=environment, check=True)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "last_job"),
    [
        ("smoke", "Encoder is right"),
        ("products", "float32 16 x 256, rows: 5"),
        ("llama-8b", "Decoding step, batch of 2"),
        ("encoder", "Embedding 2 x 5 tokens"),
        ("tests", "passed in"),
    ],
)
def test_a_stage_passes_its_rehearsal(part, capfd, name, last_job):
    passed = part("__main__").main([name, "--rehearse", "--limit", "900"])
    printed = capfd.readouterr().out
    assert passed, printed
    assert last_job in printed

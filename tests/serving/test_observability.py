import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

import treadle
from serving.jobs import where
from treadle.serving import Scheduler, profile
from treadle.serving.metrics import Collector

pytestmark = pytest.mark.anyio


def scrape(collector):
    families = text_string_to_metric_families(generate_latest(collector).decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


async def test_metrics_count_ops_jobs_memory_errors_and_queues(gpu):
    backend = gpu("a", memory_limit=4096)
    scheduler, before = Scheduler([backend]), backend.status().operations_completed
    for _ in range(2):
        await scheduler.run(lambda backend: backend.ops.relu(backend.weights["a"]).shape)
    with pytest.raises(treadle.OutOfMemoryError):
        await scheduler.run(lambda backend: backend.factory.zeros(4096))
    expected = {
        ("treadle_operations_total", "a-0"): before + 2,
        ("treadle_ready", "a-0"): 1,
        ("treadle_worker_info", "cuda:0", "a-0"): 1,
        ("treadle_memory_used_bytes", "a-0"): 64,
        ("treadle_memory_limit_bytes", "a-0"): 4096,
        ("treadle_queue_depth", "scheduler"): 0,
        ("treadle_queue_depth", "mine"): 7,
        ("treadle_job_seconds_count", "running"): 3,
        ("treadle_job_seconds_bucket", "+Inf", "waiting"): 3,
        ("treadle_job_errors_total", "OutOfMemoryError"): 1,
    }
    found = scrape(Collector(scheduler, {"mine": SimpleNamespace(queued=7)}))
    assert {key: found[key] for key in expected} == expected


def test_a_name_stays_text_inside_its_label(gpu):
    name = 'a"} 1\nforged 2\\'
    assert scrape(Collector(Scheduler([gpu(name)])))["treadle_ready", f"{name}-0"] == 1


async def test_a_lost_worker_is_logged(gpu, caplog):
    a, b = gpu("a"), gpu("b")
    a.script.fail("relu", "device_lost")
    await Scheduler([a, b]).run(where, retries=1)
    ((logger, level, message),) = caplog.record_tuples
    assert (logger, level) == ("treadle.serving", logging.WARNING)
    assert "DeviceLostError" in message


async def test_a_profile_gives_each_ops_calls_and_time(mock_backend):
    ops, x = mock_backend.ops, mock_backend.factory.from_numpy([-1.0, 0.0])
    graph = await mock_backend.capture(lambda x: ops.sum(ops.sqrt(x * x), 0, True), x)
    mock_backend.script.delay("exp", 0.02)
    found = await profile(mock_backend, lambda x: graph(ops.exp(ops.relu(ops.relu(x)))), x)
    assert found.result.tolist() == [2]
    calls = {op: time.calls for op, time in found.ops.items()}
    assert calls == {"exp": 1, "relu": 2, "mul + sqrt": 1, "sum": 1}
    assert 0.02 <= found.ops["exp"].seconds <= found.seconds
    header, *rows = (line.split() for line in str(found).splitlines())
    assert header[:2] == ["op", "calls"]
    assert ["relu", "2"] in [row[:2] for row in rows]
    assert rows[-1][::2] == ["total", "100.0%"]


async def test_profiling_ends_with_its_job(mock_backend):
    await profile(mock_backend, where, mock_backend)
    mock_backend.calls.clear()
    await mock_backend.run(where, mock_backend)
    mock_backend.calls.assert_called("synchronize", times=1)


def test_each_import_loads_only_what_it_needs():
    code = """
import sys
import treadle
assert "treadle.serving" not in sys.modules
import treadle.serving
assert not {"ray", "prometheus_client", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)

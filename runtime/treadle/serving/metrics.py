"""A scheduler and its workers as Prometheus metrics. This needs the `prometheus` extra."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Protocol

from treadle.core.extras import require_extra

require_extra("prometheus", __name__)

from prometheus_client import registry
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

from treadle.serving.scheduler import Scheduler
from treadle.serving.statistics import BOUNDS


class Queue(Protocol):
    @property
    def queued(self) -> int: ...


class Collector(registry.Collector):
    """Reads live numbers at each scrape, so jobs pay nothing for it.

    `queues` names other things whose depth to report, such as batchers.
    """

    def __init__(self, scheduler: Scheduler, queues: Mapping[str, Queue] | None = None) -> None:
        self._scheduler = scheduler
        self._queues: dict[str, Queue] = {"scheduler": scheduler, **(queues or {})}

    def collect(self) -> Iterator[Metric]:
        yield from self._workers()
        statistics = self._scheduler.statistics

        depth = Gauge("treadle_queue_depth", "Jobs or items waiting.", labels=["queue"])
        for name, queue in self._queues.items():
            depth.add_metric([name], queue.queued)
        yield depth

        latency = Histogram("treadle_job_seconds", "Time that jobs took.", labels=["phase"])
        for phase, times in ("waiting", statistics.waiting), ("running", statistics.running):
            buckets = zip(map(floatToGoString, BOUNDS), accumulate(times.counts), strict=True)
            latency.add_metric([phase], list(buckets), times.seconds)
        yield latency

        errors = Counter("treadle_job_errors", "Jobs failed or refused.", labels=["error"])
        for name, total in list(statistics.errors.items()):
            errors.add_metric([name], total)
        yield errors

    def _workers(self) -> list[Metric]:
        ready = Gauge("treadle_ready", "Whether the worker takes jobs.", labels=["worker"])
        ops = Counter("treadle_operations", "Ops completed.", labels=["worker"])
        jobs = Gauge("treadle_worker_jobs", "Jobs in the worker's hands.", labels=["worker"])
        used = Gauge("treadle_memory_used_bytes", "Memory in use.", labels=["worker"])
        limit = Gauge("treadle_memory_limit_bytes", "The most it may use.", labels=["worker"])
        info = Gauge("treadle_worker_info", "The device it drives.", labels=["worker", "device"])
        for worker in self._scheduler.workers:
            status, label = worker.status(), [worker.name]
            info.add_metric([worker.name, str(worker.driven_device() or "")], 1)
            ready.add_metric(label, status.is_ready)
            ops.add_metric(label, status.operations_completed)
            jobs.add_metric(label, status.jobs_queued + status.jobs_running)
            used.add_metric(label, sum(status.memory_usage.values()))
            if status.is_initialized:
                limit.add_metric(label, worker.capabilities().total_memory)
        return [info, ready, ops, jobs, used, limit]

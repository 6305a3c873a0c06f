"""Which worker suits a job. Local and remote workers are judged alike."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from treadle.core.sizes import readable
from treadle.serving.errors import NothingFitsError
from treadle.serving.workers import Worker
from treadle_interfaces import BackendRequirements, BackendStatus


class Needs(NamedTuple):
    requirements: BackendRequirements | None
    weights: tuple[str, ...]


def place(needs: Needs, workers: Sequence[Worker], taken: Collection[Worker]) -> Worker | None:
    """The least busy worker that fits and is not taken, or None if the job must wait for one.

    Ties go to the earliest. Raises `NothingFitsError` if there is nothing to wait for.
    """
    loads: dict[Worker, int] = {}
    shortfalls: dict[str, list[str]] = {}
    for worker in workers:
        status = worker.status()
        if reasons := _shortfalls(needs, worker, status, worker in taken):
            shortfalls[worker.name] = reasons
        elif status.is_ready and worker not in taken:
            loads[worker] = status.jobs_queued + status.jobs_running
    if len(shortfalls) == len(workers):
        raise NothingFitsError(shortfalls)
    return min(loads, key=loads.__getitem__, default=None)


def _shortfalls(needs: Needs, worker: Worker, status: BackendStatus, taken: bool) -> list[str]:
    if not (status.is_ready or worker.restarting):
        return [f"is not ready ({status.last_error or 'it is not initialized'})"]
    reasons = [f"lacks weight {name!r}" for name in needs.weights if name not in worker.weights]
    if needs.requirements is not None:
        capabilities, memory = worker.capabilities(), needs.requirements.memory or 0
        reasons += capabilities.unmet(needs.requirements)
        free = capabilities.total_memory - sum(status.memory_usage.values())
        # A running job gives its memory back, so a taken worker is judged once it is done.
        if not taken and free < memory <= capabilities.total_memory:
            reasons.append(f"needs {readable(memory)} of memory, has {readable(free)} free")
    return reasons

"""Which worker suits a job. Local and remote workers are judged alike."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from treadle.core.sizes import readable
from treadle.serving.arguments import Argument, can_hold
from treadle.serving.errors import NothingFitsError
from treadle.serving.workers import Worker
from treadle_interfaces import BackendCapabilities, BackendRequirements, BackendStatus


class Needs(NamedTuple):
    requirements: BackendRequirements | None
    weights: tuple[str, ...]
    arguments: tuple[Argument, ...]


def place(needs: Needs, workers: Sequence[Worker], taken: Collection[Worker]) -> Worker | None:
    """The least busy worker that fits and is not taken, or None if the job must wait for one.

    Ties go to the earliest. Raises `NothingFitsError` if there is nothing to wait for.
    """
    fitting: dict[Worker, BackendStatus] = {}
    shortfalls: dict[str, list[str]] = {}
    for worker in workers:
        status = worker.status()
        if reasons := _shortfalls(needs, worker, status, worker in taken):
            shortfalls[worker.name] = reasons
        else:
            fitting[worker] = status
    if not fitting:
        devices = {worker.name: worker.driven_device() for worker in workers}
        raise NothingFitsError(shortfalls, devices)
    if needs.arguments:
        holding = {
            worker: status
            for worker, status in fitting.items()
            if can_hold(worker, needs.arguments, _lasting_memory(status, worker in taken))
        }
        # If none can hold them, moving them raises the error that says which one, and why.
        fitting = holding or fitting
    loads = {
        worker: status.jobs_queued + status.jobs_running
        for worker, status in fitting.items()
        if status.is_ready and worker not in taken
    }
    return min(loads, key=loads.__getitem__, default=None)


def _shortfalls(needs: Needs, worker: Worker, status: BackendStatus, taken: bool) -> list[str]:
    if not (status.is_ready or worker.restarting):
        return [f"is not ready ({status.last_error or 'it is not initialized'})"]
    reasons = [f"lacks weight {name!r}" for name in needs.weights if name not in worker.weights]
    if needs.requirements is not None:
        capabilities, memory = _on_its_own_device(worker), needs.requirements.memory or 0
        reasons += capabilities.unmet(needs.requirements)
        free = capabilities.total_memory - _lasting_memory(status, taken)
        if free < memory <= capabilities.total_memory:
            reasons.append(f"needs {readable(memory)} of memory, has {readable(free)} free")
    return reasons


def _on_its_own_device(worker: Worker) -> BackendCapabilities:
    """Capabilities list every device that a backend could open, but a worker drives just one."""
    capabilities, device = worker.capabilities(), worker.driven_device()
    if device is None or capabilities.supported_devices == (device,):
        return capabilities
    return capabilities.model_copy(update={"supported_devices": (device,)})


def _lasting_memory(status: BackendStatus, taken: bool) -> int:
    """A running job gives its memory back, so a taken worker is judged once it is done."""
    return 0 if taken else sum(status.memory_usage.values())

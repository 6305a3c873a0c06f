"""The scheduler's side: a `Worker` that sends its jobs to an actor."""

import logging
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import anyio
import ray
from ray.exceptions import RayActorError, RayTaskError

from treadle.core import jobs
from treadle.serving.cluster.actor import Identity, Report
from treadle.serving.cluster.devices import as_named_here
from treadle.serving.cluster.parcels import pack, unpack
from treadle.serving.errors import WorkerLostError
from treadle.serving.workers import NotStartedError, Worker
from treadle_interfaces import BackendCapabilities, BackendStatus, Device

_log = logging.getLogger("treadle.serving")

_JOB_POLL_SECONDS, _WATCH_POLL_SECONDS = 0.005, 0.2


class RayWorker(Worker):
    """Talks to its actor from threads, so that it suits any event loop and never blocks one."""

    _identity: Identity
    _report: Report

    def __init__(self, actor: Any, name: str) -> None:
        super().__init__()
        self.name, self._actor = name, actor
        self._label = f"worker {name!r}"
        """For errors. It gains the device once the actor has said which that is."""
        self._job_thread = jobs.JobThread(f"treadle-{name}")
        self._watch_thread = jobs.JobThread(f"treadle-{name}-watch")
        self._job_numbers = count()
        self._unready_reason: str | None = None
        self._watch = anyio.CancelScope()
        self._starting = actor.start.remote()

    @property
    def weights(self) -> Container[str]:
        return self._report.weights

    def capabilities(self) -> BackendCapabilities:
        return self._identity.capabilities

    def driven_device(self) -> Device:
        return as_named_here(self._identity.device, self._identity.visible_gpus)

    def status(self) -> BackendStatus:
        """As of the last job's end, but for readiness and the job counts, which are live."""
        live: dict[str, Any] = {
            "jobs_queued": self._job_thread.queued,
            "jobs_running": self._job_thread.running,
        }
        if self._unready_reason is not None:
            live |= {"is_ready": False, "last_error": self._unready_reason}
        return self._report.status.model_copy(update=live)

    async def started(self) -> None:
        """Wait for the first start, which is already under way, and raise what it raised."""
        await self._await_start(self._starting)
        self._job_thread.linger(True)

    async def _await_start(self, starting: Any) -> None:
        self._identity, self._report = await self._wait(starting)
        self._label = f"worker {self.name!r} on {self.driven_device()}"

    async def supervise(self) -> None:
        """Each time that Ray restarts the actor, have it load its weights, and put it to work."""
        while True:
            with anyio.CancelScope() as self._watch:
                try:
                    await self._wait(self._actor.wait_for_death.remote())
                except WorkerLostError as error:
                    self._lose(error)
            try:
                restarted = self._actor.start.options(max_task_retries=-1).remote()
                await self._await_start(restarted)
            except Exception as error:
                _log.exception("Worker %r could not restart", self.name)
                self._set_state(f"it could not restart: {error!r}", restarting=False)
                return
            _log.info("Worker %r is back", self.name)
            self._set_state(None, restarting=False)

    async def stop(self) -> None:
        """Nothing calls Ray after this."""
        self._set_state("it has been stopped", restarting=False)
        self._job_thread.linger(False)
        if ray.is_initialized():
            ray.kill(self._actor)
        await self._job_thread.call(lambda: None, cancellable=False)

    async def execute(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            return await self._job_thread.call(partial(self._call_actor, fn, args))
        except (NotStartedError, WorkerLostError) as error:
            self._lose(error)
            raise

    def _call_actor(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self._unready_reason is not None:
            raise NotStartedError
        number = next(self._job_numbers)
        reply = self._actor.run.remote(number, fn, pack(args))
        if not _arrives(reply, _JOB_POLL_SECONDS):
            self._actor.cancel.remote(number)
        try:
            result, self._report = self._get(reply)
        except WorkerLostError:
            raise
        except Exception:
            with suppress(NotStartedError, WorkerLostError):
                self._report = self._get(self._actor.report.remote())
            raise
        return unpack(result)

    def _get(self, reply: Any) -> Any:
        """`ray.get`, raising the actor's errors as themselves."""
        try:
            return ray.get(reply)
        except RayTaskError as wrapper:
            error = wrapper.cause
            error.add_note(f"Raised on {self._label} in {wrapper}")
            raise error from None
        except (RayActorError, ray.exceptions.OutOfMemoryError) as error:
            raise WorkerLostError(f"{self._label} died: {error}") from None

    async def _wait(self, reply: Any) -> Any:
        return await self._watch_thread.call(
            lambda: self._get(reply) if _arrives(reply, _WATCH_POLL_SECONDS) else None
        )

    def _lose(self, error: Exception) -> None:
        """A job may hear of the death before the watch does."""
        if self._unready_reason is None:
            _log.warning("Worker %r was lost, and is restarting: %r", self.name, error)
            self._watch.cancel()
            self._set_state("its process died", restarting=True)

    def _set_state(self, unready_reason: str | None, restarting: bool) -> None:
        self._unready_reason, self.restarting = unready_reason, restarting
        for listener in self.listeners:
            listener()


def _arrives(reply: Any, poll: float) -> bool:
    """Block until the reply exists, or this thread's job is cancelled, as seen every `poll` s."""
    while not jobs.current.job.cancelled:
        if ray.wait([reply], timeout=poll, fetch_local=False)[0]:
            return True
    return False

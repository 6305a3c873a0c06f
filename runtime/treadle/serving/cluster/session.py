"""Joining a Ray cluster, or starting a private one, and keeping workers on it."""

import logging
import math
import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import chain
from unittest.mock import patch

import ray
from ray._private import auto_init_hook

from treadle.core import jobs
from treadle.serving.cluster.actor import WorkerSpec, create_actor
from treadle.serving.cluster.worker import RayWorker
from treadle.serving.errors import require_positive
from treadle.serving.tasks import background
from treadle.serving.workers import Worker
from treadle_interfaces import BackendUnavailableError


class _Membership:
    """A process has one Ray, which its blocks share. The methods run on `thread`, in turn."""

    def __init__(self) -> None:
        self.thread = jobs.JobThread("treadle-ray")
        self._blocks: dict[object, Sequence[WorkerSpec]] = {}
        self._must_shut_down = self._is_private = False

    def join(self, block: object, specs: Sequence[WorkerSpec], address: str | None) -> None:
        # Left on, this makes any call after Ray has stopped start a Ray that probes the network.
        # The switch is read first, so that a release that renames it is an error.
        if auto_init_hook.enable_auto_connect:
            auto_init_hook.enable_auto_connect = False
        self._blocks[block] = specs
        # Linux ends Ray's processes when the thread that started them ends, so this one stays.
        self.thread.linger(True)
        if not ray.is_initialized():
            self._must_shut_down, self._is_private = True, not address
            if address:
                ray.init(address)
            else:
                _start_private_ray(specs)
        elif self._is_private:
            self._require_room()

    def _require_room(self) -> None:
        """A private Ray never grows, so a worker that does not fit would be waited for in vain."""
        specs, held = list(chain(*self._blocks.values())), ray.cluster_resources()
        wanted = {"CPU": math.fsum(s.cpus for s in specs), "GPU": math.fsum(s.gpus for s in specs)}
        for kind, amount in wanted.items():
            if amount > held.get(kind, 0):
                raise BackendUnavailableError(
                    f"start_workers: the open blocks need {amount:g} {kind}s, but the private Ray "
                    f"has {held.get(kind, 0):g}. Start all the workers in one call"
                )

    def leave(self, block: object) -> None:
        self._blocks.pop(block, None)
        if not self._blocks:
            self.thread.linger(False)
            self._is_private = False
            if self._must_shut_down:
                self._must_shut_down = False
                ray.shutdown(wait_for_processes=True)


_membership = _Membership()


@asynccontextmanager
async def start_workers(
    specs: Sequence[WorkerSpec], address: str | None = None
) -> AsyncIterator[list[Worker]]:
    """A ready worker for each spec, until the block ends.

    They run on the Ray that this process has joined, if any, or else on the one at `address`, or
    else on a private one. A cluster that lacks the CPUs or GPUs is waited for, as it may scale up.
    A Ray that a block started or joined is left when the last open block ends. From the first call
    on, Ray no longer starts by itself in this process: a call with no Ray running raises.
    """
    require_positive("start_workers", workers=len(specs))
    async with AsyncExitStack() as stack:
        thread, leave = _membership.thread, partial(_membership.leave, stack)
        stack.push_async_callback(thread.call, leave, cancellable=False)
        await thread.call(partial(_membership.join, stack, specs, address))
        workers = []
        for at, spec in enumerate(specs):
            actor = await thread.call(partial(create_actor, spec))
            workers.append(RayWorker(actor, spec.name or f"ray-{spec.backend}-{at}"))
            stack.push_async_callback(workers[-1].stop)
        for worker in workers:
            await worker.started()
        async with background() as tasks:
            for worker in workers:
                tasks.start_soon(worker.supervise)
            yield list(workers)


def _start_private_ray(specs: Sequence[WorkerSpec]) -> None:
    """Start a Ray that listens on loopback and contacts nothing else.

    Ray has no option for two of these settings. `patch` raises if a release renames what it
    replaces, so that Ray never starts without them.
    """
    from ray._private.accelerators import get_all_accelerator_resource_names

    environment = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite the name this holds on Linux too. Without it, Ray takes even 127.0.0.1 to mean
        # the machine's outward address, and finds that by connecting to a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    with (
        patch.dict(os.environ, environment),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # Read at import.
        # With the dashboard and reporting both off, this process still asks for cloud metadata.
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local",
            include_dashboard=False,
            num_cpus=math.ceil(sum(spec.cpus for spec in specs)),
            num_gpus=math.ceil(sum(spec.gpus for spec in specs)),
            # Stating a count skips detection, which for TPUs asks for cloud metadata.
            resources=dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0),
            logging_level=logging.ERROR,
        )

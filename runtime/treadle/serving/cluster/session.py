"""Joining a Ray cluster, or starting a private one, and keeping workers on it."""

import logging
import math
import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from unittest.mock import patch

import ray

from treadle import jobs
from treadle.serving.cluster.actor import WorkerSpec, create_actor
from treadle.serving.cluster.worker import RayWorker
from treadle.serving.errors import require_positive
from treadle.serving.tasks import background
from treadle.serving.workers import Worker


@asynccontextmanager
async def start_workers(
    specs: Sequence[WorkerSpec], address: str | None = None
) -> AsyncIterator[list[Worker]]:
    """A ready worker for each spec, until the block ends.

    They run on the Ray that this process has joined, if any, or else on the one at `address`, or
    else on a private one. A cluster that lacks the CPUs or GPUs is waited for, as it may scale up.
    """
    require_positive("start_workers", workers=len(specs))
    async with AsyncExitStack() as stack:
        # Linux ends Ray's processes when the thread that started them ends, so this one stays.
        host = jobs.Worker("treadle-ray")
        host.linger(True)
        stack.callback(host.linger, False)
        if not ray.is_initialized():
            leave = partial(ray.shutdown, wait_for_processes=True)
            stack.push_async_callback(host.call, leave, cancellable=False)
            await host.call(partial(ray.init, address) if address else partial(_go_private, specs))
        workers = []
        for at, spec in enumerate(specs):
            actor = await host.call(partial(create_actor, spec))
            workers.append(RayWorker(actor, spec.name or f"ray-{spec.backend}-{at}"))
            stack.push_async_callback(workers[-1].stop)
        for worker in workers:
            await worker.started()
        async with background() as tasks:
            for worker in workers:
                tasks.start_soon(worker.supervise)
            yield list(workers)


def _go_private(specs: Sequence[WorkerSpec]) -> None:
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

"""What an async service needs around its backends.

`treadle.serving.metrics` needs the `prometheus` extra, and `treadle.serving.cluster` the `ray` one.
"""

from treadle.serving.asgi import CancelOnDisconnect, http_status
from treadle.serving.batcher import Batcher
from treadle.serving.errors import NothingFitsError, OverloadedError, WorkerLostError
from treadle.serving.halving import retry_in_halves
from treadle.serving.profiling import OpTime, Profile, profile
from treadle.serving.scheduler import Scheduler
from treadle.serving.tasks import background
from treadle.serving.workers import Worker, kept

__all__ = [
    "Batcher",
    "CancelOnDisconnect",
    "NothingFitsError",
    "OpTime",
    "OverloadedError",
    "Profile",
    "Scheduler",
    "Worker",
    "WorkerLostError",
    "background",
    "http_status",
    "kept",
    "profile",
    "retry_in_halves",
]

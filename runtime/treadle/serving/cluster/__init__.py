"""Workers on Ray, for the same `Scheduler`. This needs the `ray` extra."""

from treadle.core.extras import require_extra

require_extra("ray", __name__)

from treadle.serving.cluster.actor import WorkerSpec
from treadle.serving.cluster.session import start_workers

__all__ = ["WorkerSpec", "start_workers"]

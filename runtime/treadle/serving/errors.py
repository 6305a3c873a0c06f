"""The errors that serving adds."""

from collections.abc import Mapping, Sequence

from treadle_interfaces import (
    BackendUnavailableError,
    DeviceLostError,
    InvalidArgumentError,
    TreadleError,
)


class OverloadedError(TreadleError, RuntimeError):
    """A queue is full. Nothing was started, so it is safe to try again."""


class NothingFitsError(BackendUnavailableError):
    """No worker can take the job. `shortfalls` has the reasons, by each worker's name."""

    def __init__(self, shortfalls: Mapping[str, Sequence[str]]) -> None:
        super().__init__(shortfalls)
        self.shortfalls = shortfalls

    def __str__(self) -> str:
        lines = (f"{name}: {'; '.join(reasons)}" for name, reasons in self.shortfalls.items())
        return "\n  ".join(["run: no worker fits.", *lines])


class WorkerLostError(DeviceLostError):
    """A worker's process died during the job, which may or may not have had its effects."""


def require_positive(what: str, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise InvalidArgumentError(f"{what}: {name} must be 1 or more, got {count!r}")

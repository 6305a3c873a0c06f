"""The errors that serving adds."""

from collections.abc import Mapping, Sequence

from treadle_interfaces import (
    BackendUnavailableError,
    Device,
    DeviceLostError,
    InvalidArgumentError,
    TreadleError,
)


class OverloadedError(TreadleError, RuntimeError):
    """A queue is full. Nothing was started, so it is safe to try again."""


class NothingFitsError(BackendUnavailableError):
    """No worker can take the job. `shortfalls` and `devices` go by each worker's name."""

    def __init__(
        self,
        shortfalls: Mapping[str, Sequence[str]],
        devices: Mapping[str, Device | None] | None = None,
    ) -> None:
        super().__init__(shortfalls)
        self.shortfalls, self.devices = shortfalls, devices or {}

    def __str__(self) -> str:
        lines = ["run: no worker fits."]
        for name, reasons in self.shortfalls.items():
            where = f" on {device}" if (device := self.devices.get(name)) else ""
            lines.append(f"{name}{where}: {'; '.join(reasons)}")
        return "\n  ".join(lines)


class WorkerLostError(DeviceLostError):
    """A worker's process died during the job, which may or may not have had its effects."""


def require_positive(what: str, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise InvalidArgumentError(f"{what}: {name} must be 1 or more, got {count!r}")

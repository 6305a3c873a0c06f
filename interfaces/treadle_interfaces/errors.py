"""Every error that Treadle raises. Each also derives from the matching built-in."""


class TreadleError(Exception):
    """The base of all Treadle errors."""


class InvalidArgumentError(TreadleError, ValueError):
    """An argument has a value that the call cannot take."""


class ShapeError(InvalidArgumentError):
    """Shapes or axes do not fit the op."""


class DTypeError(InvalidArgumentError, TypeError):
    """An argument has the wrong data type, or is not a tensor."""


class DeviceError(InvalidArgumentError):
    """Data is on another device or backend, or would cross to the host implicitly."""


class OutOfRangeError(InvalidArgumentError, IndexError):
    """An index, id, position or page number points outside its target."""


class UnsupportedError(TreadleError, NotImplementedError):
    """The backend lacks a capability that the call needs."""


class OutOfMemoryError(TreadleError, MemoryError):
    """An allocation was refused. The backend is unharmed. Sizes are in bytes."""

    def __init__(self, message: str, requested: int = 0, used: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.requested, self.used, self.limit = requested, used, limit


class BackendUnavailableError(TreadleError, RuntimeError):
    """A backend does not exist or cannot run here. The message gives the reason and the cure."""


class NotInitializedError(TreadleError, RuntimeError):
    """The backend was used before `initialize` or after `shutdown`."""


class JobCancelledError(TreadleError, RuntimeError):
    """A job was stopped. Callers see this when `shutdown` stops a job that they await."""


class JobAbortedError(TreadleError, RuntimeError):
    """A job raised what would have ended the event loop, such as `SystemExit`, or its task."""


class DeadlockError(TreadleError, RuntimeError):
    """A job waited for a call that cannot start until the job ends. The call changed nothing."""


class GraphError(TreadleError, RuntimeError):
    """The call cannot be recorded in a graph, or the graph is closed."""


class KernelError(TreadleError, RuntimeError):
    """A kernel failed to compile or to run."""


class DeviceLostError(KernelError):
    """The device is dead, and the backend stays unready."""


class WeightNotFoundError(TreadleError, KeyError):
    """The store holds no weight of that name."""

    __str__ = Exception.__str__  # KeyError would print the message's repr.


class WeightFileError(TreadleError, ValueError):
    """A weight file is damaged, is of an unknown kind, or passes a stated limit."""


class MissingFileError(WeightFileError, FileNotFoundError):
    """A weight file or one of its shards does not exist."""

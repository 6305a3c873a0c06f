"""What the tensors among a job's arguments ask of the worker that runs it."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from treadle.serving.workers import LocalWorker, Worker
from treadle.tensors.tensor import Operand, Owner, Tensor
from treadle_interfaces import DataType

_CONTAINERS = tuple, list, dict


class Argument(NamedTuple):
    """A tensor, a quantized weight or a cache, as placement sees it."""

    owner: Owner
    nbytes: int
    ndim: int
    dtype: DataType | None
    """None for a quantized weight or a cache, which never leave their backend."""


def describe(args: Iterable[Any]) -> tuple[Argument, ...]:
    return tuple(
        Argument(
            operand.buffer.owner,
            operand.nbytes,
            len(operand.shape),
            operand.dtype if isinstance(operand, Tensor) else None,
        )
        for operand in _operands(args)
    )


def _operands(items: Iterable[Any]) -> Iterator[Operand[Any]]:
    # This runs on the event loop, so a long list of numbers is passed over in one call.
    if not any(issubclass(kind, (Operand, *_CONTAINERS)) for kind in set(map(type, items))):
        return
    for item in items:
        if isinstance(item, Operand):
            yield item
        elif isinstance(item, _CONTAINERS):
            yield from _operands(item.values() if isinstance(item, dict) else item)


def can_hold(worker: Worker, arguments: Iterable[Argument], used: int) -> bool:
    """Whether the arguments that are not yet on a worker can move there, beside `used` bytes."""
    capabilities = worker.capabilities()
    most_axes = capabilities.max_tensor_dims
    moving = [each for each in arguments if not _is_on(worker, each)]
    return (
        all(each.dtype in capabilities.supported_dtypes for each in moving)
        and all(most_axes is None or each.ndim <= most_axes for each in moving)
        and used + sum(each.nbytes for each in moving) <= capabilities.total_memory
    )


def _is_on(worker: Worker, argument: Argument) -> bool:
    backend = worker.backend if isinstance(worker, LocalWorker) else None
    return getattr(backend, "dispatcher", None) is argument.owner

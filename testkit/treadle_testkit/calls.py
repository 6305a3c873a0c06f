"""What a mock backend was asked to do."""

import copy
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from treadle.engine import PUBLIC, VIEWS
from treadle.tensors.tensor import Operand, Quantized
from treadle_interfaces import DataType, Device, InvalidArgumentError, QuantType
from treadle_testkit.kernels import KERNELS

_TRANSFERS_AND_LIFECYCLE = "upload", "download", "replay", "synchronize", "initialize", "shutdown"
EVENTS = frozenset({*KERNELS, *(PUBLIC.keys() - VIEWS), "kernel", *_TRANSFERS_AND_LIFECYCLE})
"""Everything that reaches the device. Views, such as `transpose` and `split`, do not."""

_SHOWN = 20


def check_event(op: str | None) -> None:
    """A misspelt name would otherwise make a script idle, or an assertion pass."""
    if op is not None and op not in EVENTS:
        raise InvalidArgumentError(
            f"mock: {op!r} is nothing that reaches the device. "
            f"Use one of: {', '.join(sorted(EVENTS))}"
        )


@dataclass(frozen=True)
class CallRecord:
    """One op, transfer or lifecycle event. It keeps no tensor alive."""

    op: str
    shapes: tuple[tuple[int, ...], ...] = ()
    """Of the tensor arguments, in order."""
    dtypes: tuple[DataType | QuantType, ...] = ()
    weight: str | None = None
    """The name of the first stored weight among them."""
    args: dict[str, Any] = field(default_factory=dict)
    """The arguments that are not tensors."""
    thread: str = field(default_factory=lambda: threading.current_thread().name)
    device: Device | None = None

    @classmethod
    def of(
        cls,
        device: Device,
        op: str,
        operands: Sequence[Any] = (),
        args: dict[str, Any] | None = None,
    ) -> Self:
        labels = (operand.buffer.label for operand in operands)
        return cls(
            op,
            tuple(operand.shape for operand in operands),
            tuple(each.qtype if isinstance(each, Quantized) else each.dtype for each in operands),
            next(filter(None, labels), None),
            {name: value for name, value in (args or {}).items() if not _holds_tensors(value)},
            device=device,
        )

    def __str__(self) -> str:
        parts = [
            f"{kind}{list(shape)}" for kind, shape in zip(self.dtypes, self.shapes, strict=True)
        ]
        parts += [f"{name}={value}" for name, value in self.args.items() if value is not None]
        return f"{self.op}({', '.join(parts)}){f' with {self.weight!r}' if self.weight else ''}"


def _holds_tensors(value: Any) -> bool:
    return any(map(_holds_tensors, value)) if type(value) is tuple else isinstance(value, Operand)


class CallLog:
    """Calls in the order that they began, failed ones included. Any thread may use it.

    A search takes an op, and any of `shapes`, `dtypes`, `weight`, `thread`, `device` or an
    argument's name: `calls.count("linear", weight="up")`, `calls.last("attention", causal=True)`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: list[CallRecord] = []
        self._device: Device | None = None

    def for_device(self, device: Device) -> Self:
        """A live view of this log, which shows and clears only one device's calls."""
        view = copy.copy(self)
        view._device = device
        return view

    def _shows(self, record: CallRecord) -> bool:
        return self._device in (None, record.device)

    def add(self, record: CallRecord) -> None:
        with self._lock:
            self._records.append(record)

    def clear(self) -> None:
        with self._lock:
            self._records[:] = [record for record in self._records if not self._shows(record)]

    def __iter__(self) -> Iterator[CallRecord]:
        with self._lock:
            return filter(self._shows, self._records.copy())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def find(self, op: str | None = None, **fields: Any) -> list[CallRecord]:
        check_event(op)
        wanted = {name: _tuples(value) for name, value in fields.items()}
        found = [record for record in self if op in (None, record.op)]
        facts = [record.args | vars(record) for record in found]
        for name in wanted.keys() - {name for each in facts for name in each} if found else ():
            raise InvalidArgumentError(f"calls: no {op or 'recorded'} call has a field {name!r}")
        pairs = zip(found, facts, strict=True)
        return [record for record, each in pairs if wanted.items() <= each.items()]

    def count(self, op: str | None = None, **fields: Any) -> int:
        return len(self.find(op, **fields))

    def counts(self) -> Counter[str]:
        return Counter(record.op for record in self)

    def last(self, op: str | None = None, **fields: Any) -> CallRecord | None:
        return next(reversed(self.find(op, **fields)), None)

    def assert_called(self, op: str, times: int | None = None, **fields: Any) -> None:
        """At least once, or exactly `times` times."""
        __tracebackhide__ = True
        count = self.count(op, **fields)
        if count == 0 if times is None else count != times:
            details = "".join(f", {name}={value!r}" for name, value in fields.items())
            expected = "at least 1" if times is None else times
            raise AssertionError(f"expected {expected} of {op}{details}; found {count}.\n{self}")

    def assert_not_called(self, op: str, **fields: Any) -> None:
        __tracebackhide__ = True
        self.assert_called(op, 0, **fields)

    def assert_order(self, *ops: str) -> None:
        """These happened in this order, whatever came between them."""
        __tracebackhide__ = True
        rest = (record.op for record in self)
        for at, op in enumerate(ops):
            check_event(op)
            if op not in rest:
                after = f" after {' then '.join(ops[:at])}" if at else ""
                raise AssertionError(f"expected {op}{after}; found none.\n{self}")

    def __str__(self) -> str:
        lines = [f"  {at}. {record}" for at, record in enumerate(self, 1)]
        heading = f"The last {_SHOWN} calls" if len(lines) > _SHOWN else "The calls"
        return "\n".join([f"{heading} were:", *lines[-_SHOWN:]]) if lines else "No call was made."


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value

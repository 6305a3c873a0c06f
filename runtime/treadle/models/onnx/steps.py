"""Calling one node's operator, with each input where the operator wants it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import InvalidArgumentError, TreadleError, UnsupportedError
from treadle.models.onnx.contract import Context, Kind, find
from treadle.models.onnx.host import fits_host, host_context
from treadle.models.onnx.ir import Node

_MISFITS = ArithmeticError, AttributeError, LookupError, TypeError, ValueError
"""What Python and NumPy raise when an operator's arguments do not fit it."""


class Step:
    """A node, ready to run. It keeps no `Value`, since a constant's holds the whole file."""

    def __init__(self, node: Node) -> None:
        operator = find(node.op, node.opset)
        assert operator is not None, node.op
        self._function, self._may_run_on_host = operator.function, operator.host
        self._kinds, self._outputs = operator.kinds(len(node.inputs)), len(node.outputs)
        self._label = f"{node.op} {node.name!r:.200}" if node.name else node.op

    def __call__(self, on: Context, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[Any]:
        is_on_host = self._may_run_on_host and all(
            x is None or type(x) is np.ndarray for x in inputs
        )
        if is_on_host and (results := self._on_host(inputs, attributes)) is not None:
            return results
        try:
            results = self._call(on, self._placed(on, inputs), attributes)
        except (InvalidArgumentError, UnsupportedError) as error:
            raise type(error)(f"{self._label}: {error}") from error
        except TreadleError:
            raise
        except _MISFITS as error:
            shapes = ", ".join(str(x.shape) for x in inputs if x is not None)
            raise InvalidArgumentError(f"{self._label}: {error} (given {shapes})") from error
        return [on.tensor(x) if type(x) is np.ndarray and not fits_host(x) else x for x in results]

    def _call(self, on: Context, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[Any]:
        on.outputs = self._outputs
        returned = self._function(on, *inputs, **attributes)
        results = returned[: self._outputs] if isinstance(returned, tuple | list) else [returned]
        if len(results) < self._outputs:
            raise InvalidArgumentError(f"it has {self._outputs} outputs, but gave {len(results)}")
        return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]

    def _on_host(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[Any] | None:
        """None leaves the node to the device, whose ops also give the better errors."""
        try:
            with np.errstate(all="ignore"):
                results = self._call(host_context(), inputs, attributes)
        except _MISFITS:
            return None
        return results if all(x is None or fits_host(x) for x in results) else None

    def _placed(self, on: Context, inputs: Sequence[Any]) -> list[Any]:
        placed = list(inputs)
        scalars, has_tensor_operand = [], False
        for at, (kind, value) in enumerate(zip(self._kinds, inputs, strict=True)):
            if value is None or kind is Kind.EITHER:
                continue
            if kind is Kind.HOST:
                placed[at] = on.read(value)
            elif kind is Kind.OPERAND and type(value) is np.ndarray and not value.ndim:
                placed[at] = value.item()
                scalars.append(at)
            else:
                placed[at] = on.tensor(value)
                has_tensor_operand |= kind is Kind.OPERAND
        if scalars and not has_tensor_operand:
            placed[scalars[0]] = on.tensor(inputs[scalars[0]])
        return placed

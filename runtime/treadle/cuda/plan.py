"""An op as a list of kernel launches, worked out from layouts alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from treadle.backend.custom import MAX_GRID
from treadle.core.layout import merged_axes, strided
from treadle.core.trees import map_leaves
from treadle.cuda.compiler import Constant, Parameter, Variant
from treadle.cuda.driver import Gpu
from treadle.cuda.faults import Check, HasFailed
from treadle.engine.planning import Address, BasePlan, Ref
from treadle.ops import Call
from treadle_interfaces import DataType, UnsupportedError

TRITON_TYPES = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "int64": "i64",
    "int32": "i32",
    "uint32": "u32",
    "int8": "i8",
    "uint8": "u8",
    "bool": "u8",
}


class View(NamedTuple):
    """A tensor as a kernel sees it. `data` is a pointer, or else the value of every element."""

    data: Any
    strides: tuple[Any, ...] = ()


class Checking(NamedTuple):
    """A `Check` as a kernel sees it."""

    record: Any
    has_failed: Any
    low: Any


class Step(NamedTuple):
    variant: Variant
    """For operands that start on 16-byte boundaries."""
    grid: tuple[int, ...]
    arguments: list[Address | Check | HasFailed | np.generic]


def power_of_two(size: int, least: int = 1, most: int = 1 << 62) -> int:
    """The smallest one that covers `size`, within bounds."""
    return max(least, min(most, 1 << max(0, size - 1).bit_length()))


def varying(size: int) -> np.generic:
    """A size, such as a batch's, that is not worth compiling for. Plain ints are."""
    return np.int32(size) if size < 2**30 else np.int64(size)


def flatten(refs: Sequence[Ref], cut: int) -> tuple[tuple[Any, ...], list[Ref]]:
    """Merge the first `cut` axes, which the refs share, into as few as possible.

    Returns the sizes that `unravel` needs, and the refs with those axes.
    """
    axes = merged_axes(refs[0].shape[:cut], [ref.layout.strides[:cut] for ref in refs])
    sizes, steps = zip(*axes or [(1, (0,) * len(refs))], strict=True)
    layouts = (
        strided(sizes + ref.shape[cut:], strides + ref.layout.strides[cut:], ref.dtype)
        for ref, strides in zip(refs, zip(*steps, strict=True), strict=True)
    )
    return (varying(sizes[0]), *sizes[1:]), list(map(Ref.alias, refs, layouts))


class Plan(BasePlan):
    def __init__(self, op: str, gpu: Gpu) -> None:
        super().__init__()
        self.op, self.gpu = op, gpu
        self.steps: list[Step] = []
        self.to_round: dict[Address, Ref] = {}
        self.rounded: dict[Address, Any] = {}
        """Activations by where they start. See `kernels/rounding.py`."""

    def add_part(self, call: Call, operands: list[Ref]) -> None:
        """Plan a part of a fused call, under its own name."""
        self.op = call.op
        self.add(call, operands)

    def check(self, what: str, low: int | None = 0, op: str | None = None) -> Checking:
        """The argument with which a kernel calls `within`."""
        return Checking(Check(op or self.op, what, low), HasFailed(), Constant(low))

    def splits(self, programs: int, most: int, per_processor: int = 2) -> int:
        """Into how many parts to cut a reduction, so that few programs still fill the GPU."""
        return max(1, min(most, per_processor * self.gpu.processors // max(1, programs)))

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        warps: int = 4,
        stages: int = 3,
        registers: int | None = None,
        **arguments: Any,
    ) -> None:
        """Arguments in capitals are compiled in. A `Ref` arrives as a `View`."""
        if not prod(grid):
            return
        if any(size > most for size, most in zip(grid, MAX_GRID, strict=False)):
            raise UnsupportedError(f"{self.op}: a grid of {grid} is more than CUDA can launch")
        values: list[Any] = []
        hints: list[bool] = []

        def declare(value: Any) -> Any:
            if isinstance(value, Ref):
                return map_leaves(declare, _view(value))
            if value is None or isinstance(value, Constant):
                return value or Constant(None)
            type_, passed, hint = _parameter(value)
            values.append(passed)
            hints.append(hint)
            return Parameter(type_)

        assert arguments.keys() == set(kernel.arg_names)
        declared = tuple(
            Constant(arguments[name]) if name.isupper() else map_leaves(declare, arguments[name])
            for name in kernel.arg_names
        )
        variant = Variant(kernel, declared, tuple(hints), warps, stages, registers)
        self.steps.append(Step(variant, grid, values))


@dataclass(frozen=True)
class _Stride:
    elements: int


def _view(ref: Ref) -> View:
    """Strides of 0 and 1 are compiled in. An axis of size 1 passes for an aligned one."""
    strides = (
        _Stride(0) if size == 1 else Constant(stride) if stride in (0, 1) else _Stride(stride)
        for size, stride in zip(ref.shape, ref.layout.strides, strict=True)
    )
    return View(ref.address(), tuple(strides))


def _parameter(value: Any) -> tuple[str, Any, bool]:
    """A value's Triton type, what is passed for it, and whether 16 divides it."""
    if isinstance(value, Address):
        return "*" + TRITON_TYPES[value.dtype], value, value.offset % 16 == 0
    if isinstance(value, Check):
        return "*i64", value, True
    if isinstance(value, HasFailed):
        return "*u8", value, True
    if isinstance(value, _Stride):
        return "i64", np.int64(value.elements), value.elements % 16 == 0
    hint = isinstance(value, int) and value % 16 == 0
    if isinstance(value, int):
        value = varying(value)
    return TRITON_TYPES[value.dtype.name], value, hint


def scalar(value: float, dtype: DataType = DataType.FLOAT32) -> np.generic:
    """A number as kernels compute with it beside tensors of `dtype`."""
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return np.float32(value)
    result: np.generic = np.uint8(value) if dtype is DataType.BOOL else dtype.numpy.type(value)
    return result

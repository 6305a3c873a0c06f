"""Runs a kernel variant on Triton's interpreter, made to behave more like a GPU.

This leans on Triton's private names, so a new Triton can break it, as it can `shortcuts.py`.
"""

import dataclasses
import itertools
import math
import os
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np

assert "triton" not in sys.modules, "the interpreter must be chosen before Triton is imported"
os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.runtime import interpreter as stock  # noqa: E402
from triton.runtime.interpreter import TensorHandle  # noqa: E402

from cuda.stand_in import arithmetic, shortcuts  # noqa: E402
from treadle.core.trees import map_leaves  # noqa: E402
from treadle.cuda.compiler import Constant  # noqa: E402

_builder = stock.interpreter_builder
_running = SimpleNamespace(check_access=None)
_FLOAT32_PRODUCTS = {
    "IEEE": np.matmul,
    "TF32": arithmetic.tf32_product,
    "TF32x3": arithmetic.tf32x3_product,
}


def run(variant, grid, values, check_access):
    """`check_access(addresses, itemsize)` sees every load and store before it happens."""
    passed = iter(values)

    def argument(leaf):
        if isinstance(leaf, Constant):
            return leaf.value
        kind = tl.str_to_ty(leaf.type, None)
        return tl.tensor(TensorHandle(np.array([next(passed)]), kind), kind)

    arguments, kernel = map_leaves(argument, variant.arguments), variant.kernel.rewrite()
    with np.errstate(all="ignore"):
        _running.check_access = check_access
        _builder.set_grid_dim(*grid)
        # Backwards, because a GPU promises no order and forwards would hide a reliance on one.
        for index in itertools.product(*(reversed(range(size)) for size in grid)):
            _builder.set_grid_idx(*index)
            kernel(*arguments)


def _checked(access, mask_at):
    def checked(pointers, *rest):
        addresses = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)]
        if addresses.size:
            _running.check_access(addresses, pointers.get_element_ty().primitive_bitwidth // 8)
        return access(pointers, *rest)

    return checked


def _binary_op(lhs, rhs, op, stock_op=_builder.binary_op):
    """The stock one labels a comparison's result with its operands' type."""
    result = stock_op(lhs, rhs, op)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _bytes_of(words, dtype):
    return np.ascontiguousarray(words)[..., None].view(dtype)


def _dp4a(a, b, total):
    products = _bytes_of(a, np.int8).astype(np.int32) * _bytes_of(b, np.int8)
    return products.sum(-1, dtype=np.int32) + total


def _prmt(low, high, selectors):
    assert not (selectors & 0x8888).any(), "a nibble's fourth bit would ask for the byte's sign"
    source = (high.astype(np.uint64) << 32) | low.astype(np.uint32)
    result = np.zeros(source.shape, np.uint32)
    for place in range(4):
        chosen = ((selectors >> (4 * place)) & 7).astype(np.uint32)
        result |= ((source >> (8 * chosen)).astype(np.uint32) & 0xFF) << (8 * place)
    return result


def _inline_asm(text, constraints, values, types, pure, pack):
    instruction, kind = {
        "dp4a.s32.s32 $0, $1, $2, $3;": (_dp4a, tl.int32),
        "prmt.b32 $0, $1, $2, $3;": (_prmt, tl.uint32),
    }[text]
    result = TensorHandle(instruction(*(value.data for value in values)), kind)
    return SimpleNamespace(get_result=lambda _: result)


def _dot(a, b, total, precision, _):
    def operand(handle):
        if handle.dtype == tl.bfloat16:
            return handle.data.view(ml_dtypes.bfloat16).astype(np.float32)
        return handle.data.astype(np.float32)

    multiply = _FLOAT32_PRODUCTS[precision.name] if a.dtype == tl.float32 else np.matmul
    return TensorHandle(multiply(operand(a), operand(b)) + total.data, tl.float32)


def _convert_float(data, source, target, rounding):
    """The stock conversion to bfloat16 truncates, where a GPU rounds to nearest even."""
    kinds = {tl.bfloat16: ml_dtypes.bfloat16, tl.float16: np.float16, tl.float32: np.float32}
    return data.view(kinds[source]).astype(kinds[target])


def _library_function(formula):
    def function(*operands):
        result = formula(*(x.handle.data.astype(np.float64) for x in operands)).astype(np.float32)
        widest = max(operands, key=lambda x: len(x.shape))
        return tl.tensor(TensorHandle(result, tl.float32), widest.type)

    return function


def _extreme(self, tile, val_reduce_op, idx_reduce_op=None):
    """As stock, which warns about a row of NaN."""
    combine = {np.nanmax: np.fmax, np.nanmin: np.fmin}[val_reduce_op]
    result = combine.reduce(tile.handle.data, axis=self.axis, keepdims=self.keep_dims)
    return self.to_tensor(result, tile.dtype)


def _call(self, *args, **named):
    """The compiler sees through a `constexpr` to an object's fields, and the stock one does not."""

    def opened(x):
        return x.value if isinstance(x, tl.constexpr) and dataclasses.is_dataclass(x.value) else x

    return self.rewrite()(*map(opened, args), **named)


_builder.create_masked_load = _checked(_builder.create_masked_load, mask_at=0)
_builder.create_masked_store = _checked(_builder.create_masked_store, mask_at=1)
_builder.create_inline_asm = _inline_asm
_builder.binary_op = _binary_op
_builder.create_dot = _dot
_builder.create_fdiv = lambda lhs, rhs: _binary_op(lhs, rhs, arithmetic.quotient)
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
stock._convert_float = _convert_float
stock.ReduceOps.min_max = _extreme
libdevice.exp = _library_function(np.exp)
libdevice.log2 = _library_function(np.log2)
libdevice.sin = _library_function(np.sin)
libdevice.cos = _library_function(np.cos)
libdevice.pow = _library_function(np.power)
libdevice.fmod = _library_function(np.fmod)
libdevice.tanh = _library_function(np.tanh)
libdevice.erfc = _library_function(np.vectorize(math.erfc))
libdevice.sinpi = _library_function(lambda x: np.sin(np.pi * x))
libdevice.cospi = _library_function(lambda x: np.cos(np.pi * x))

shortcuts.install()
stock.InterpretedFunction.__call__ = _call

# Triton 3.6 calls `int` on a one-element array, which NumPy 2.4 refuses.
tl.tensor.__index__ = lambda self: int(self.handle.data.item())

# Triton 3.6 puts -1 in an unsigned array, which NumPy 2.5 refuses.
_builder.get_all_ones_value = lambda kind: TensorHandle(
    ~np.zeros(1, stock._get_np_dtype(kind)), kind.scalar
)

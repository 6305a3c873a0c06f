"""Quicker ways to the same results for Triton's interpreter, by way of its private names.

Most of its time goes on describing each tile's type and shape afresh, and little on the numbers.
"""

import functools
import inspect
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle

_semantic = TritonSemantic(stock.interpreter_builder)
_block_types, _tensor_fields, _numpy_types = {}, {}, {}


def _block_type(element, sizes, describe=tl.block_type.__init__):
    key = element.name, sizes
    if key not in _block_types:
        kind = object.__new__(tl.block_type)
        describe(kind, element, list(sizes))
        kind.sizes = sizes
        _block_types[key] = kind
    return _block_types[key]


def _init_block_type(self, element_ty, shape):
    sizes = tuple([size.value if isinstance(size, tl.constexpr) else size for size in shape])
    self.__dict__ = _block_type(element_ty, sizes).__dict__


def _init_tensor(self, handle, type, describe=tl.tensor.__init__):
    """All but the handle follows from the type."""
    if type.name not in _tensor_fields:
        describe(self, None, type)
        _tensor_fields[type.name] = self.__dict__
    self.__dict__ = {**_tensor_fields[type.name], "handle": handle}


def _numpy_type(kind, look_up=stock._get_np_dtype):
    if kind.name not in _numpy_types:
        _numpy_types[kind.name] = look_up(kind)
    return _numpy_types[kind.name]


def _cast(self, tile, target, fp_downcast_rounding=None, cast=TritonSemantic.cast):
    return tile if tile.dtype is target else cast(self, tile, target, fp_downcast_rounding)


_joint_sizes = functools.cache(np.broadcast_shapes)


def _spread(tile, sizes):
    if tile.type.sizes == sizes:
        return tile
    source = tile.handle
    data = np.empty(sizes, source.data.dtype if tile.type.sizes else _numpy_type(source.dtype))
    data[...] = source.data
    return tl.tensor(TensorHandle(data, source.dtype.scalar), _block_type(tile.dtype, sizes))


def _broadcast_together(self, left, right):
    """Triton's rule is NumPy's."""
    sizes = _joint_sizes(left.type.sizes, right.type.sizes)
    return _spread(left, sizes), _spread(right, sizes)


def _patch_builtin(owner, name, builtin, builder, scope):
    function = inspect.unwrap(builtin)

    def interpreted(*args, **named):
        named["_semantic"] = _semantic
        return function(*args, **named)

    setattr(owner, name, interpreted)


def install():
    tl.dtype.sizes = ()
    tl.block_type.__init__ = _init_block_type
    tl.tensor.__init__ = _init_tensor
    TritonSemantic.cast = _cast
    TritonSemantic.broadcast_impl_value = _broadcast_together
    stock._get_np_dtype = _numpy_type
    stock._patch_attr = _patch_builtin
    # Once, where stock Triton patches the language again at every call of a helper.
    stock._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))

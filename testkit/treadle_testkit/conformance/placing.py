"""Turn a case's arrays into a backend's tensors, in awkward layouts."""

from typing import Any

import numpy as np

from treadle.tensors.tensor import Tensor
from treadle_interfaces import ComputeBackend, KVCache, TensorLike
from treadle_testkit.conformance.samples import Array, Pages


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name


def widened(value: Any) -> Any:
    """An argument as the references take it."""
    if isinstance(value, np.ndarray):
        return value.astype(np.float64) if is_float(value) else value
    if isinstance(value, Pages):
        return Pages(*map(widened, value))
    return [widened(item) for item in value] if isinstance(value, list) else value


def place(backend: ComputeBackend, value: Any, random: np.random.Generator | None = None) -> Any:
    """An argument as the backend takes it. With `random`, its strides are scrambled."""
    if isinstance(value, np.ndarray):
        if random is None:
            return backend.factory.from_numpy(value)
        return _scrambled(backend, value, random)
    if isinstance(value, Pages):
        return _filled_cache(backend, value)
    if isinstance(value, dict):
        return {name: place(backend, item, random) for name, item in value.items()}
    return [place(backend, item, random) for item in value] if isinstance(value, list) else value


def _scrambled(backend: ComputeBackend, array: Array, random: np.random.Generator) -> TensorLike:
    """A view within a larger tensor, whose other values spoil any result that strays onto them."""
    shape = array.shape
    core = array[(*(slice(1 if stride == 0 else None) for stride in array.strides), ...)]
    order = random.permutation(array.ndim) if random.random() < 0.4 else np.arange(array.ndim)
    stored = core.transpose(order)
    steps = random.choice([1, 1, 1, -1, 2, -2], array.ndim).tolist()
    sizes = [size * abs(step) + 2 for size, step in zip(stored.shape, steps, strict=True)]
    inside: Any = (*(slice(1, -1),) * array.ndim, ...)
    picked: Any = (*(slice(None, None, step) for step in steps), ...)
    whole = np.full(sizes, np.nan if is_float(array) else 101, array.dtype)
    whole[inside][picked] = stored
    tensor = backend.factory.from_numpy(whole)[inside][picked]
    tensor = backend.ops.permute(tensor, np.argsort(order).tolist())
    if tensor.shape != shape and isinstance(tensor, Tensor):
        return tensor.alias(tensor.layout.broadcast(shape))
    return tensor if tensor.shape == shape else backend.factory.from_numpy(array)


def _filled_cache(backend: ComputeBackend, contents: Pages) -> KVCache:
    pages, page_size, kv_heads, dim = contents.keys.shape
    value_dim = contents.values.shape[-1]
    widths: dict[str, Any] = {} if value_dim == dim else {"value_dim": value_dim}
    cache = backend.factory.kv_cache(pages, page_size, kv_heads, dim, contents.keys.dtype, **widths)
    slots = np.arange(pages * page_size, dtype=np.int32)
    k, v = (part.reshape(-1, *part.shape[2:]) for part in contents)
    backend.ops.write_kv(cache, *place(backend, [k, v, slots[None, :pages], 0 * slots, slots]))
    return cache

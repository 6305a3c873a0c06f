"""ggml's CPU products at their best: one prebuilt graph, with weights repacked where ggml can."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from benchmarks import llama_peer

FLOAT_TYPES = {"float32": 0, "float16": 1, "bfloat16": 30}


class _ContextOptions(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (_P, _ContextOptions),
    "free": (None, _P),
    "row_size": (c_size_t, c_int, c_int64),
    "quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    "new_tensor_2d": (_P, _P, c_int, c_int64, c_int64),
    "mul_mat": (_P, _P, _P, _P),
    "new_graph_custom": (_P, _P, c_size_t, c_bool),
    "build_forward_expand": (None, _P, _P),
    "backend_cpu_init": (_P,),
    "backend_cpu_reg": (_P,),
    "backend_cpu_buffer_type": (_P,),
    "backend_cpu_set_n_threads": (None, _P, c_int),
    "backend_free": (None, _P),
    "backend_reg_dev_get": (_P, _P, c_size_t),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_free": (None, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _P, _P),
}


@cache
def _function(name: str) -> Callable[..., Any]:
    llama_peer.start()
    folder = Path(llama_cpp.llama_cpp._base_path)
    library = ctypes.CDLL(str(next(folder.glob("libggml-cpu.*"))))  # It links the base library.
    return ctypes.CFUNCTYPE(*_SIGNATURES[name])((f"ggml_{name}", library))


def _ggml(name: str, *args: Any) -> Any:
    return _function(name)(*args)


def quantize(values: NDArray[np.float32], type_id: int) -> NDArray[np.uint8]:
    rows, length = values.shape
    blocks = np.empty((rows, _ggml("row_size", type_id, length)), np.uint8)
    _ggml("quantize_chunk", type_id, values.ctypes.data, blocks.ctypes.data, 0, rows, length, None)
    return blocks


class Products:
    """Calling it multiplies `x` by each of `copies` copies of a weight."""

    def __init__(self, weight: Any, type_id: int, x: Any, copies: int, threads: int) -> None:
        self._backend = _ggml("backend_cpu_init")
        _ggml("backend_cpu_set_n_threads", self._backend, threads)
        registry, plain = _ggml("backend_cpu_reg"), _ggml("backend_cpu_buffer_type")
        device = _ggml("backend_reg_dev_get", registry, 0)
        lister = _ggml(
            "backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts"
        )
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(_P), _P)(lister)(device)

        self._result = np.empty((len(x), len(weight)), np.float32)
        for buffer_type in *takewhile(bool, (extras[at] for at in count())), plain:
            self._contexts = [_ggml("init", _ContextOptions(1 << 24, None, True)) for _ in "wx"]
            stored, work = self._contexts
            shape = x.shape[1], len(weight)
            weights = [_ggml("new_tensor_2d", stored, type_id, *shape) for _ in range(copies)]
            self._buffers = [_ggml("backend_alloc_ctx_tensors_from_buft", stored, buffer_type)]
            source = _ggml("new_tensor_2d", work, FLOAT_TYPES["float32"], *x.shape[::-1])
            self._outputs = [_ggml("mul_mat", work, each, source) for each in weights]
            if _ggml("backend_dev_supports_op", device, self._outputs[0]):
                break
            self._release()
        self._buffers.append(_ggml("backend_alloc_ctx_tensors_from_buft", work, plain))
        self._graph = _ggml("new_graph_custom", work, 4 * copies + 16, False)
        for output in self._outputs:
            _ggml("build_forward_expand", self._graph, output)
        for tensor, array in (source, x), *((each, weight) for each in weights):
            _ggml("backend_tensor_set", tensor, array.ctypes.data, 0, array.nbytes)

    def __call__(self) -> None:
        _ggml("backend_graph_compute", self._backend, self._graph)

    def result(self) -> NDArray[np.float32]:
        out = self._result
        _ggml("backend_tensor_get", self._outputs[-1], out.ctypes.data, 0, out.nbytes)
        return out

    def _release(self) -> None:
        for buffer in self._buffers:
            _ggml("backend_buffer_free", buffer)
        for context in self._contexts:
            _ggml("free", context)

    def __del__(self) -> None:
        self._release()
        _ggml("backend_free", self._backend)

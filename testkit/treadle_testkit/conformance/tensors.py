"""Making tensors, viewing them, converting them and moving them."""

from collections.abc import Callable
from math import inf, nan
from typing import Any

import numpy as np
import pytest

from treadle.registry import BackendFactory
from treadle_interfaces import (
    ComputeBackend,
    DataType,
    DeviceError,
    DTypeError,
    InvalidArgumentError,
    ShapeError,
    TensorLike,
    WeightNotFoundError,
)
from treadle_testkit.conformance.base import Suite, needs
from treadle_testkit.conformance.placing import place
from treadle_testkit.conformance.samples import Array, Draw
from treadle_testkit.helpers import assert_close, initialized

each_dtype = pytest.mark.parametrize("dtype", DataType)


def _misaligned(array: Array) -> Array:
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


_ARRANGEMENTS: dict[str, Callable[[Array], Array]] = {
    "fortran": np.asfortranarray,
    "reversed": lambda array: array[::-1, ::-2],
    "broadcast": lambda array: np.broadcast_to(array[0], (3, 6)),
    "big-endian": lambda array: array.astype(">f4"),
    "misaligned": _misaligned,
    "record field": lambda array: np.rec.fromarrays([array.astype("i1"), array])["f1"],
    "float64": lambda array: array.astype(np.float64),
    "0-d": lambda array: array[1, 2, ...],
    "empty": lambda array: array[:0],
}


class TensorTests(Suite):
    @each_dtype
    def test_a_tensor_keeps_its_values(self, backend: ComputeBackend, dtype: DataType) -> None:
        needs(backend, dtypes=[dtype])
        for case in range(self.examples):
            draw = Draw([self.seed], case, dtype, ())
            array = draw.array(draw.shape())
            tensor = place(backend, array, draw.random)
            assert isinstance(tensor, TensorLike)
            assert (tensor.dtype, tensor.ndim) == (dtype, array.ndim)
            assert (tensor.size, tensor.nbytes) == (array.size, array.nbytes)
            copy = backend.factory.from_tensor(tensor)
            assert copy.is_contiguous
            for each in tensor, copy:
                assert_close(each, array, rtol=0, atol=0)
            assert_close(tensor.reshape(array.size), array.reshape(-1), rtol=0, atol=0)

    @pytest.mark.parametrize("arrangement", _ARRANGEMENTS)
    def test_from_numpy_takes_any_array(self, backend: ComputeBackend, arrangement: str) -> None:
        array = _ARRANGEMENTS[arrangement](np.arange(24, dtype=np.float32).reshape(4, 6))
        tensor = backend.factory.from_numpy(array)
        assert (tensor.dtype, tensor.shape) == ("float32", array.shape)
        assert tensor.tolist() == array.tolist()

    def test_from_numpy_and_to_numpy_copy(self, backend: ComputeBackend) -> None:
        array = np.ones(3, np.float32)
        tensor = backend.factory.from_numpy(array)
        array[0] = 2
        tensor.to_numpy()[1] = 3
        assert tensor.tolist() == [1, 1, 1]

    @each_dtype
    def test_fills_overwrite_reused_memory(self, backend: ComputeBackend, dtype: DataType) -> None:
        needs(backend, dtypes=[dtype])
        factory, value = backend.factory, 1 if dtype is DataType.BOOL else 7
        assert factory.full((3, 45), value, dtype).tolist() == [[value] * 45] * 3
        assert factory.zeros((3, 45), dtype).tolist() == [[0] * 45] * 3
        assert factory.ones((), dtype).tolist() == 1
        like = factory.zeros_like(factory.empty((2, 0), dtype))
        assert (like.shape, like.dtype) == ((2, 0), dtype)

    def test_a_new_cache_holds_zeros(self, backend: ComputeBackend) -> None:
        needs(backend, features=["paged_attention"])
        factory = backend.factory
        factory.full(4096, nan).to_numpy()
        backend.memory.trim()
        paging = place(backend, [np.array(each, np.int32) for each in ([[3, 1]], [0], [31])])
        cache = factory.kv_cache(4, 16, 2, 16)
        result = backend.ops.paged_attention(factory.ones((1, 2, 16)), cache, *paging)
        assert_close(result, np.zeros((1, 2, 16)))

    def test_random_fills_follow_their_seed(self, backend: ComputeBackend) -> None:
        factory = backend.factory
        uniform = factory.uniform(4000, -1, 3, seed=1).to_numpy()
        normal = factory.normal(4000, 5, 2, seed=1).to_numpy()
        assert -1 <= uniform.min() < uniform.max() < 3
        moments = [uniform.mean(), uniform.std(), normal.mean(), normal.std()]
        assert_close(moments, [1, 4 / 12**0.5, 5, 2], atol=0.15)
        assert factory.uniform(4000, -1, 3, seed=1).tolist() == uniform.tolist()
        assert factory.normal(4000, 5, 2, seed=2).tolist() != normal.tolist()

    @pytest.mark.parametrize(
        ("source", "values", "target", "expected"),
        [
            ("float32", [1.9, -1.9, nan, inf, -inf], "int32", [1, -1, 0, 2**31 - 1, -(2**31)]),
            ("float32", [1e30, -1e30, nan], "int64", [2**63 - 1, -(2**63), 0]),
            ("float32", [-5, 300, 7.5], "uint8", [0, 255, 7]),
            ("float32", [0, -0.5, nan], "bool", [False, True, True]),
            ("float32", [2049, 2051, 1e6, 2**-24, nan], "float16", [2048, 2052, inf, 2**-24, nan]),
            ("float32", [257, 259, 257.5, -inf, nan], "bfloat16", [256, 260, 258, -inf, nan]),
            ("float16", [2**-24, 65504, -inf], "float32", [2**-24, 65504, -inf]),
            ("bfloat16", [2.0**100, -1.5], "float16", [inf, -1.5]),
            ("uint32", [2**32 - 1, 2**24 + 1], "int64", [2**32 - 1, 2**24 + 1]),
            ("int8", [-128, 127], "float32", [-128, 127]),
            ("bool", [True, False], "float32", [1, 0]),
        ],
    )
    def test_to_dtype_rounds_and_saturates(
        self, backend: ComputeBackend, source: str, values: Any, target: str, expected: Any
    ) -> None:
        needs(backend, dtypes=[source, target])
        result = backend.factory.from_numpy(values, source).to_dtype(target)
        assert result.dtype == target
        assert_close(result, expected, rtol=0, atol=0)

    def test_views_take_no_memory(self, backend: ComputeBackend) -> None:
        x = backend.factory.from_slice(np.arange(12), (3, 4))
        used = backend.memory.info().used
        views = x.view((1, 1), (3, 3)), x.narrow(1, 3, 1), x.reshape((2, -1)), x[-1, ::-2]
        assert backend.memory.info().used == used
        assert [view.tolist() for view in views] == [
            [[5, 6], [9, 10]],
            [[3], [7], [11]],
            [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]],
            [11, 9],
        ]
        assert [view.is_contiguous for view in views] == [False, False, True, False]

    @pytest.mark.parametrize("shape", [(1, 6), (2, 3), (6,), (-1,), ((1, 6),), (1, 2, 3)], ids=str)
    def test_view_refuses_a_shape(self, backend: ComputeBackend, shape: Any) -> None:
        with pytest.raises(ShapeError, match="use reshape"):
            backend.factory.ones(6).view(*shape)

    def test_operators_are_ops(self, backend: ComputeBackend) -> None:
        needs(backend, ops=["add", "sub", "mul", "div", "matmul"])
        x = backend.factory.from_numpy([1.0, 2.0])
        assert ((1 - x) * 3 + 4 / x + -x / 2).tolist() == [3.5, -2]
        assert (x @ x).tolist() == 5

    def test_the_factory_refuses_bad_arguments(self, backend: ComputeBackend) -> None:
        with pytest.raises(ShapeError):
            backend.factory.zeros((2, -1))
        with pytest.raises(ShapeError):
            backend.factory.from_slice([1, 2, 3], (2, 2))
        with pytest.raises(DTypeError):
            backend.factory.from_numpy(np.array([1j]))
        with pytest.raises(DeviceError):
            backend.factory.zeros(1, device="cuda:99")

    def test_a_tensor_crosses_backends_only_when_moved(
        self, backend: ComputeBackend, backend_factory: BackendFactory
    ) -> None:
        other = backend_factory()
        with initialized(other):
            theirs = other.factory.from_numpy([1.0, 2.0])
            with pytest.raises(DeviceError, match="to_device"):
                backend.ops.add(theirs, 1)
            assert backend.ops.add(theirs.to_device(backend), 1).tolist() == [2, 3]
            on_host = theirs.to_cpu()
        assert (str(on_host.device), on_host.tolist()) == ("cpu", [1, 2])

    def test_nothing_reaches_the_host_implicitly(self, backend: ComputeBackend) -> None:
        x = backend.factory.ones(2)
        with pytest.raises(DTypeError, match="from_numpy"):
            backend.ops.add(x, np.ones(2, np.float32))  # type: ignore[arg-type]
        if backend.is_accelerated:
            with pytest.raises(DeviceError, match="to_numpy"):
                np.asarray(x)
            with pytest.raises(DeviceError):
                backend.ops.add(x, x.to_cpu())
        else:
            assert np.asarray(x).tolist() == [1, 1]
            assert backend.ops.add(x, x.to_cpu()).tolist() == [2, 2]

    def test_dlpack_shares_host_memory_past_shutdown(self, backend_factory: BackendFactory) -> None:
        backend = backend_factory()
        needs(backend, accelerated=False)
        with initialized(backend):
            array = np.zeros((2, 3), np.float32)
            shared = backend.factory.from_dlpack(array.T)
            array[0, 2] = 5
            exported = np.from_dlpack((shared + 1)[::-1])
            backend.factory.full((3, 2), 9)
        assert exported.tolist() == [[6, 1], [1, 1], [1, 1]]

    @each_dtype
    def test_dlpack_shares_every_dtype(self, backend: ComputeBackend, dtype: DataType) -> None:
        needs(backend, dtypes=[dtype], accelerated=False)
        x = backend.factory.from_numpy([[1, 0, 0], [0, 1, 1]], dtype)[:, ::2]
        shared = backend.factory.from_dlpack(x)
        assert (shared.dtype, shared.tolist()) == (dtype, [[1, 0], [0, 1]])
        assert np.shares_memory(np.asarray(shared), np.asarray(x))

    def test_the_store_keeps_weights_by_name(self, backend: ComputeBackend) -> None:
        weights = backend.weights
        weights.put("a", [1.0, 2.0])
        with pytest.raises(InvalidArgumentError, match="replace=True"):
            weights.put("a", [3.0])
        assert weights["a"].tolist() == [1, 2]
        weights.put("a", [3.0], replace=True)
        assert {name: weight.tolist() for name, weight in weights.items()} == {"a": [3]}
        weights.remove("a")
        with pytest.raises(WeightNotFoundError):
            weights["a"]

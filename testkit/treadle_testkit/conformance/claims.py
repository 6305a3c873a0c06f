"""Each capability means what it says, whether it is claimed or not."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytest

from treadle.ops import PUBLIC
from treadle_interfaces import ComputeBackend, DataType, QuantType, TensorLike, UnsupportedError
from treadle_testkit.conformance.base import Suite, needs
from treadle_testkit.conformance.placing import place
from treadle_testkit.conformance.quantized import random_weight
from treadle_testkit.helpers import assert_close, wait_for


def _needs_invariance(backend: ComputeBackend, op: str) -> None:
    needs(backend, ops=[op])
    if not backend.capabilities().extra.get("batch_invariant"):
        pytest.skip(f"{backend.name} does not claim batch invariance")


def _check_invariance(
    backend: ComputeBackend, fn: Callable[..., TensorLike], *batches: TensorLike
) -> None:
    whole = fn(*batches).to_numpy()
    for rows in slice(1), slice(1, 3), slice(3, 10), slice(-1, None), slice(4, None):
        assert_close(fn(*(batch[rows] for batch in batches)), whole[rows], rtol=0, atol=0)
    if backend.capabilities().supports_graphs:
        graph = wait_for(partial(backend.capture, fn, *batches))
        assert_close(graph(*batches), whole, rtol=0, atol=0)


class ClaimTests(Suite):
    def test_flags_agree_with_what_is_listed(self, backend: ComputeBackend) -> None:
        can = backend.capabilities()
        assert can.supported_ops <= PUBLIC.keys()
        assert can.supports_fp16 == (DataType.FLOAT16 in can.supported_dtypes)
        assert can.supports_bf16 == (DataType.BFLOAT16 in can.supported_dtypes)
        assert can.supports_int8 == (DataType.INT8 in can.supported_dtypes)
        assert can.supports_paged_attention == (
            {"write_kv", "paged_attention"} <= can.supported_ops
        )
        assert can.supports_custom_kernels == (backend.kernels is not None)
        # One instance drives one device, so nothing could prove these two.
        assert not can.supports_tensor_parallelism
        assert not can.supports_pipeline_parallelism

    def test_unclaimed_dtypes_and_graphs_are_refused(self, backend: ComputeBackend) -> None:
        can = backend.capabilities()
        for dtype in set(DataType) - can.supported_dtypes:
            with pytest.raises(UnsupportedError, match=dtype):
                backend.factory.zeros(1, dtype)
        if not can.supports_graphs:
            with pytest.raises(UnsupportedError, match="graphs"):
                wait_for(partial(backend.capture, lambda: None))

    def test_stated_limits_are_enforced(self, backend: ComputeBackend) -> None:
        can, empty = backend.capabilities(), backend.factory.empty
        if can.max_tensor_dims is not None:
            assert empty((1,) * can.max_tensor_dims).ndim == can.max_tensor_dims
            with pytest.raises((UnsupportedError, ValueError)):
                empty((1,) * (can.max_tensor_dims + 1))
        for most, axis in (can.max_batch_size, 0), (can.max_sequence_length, 2):
            if most is not None and "attention" in can.supported_ops:
                x = empty([most + 1 if at == axis else 1 for at in range(3)] + [0])
                with pytest.raises(UnsupportedError, match=str(most)):
                    backend.ops.attention(x, x, x)

    def test_host_memory_has_the_stated_alignment(self, backend: ComputeBackend) -> None:
        needs(backend, accelerated=False)
        arrays = [np.asarray(backend.factory.empty(size)) for size in range(1, 2000, 99)]
        alignment = backend.capabilities().memory_alignment
        assert {array.ctypes.data % alignment for array in arrays} == {0}

    def test_flash_attention_never_holds_all_the_scores(self, backend: ComputeBackend) -> None:
        needs(backend, features=["flash_attention"])
        length = 640
        q = backend.factory.zeros((1, 1, length, 16))
        v = np.broadcast_to(np.arange(length, dtype=np.float32)[:, None], q.shape)
        result = backend.ops.attention(q, q, place(backend, v), causal=True)
        assert_close(result, v / 2)
        assert backend.memory.info().peak < 4 * length**2

    @pytest.mark.parametrize("kind", ["float32", "bfloat16", "q8_0", "q4_k"])
    def test_linear_is_batch_invariant(self, backend: ComputeBackend, kind: str) -> None:
        _needs_invariance(backend, "linear")
        weight: Any
        if kind.startswith("q"):
            weight, _ = random_weight(backend, QuantType.parse(kind), 70, 768)
        else:
            needs(backend, dtypes=[kind])
            weight = backend.factory.normal((70, 768), seed=1, dtype=kind)
        x = np.random.default_rng(self.seed).standard_normal((45, 768), np.float32)
        x[5, 100] = 500  # An outlier, which must change how no other row is rounded.
        _check_invariance(backend, lambda x: backend.ops.linear(x, weight), place(backend, x))

    @pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "softmax", "silu", "sum"])
    def test_row_ops_are_batch_invariant(self, backend: ComputeBackend, op: str) -> None:
        _needs_invariance(backend, op)
        x = backend.factory.normal((45, 1031), seed=self.seed)
        rest = [x[0]] if op.endswith("norm") else [-1] if op == "sum" else []
        _check_invariance(backend, lambda x: getattr(backend.ops, op)(x, *rest), x)

    @pytest.mark.parametrize("op", ["sum", "mean"])
    @pytest.mark.parametrize("axis", [1, 2])
    def test_a_sum_owes_nothing_to_strides(
        self, backend: ComputeBackend, op: str, axis: int
    ) -> None:
        _needs_invariance(backend, op)
        x = np.ones((12, 32, 32), np.float32)
        x[:, 0, 1:] = x[:, 1:, 0] = 1e30  # These cancel, and erase what was added between them.
        x[:, 16, 1:] = x[:, 1:, 16] = -1e30
        turned = backend.ops.transpose(place(backend, x))
        _check_invariance(backend, lambda x: getattr(backend.ops, op)(x, axis), turned)

    def test_attention_is_invariant_to_how_a_prompt_is_cut(self, backend: ComputeBackend) -> None:
        _needs_invariance(backend, "attention")
        q, k, v = (backend.factory.normal((1, n, 150, 32), seed=s) for s, n in enumerate((4, 2, 2)))
        whole = backend.ops.attention(q, k, v, causal=True).to_numpy()
        for start, end in (0, 1), (1, 70), (70, 149), (149, 150):
            part = q[:, :, start:end], k[:, :, :end], v[:, :, :end]
            result = backend.ops.attention(*part, causal=True)
            assert_close(result, whole[:, :, start:end], rtol=0, atol=0)

    def test_paged_attention_is_batch_invariant(self, backend: ComputeBackend) -> None:
        _needs_invariance(backend, "paged_attention")
        q, k, v = (backend.factory.normal((300, n, 32), seed=s) for s, n in enumerate((4, 2, 2)))
        cache, tokens = backend.factory.kv_cache(19, 16, 2, 32), np.arange(300, dtype=np.int32)
        table, *paging = place(backend, [tokens[None, 18::-1], 0 * tokens, tokens])
        backend.ops.write_kv(cache, k, v, table, *paging)
        _check_invariance(
            backend, lambda q, *at: backend.ops.paged_attention(q, cache, table, *at), q, *paging
        )

"""Backends with one fault each, and the conformance test that should find it.

`test_broken_backends.py` runs this file in a pytest of its own, where all of it should fail.
"""

from functools import partial

import numpy as np
import pytest

from treadle.core.jobs import Job
from treadle.tensors.memory import Block
from treadle.tensors.tensor import Quantized
from treadle_testkit import MockBackend, kernels
from treadle_testkit.backend import MockEngine
from treadle_testkit.conformance import BackendConformance

CAUGHT_BY = {}
VALUES = "test_op_agrees_with_its_reference"
KNOWN = "test_op_gives_known_values"


def broken(name, test, factory):
    class Suite(BackendConformance):
        @pytest.fixture
        def backend_factory(self):
            return factory

    globals()[f"Test_{name}"], CAUGHT_BY[name] = Suite, test


def with_engine(device="cuda:0", capabilities=None, **methods):
    engine_type = type("Engine", (MockEngine,), methods)
    backend_type = type("Backend", (MockBackend,), {"engine_type": engine_type})
    return partial(backend_type, device, capabilities=capabilities)


def with_kernel(op, kernel, **options):
    def compute(self, name, args):
        return kernel(**args) if name == op else MockEngine.compute(self, name, args)

    return with_engine(compute=compute, **options)


def overriding(op, **changes):
    return with_kernel(op, lambda **args: kernels.KERNELS[op](**args | changes))


def with_backend(**methods):
    return type("Backend", (MockBackend,), methods)


def naive_softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def one_pass_layer_norm(x, weight, bias, eps):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean**2 + eps) * weight


def causal_from_the_top(q, k, v, mask, causal, **rest):
    return kernels.KERNELS["attention"](
        q, k, v, np.tri(q.shape[2], k.shape[2], dtype=bool), False, **rest
    )


def heads_in_turn(q, k, v, **rest):
    k, v = (np.tile(each, (1, q.shape[1] // each.shape[1], 1, 1)) for each in (k, v))
    return kernels.KERNELS["attention"](q, k, v, **rest)


def float32_angles(x, positions, theta, interleaved, frequencies):
    half = x.shape[-1] // 2
    rates = (theta ** (-np.arange(half) / half)).astype(np.float32)
    return kernels.KERNELS["rope"](x, positions, theta, interleaved, rates)


def rounding_to(levels):
    def linear(x, **rest):
        step = np.abs(x).max(-1, keepdims=True) / levels
        return kernels.KERNELS["linear"](np.round(x / step) * step, **rest)

    return with_kernel("linear", linear)


def batch_dependent_linear(x, weight, **rest):
    order = np.s_[..., :: 1 if len(x) > 1 else -1]
    return kernels.KERNELS["linear"](x[order].copy(), weight[order].copy(), **rest)


def ignoring_strides(self, call, operands, job):
    def flattened(tensor):
        return (
            tensor.alias(call.outputs[0]) if min(tensor.layout.strides, default=0) > 0 else tensor
        )

    MockEngine.run(self, call, list(map(flattened, operands)), job)


def always_the_first_expert(self, call, operands, job):
    def first(each):
        is_quantized = isinstance(each, Quantized)
        return (
            Quantized(each.layout, each.buffer, each.buffer.block.address) if is_quantized else each
        )

    MockEngine.run(self, call, list(map(first, operands)), job)


def leaking(self, call, operands, job):
    if call.op == "concat":
        vars(self).setdefault("kept", []).append(operands[-1])
    MockEngine.run(self, call, operands, job)


def scaling_in_place(x, weight, eps):
    x /= np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    return x * weight


def misaligned(self, nbytes, lasting):
    block = MockEngine.allocate(self, nbytes + 16, lasting)
    return Block(block.address + 16, nbytes, block.handle)


def stale_status(self):
    return vars(self).setdefault("first_status", MockBackend.status(self))


def claiming(**claims):
    def capabilities(self):
        true = MockBackend.capabilities(self)
        return true.model_copy(update=claims) if self.dispatcher.ready else true

    return with_backend(capabilities=capabilities)


async def run_on_the_loop(self, fn, *args):
    return fn(*args)


def replaying_once(self, launches):
    for launch in launches:
        launch.program.run(launch.operands, Job())
    return lambda job: None


broken("wrong_axis", f"{VALUES}[softmax-float32]", overriding("softmax", axis=-1))
broken("ignored_mask", f"{VALUES}[attention-float32]", overriding("attention", mask=None))
broken("ignored_bias", f"{VALUES}[linear-bfloat16]", overriding("linear", bias=None))
broken("ignored_eps", f"{VALUES}[rms_norm-float16]", overriding("rms_norm", eps=1e-6))
broken("ignored_top_p", f"{VALUES}[sample-float32]", overriding("sample", top_p=1.0))
broken("tanh_for_erf", f"{VALUES}[gelu-float32]", overriding("gelu", approximate="tanh"))
broken("ignored_strides", f"{VALUES}[exp-float32]", with_engine(run=ignoring_strides))
broken("wrong_kv_head", f"{VALUES}[attention-float16]", with_kernel("attention", heads_in_turn))
broken(
    "lost_write",
    f"{KNOWN}[write_kv-one slot, and padding]",
    with_kernel("write_kv", lambda **_: ()),
)
broken("integers_as_floats", f"{VALUES}[add-int64]", with_kernel("add", lambda a, b: 1.0 * a + b))
broken("softmax_overflow", f"{KNOWN}[softmax-large]", with_kernel("softmax", naive_softmax))
broken(
    "cancelling_variance",
    f"{KNOWN}[layer_norm-far from zero]",
    with_kernel("layer_norm", one_pass_layer_norm),
)
broken(
    "misplaced_causal_mask",
    f"{KNOWN}[attention-queries come last]",
    with_kernel("attention", causal_from_the_top),
)
broken(
    "drifting_angles", f"{KNOWN}[rope-angles of 1e8 and 1e6]", with_kernel("rope", float32_angles)
)
broken(
    "skipped_nan",
    f"{KNOWN}[argmax-NaN ranks highest]",
    with_kernel("argmax", lambda x, axis: np.nanargmax(x, axis)),
)
broken(
    "wrapped_id",
    "test_an_index_out_of_range_fails_that_call_alone[embedding-replay]",
    with_kernel("embedding", lambda table, ids, dtype: table.take(ids, 0, mode="wrap")),
)
broken(
    "changed_input",
    "test_op_leaves_its_inputs_alone[rms_norm]",
    with_kernel("rms_norm", scaling_in_place),
)
broken("coarse_rounding", "test_quantized_product_is_accurate[Q4_K]", rounding_to(63))
broken("erased_neighbours", "test_outliers_do_not_erase_their_neighbours[1-q8_0]", rounding_to(127))
broken(
    "wrong_expert",
    "test_a_stack_is_indexed_by_expert[Q8_0]",
    with_engine(run=always_the_first_expert),
)
broken(
    "false_invariance",
    "test_linear_is_batch_invariant[float32]",
    with_kernel(
        "linear", batch_dependent_linear, capabilities={"extra": {"batch_invariant": True}}
    ),
)
broken(
    "false_capability",
    "test_flags_agree_with_what_is_listed",
    claiming(supports_tensor_parallelism=True),
)
broken("unenforced_limit", "test_stated_limits_are_enforced", claiming(max_batch_size=8))
broken(
    "false_alignment",
    "test_host_memory_has_the_stated_alignment",
    with_engine("cpu", allocate=misaligned),
)
broken("leak", "test_no_op_leaks", with_engine(run=leaking))
broken(
    "ignored_memory_limit",
    "test_weights_count_until_removed_or_shut_down[asyncio]",
    lambda memory_limit=None: MockBackend(),
)
broken("stale_status", "test_status_is_live", with_backend(status=stale_status))
broken(
    "blocked_loop", "test_jobs_run_in_order_off_the_loop[trio]", with_backend(run=run_on_the_loop)
)
broken("frozen_graph", "test_op_replays_on_new_arguments[exp]", with_engine(link=replaying_once))

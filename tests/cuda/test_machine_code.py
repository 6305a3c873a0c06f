"""What the kernels compile to, at the sizes of real models. This needs no GPU."""

import importlib
import inspect
import pkgutil
import re
from math import prod

import pytest

from cuda.stand_in.fake_cupy import SHARED_MEMORY
from cuda.stand_in.machine import declared_parameters
from treadle.core.layout import channels_last, dense, paged, quantized
from treadle.cuda import compiler, kernels
from treadle.cuda.driver import Gpu
from treadle.ops import PUBLIC, fused, internal, ranges
from treadle.ops.op import Part
from treadle.quant import FORMATS
from treadle_interfaces import DataType, KernelError, QuantType

F32, F16, BF16, I32 = map(DataType, ("float32", "float16", "bfloat16", "int32"))
OPS = PUBLIC | {op.name: op for op in (internal.copy, internal.full, internal.dequantize)}
WIDE_LOAD, TENSOR_CORE = r"LDG(STS)?\.E.*\.128", {80: "HMMA", 90: "HGMMA"}
MOST_BARRIERS = 4
"""In an iteration of the main loop of a product of up to 16 rows."""
exhaustive = pytest.mark.exhaustive


def tensor(dtype, *shape):
    return dense(shape, DataType(dtype))


def call(op, *args, **named):
    bound = OPS[op].signature.bind(*args, **named)
    bound.apply_defaults()
    return OPS[op].check(*bound.args)


def other_calls(dtype):
    x, w, logits = tensor(dtype, 512, 4096), tensor(F32, 4096), tensor(dtype, 8, 128256)
    ids, per_row = tensor(I32, 512), tensor(F32, 8)
    yield from (call(op, x, x) for op in ("add", "sub", "mul", "div", "silu_mul"))
    yield from (call("minimum", x, 0), call("maximum", x, x), call("abs", x), call("log", x))
    yield from (call("compare", each, 1, "<=") for each in (x, ids))
    yield from (call(op, x) for op in ("exp", "sqrt", "tanh", "relu", "silu", "gelu", "softmax"))
    yield from (call(op, x) for op in ("sum", "mean", "max", "argmax"))
    yield from (call("copy", x.permuted((1, 0)), to) for to in (F32, I32, "bool"))
    yield call("gelu", x, "tanh")
    yield call("where", tensor("bool", 512, 1), x, 0.0)
    yield call("full", (512,), 1, dtype)
    yield from (call(op, (x, x), 1) for op in ("concat", "stack"))
    yield call("sum", x, 0)
    yield call("layer_norm", x, w, w)
    yield call("rms_norm", x, w)
    yield call("add_rms_norm", x, x, w)
    yield call("embedding", x, ids, dtype)
    yield call("matmul", tensor(dtype, 8, 512, 1024), tensor(dtype, 1024, 512))
    yield call("top_k", logits, 50)
    yield call("sample", logits, 1, 2, 0.8, 40, 0.9)
    yield call("sample", tensor(dtype, 8, 100), 1, 2, 0.8, 40, 0.9)
    seeds = tensor("int64", 8)
    yield call("sample", logits, seeds, seeds, per_row, seeds, per_row, per_row, tensor(I32, 8, 64))
    yield call("rope", tensor(dtype, 512, 32, 128), ids)
    yield call("rope", tensor(dtype, 512, 32, 128), ids, 1e4, True, tensor(F32, 64))


def vision_calls(dtype):
    """Each dtype takes one memory order, to keep the kernels few."""
    x, bias = (dense if dtype is F32 else channels_last)((8, 256, 56, 56), dtype), tensor(F32, 256)
    for op in "conv", "conv_transpose":
        yield call(op, x, tensor(dtype, 256, 256, 3, 3), bias, 2, 1)
        yield call(op, x, tensor(dtype, 256, 1, 3, 3), bias, 2, 1, groups=256)
    yield from (call(op, x, 3, 2, 1) for op in ("max_pool", "avg_pool"))
    yield from (call("resize", x, 100, mode=mode) for mode in ("nearest", "linear"))
    yield call("group_norm", x, 32, bias, bias)
    yield call("conv", tensor(dtype, 1, 3, 3000), tensor(F32, 8, 3, 3))


def fused_calls(dtype):
    x, ids = tensor(dtype, 512, 4096), tensor(I32, 512, 4096)
    formula = (
        Part(call("gelu", x), (0,)),
        Part(call("copy", x, "int32"), (2,)),
        Part(call("mul", ids, 3), (3,)),
        Part(call("compare", ids, 0, "<"), (4,)),
        Part(call("where", tensor("bool", 512, 4096), x, x), (5, 2, 1)),
    )
    yield fused.fused_call(fused.ELEMENTWISE, [x, x], formula, (6,))
    weight = tensor(F32, 4096)
    for norm in "rms_norm", "layer_norm":
        add_norm = Part(call("add", x, x), (0, 1)), Part(call(norm, x, weight), (3, 2))
        yield fused.fused_call(fused.ADD_NORM, [x, x, weight], add_norm, (4,))


def chain(kind, inputs, *parts):
    """A fused call of (call, its inputs' numbers), whose outputs are all kept."""
    made = sum(len(part.outputs) for part, _ in parts)
    results = tuple(range(len(inputs), len(inputs) + made))
    return fused.fused_call(kind, inputs, tuple(Part(*part) for part in parts), results)


def decoding_calls(rows, qtype, other_qtype):
    """The fused calls of an 8B Llama's layer. A GGUF has some matrices in another format."""

    def matrix(format, *shape):
        return tensor(BF16, *shape) if format is None else quantized(shape, format)

    x, inner, gain = tensor(BF16, rows, 4096), tensor(BF16, rows, 14336), tensor(F32, 4096)
    square, wide = matrix(qtype, 4096, 4096), matrix(qtype, 14336, 4096)
    narrow, down = matrix(other_qtype, 1024, 4096), matrix(other_qtype, 4096, 14336)
    projections = (call("linear", x, square), (0, 1)), (call("linear", x, narrow), (0, 2))
    siblings = chain(fused.SIBLINGS, [x, square, narrow], *projections)
    norm = call("add_rms_norm", x, x, gain), (0, 1, 2)
    yield chain(fused.PROLOGUE, [x, x, gain, square, narrow], norm, (siblings, (5, 3, 4)))

    q, k = tensor(BF16, rows, 32, 128), tensor(BF16, rows, 8, 128)
    cache, ids = paged(4096, 16, 8, 128, BF16, 128), tensor("int64", rows)
    places, frequencies = [tensor("int64", rows, 32), ids, ids], tensor(F32, 64)
    yield chain(
        fused.ROPE_WRITE,
        [q, k, k, cache, *places, frequencies],
        (call("rope", q, ids, frequencies=frequencies), (0, 6, 7)),
        (call("rope", k, ids, frequencies=frequencies), (1, 6, 7)),
        (call("write_kv", cache, k, k, *places), (3, 9, 2, 4, 5, 6)),
    )
    attention = call("paged_attention", q, cache, *places), (0, 1, 2, 3, 4)
    yield chain(fused.FEED, [q, cache, *places, square], attention, (projections[0][0], (6, 5)))

    products = (Part(call("linear", x, wide), (0, at)) for at in (1, 2))
    gating = *products, Part(call("silu_mul", inner, inner), (3, 4))
    gated = fused.fused_call(fused.EPILOGUE, [x, wide, wide], gating, (5,))
    inputs = [x, x, gain, wide, wide]
    normed_and_gated = Part(*norm), Part(gated, (5, 3, 4))
    raising = fused.fused_call(fused.PROLOGUE, inputs, normed_and_gated, (7,))
    lowering = call("linear", inner, down), (6, 5)
    yield chain(fused.FEED, [*inputs, down], (raising, (0, 1, 2, 3, 4)), lowering)


def axis_calls(dtype):
    x, ids = tensor(dtype, 512, 4096), tensor(I32, 512, 64)
    yield from (call(op, x) for op in ("min", "prod", "log_softmax", "sort"))
    yield from (call(op, ids) for op in ("argmin", "argsort"))
    yield call("cumulative_sum", x, 1)
    yield call("scatter", x, 1, ids, x)
    yield call("take", x, ids, 0)
    yield from (ranges.arange.check(0, 4096, 1, each) for each in (dtype, I32))


def choosing_calls(dtype):
    logits, per_row = tensor(dtype, 8, 128256), tensor(F32, 8)
    penalties = {"history": tensor(I32, 8, 64), "frequency_penalty": per_row, "presence_penalty": 1}
    yield call("sample", logits, 1, 2, min_p=0.1, allowed=tensor(I32, 8, 4008), **penalties)


def expert_calls(dtype):
    shape = 64, 768, 2048
    packed = (quantized(shape, qtype) for qtype in (QuantType.Q4_K, QuantType.INT8))
    for weight in tensor(dtype, *shape), *packed:
        for tokens, bias in (1, None), (1, tensor(F32, 64, 768)), (512, tensor(F32, 64, 768)):
            x, ids = tensor(dtype, tokens, 2048), tensor(I32, tokens, 4)
            yield call("linear", x, weight, bias, experts=ids)


def windowed_calls(dtype, dim, value_dim):
    k, v = (tensor(dtype, 2, 8, 2048, width) for width in (dim, value_dim))
    cache, table = paged(4096, 16, 8, dim, dtype, value_dim), tensor(I32, 16, 256)
    for tokens in 1, 512:
        ids, options = tensor(I32, tokens), {"window": 512, "softcap": 50.0}
        yield call(
            "attention", tensor(dtype, 2, 32, tokens, dim), k, v, causal=tokens > 1, **options
        )
        yield call(
            "paged_attention", tensor(dtype, tokens, 32, dim), cache, table, ids, ids, **options
        )


def attention_calls(dtype, dim):
    kv, table = tensor(dtype, 2, 8, 2048, dim), tensor(I32, 16, 256)
    for queries in 1, 2048:
        yield call("attention", tensor(dtype, 2, 32, queries, dim), kv, kv, causal=True)
    for queries in 1, 2048:
        yield call("attention", kv, kv, kv, mask=tensor("bool", 2, 1, queries, 2048))
    yield call("attention", kv, kv, kv, bias=tensor(F32, 8, 2048, 2048))
    for stored in dict.fromkeys([dtype, F16]):
        cache = paged(4096, 16, 8, dim, stored, dim)
        for tokens in 1, 512:
            ids, new = tensor(I32, tokens), tensor(dtype, tokens, 8, dim)
            yield call("write_kv", cache, new, new, table, ids, ids)
            for bias in None, tensor(F32, 32, 128):
                q = tensor(dtype, tokens, 32, dim)
                yield call("paged_attention", q, cache, table, ids, ids, distance_bias=bias)


@pytest.fixture(params=[pytest.param(80, marks=exhaustive), 90], ids="sm_{}".format)
def target(request):
    return Gpu(0, "target", request.param, 80 << 30, 132, SHARED_MEMORY[request.param])


@pytest.fixture
def compiled(assembler, target):
    """Gives a call's kernels by name, having checked what must hold for all of them."""

    def compile_call(call):
        reports = {}
        for step in kernels.plan_call(call, target).steps:
            report = reports[step.variant.kernel.__name__] = assembler.assemble(
                step.variant, target
            )
            assert report.parameters == declared_parameters(step.variant), call
            assert report.stack == report.count("LDL|STL") == 0, f"{report.name} spills in {call}"
            assert not report.advice, f"{report.name} is serialized in {call}"
        return reports

    return compile_call


def tiers(values, *quick):
    return [value if value in quick else pytest.param(value, marks=exhaustive) for value in values]


every_format = pytest.mark.parametrize("qtype", tiers(FORMATS, QuantType.Q4_K), ids=str)


@every_format
@pytest.mark.parametrize("rows", tiers([1, 4], 1))
def test_few_row_products_read_every_code_in_16_byte_loads(compiled, qtype, rows):
    weight = quantized((8192, 28672), qtype)
    report = compiled(call("linear", tensor(BF16, rows, 28672), weight))["gemv"]
    # A group is a load for each bit of its codes, and four for each row of x's codes.
    assert report.count(WIDE_LOAD) >= FORMATS[qtype].form.bits + 4 * rows
    assert report.count("IDP") >= 64 * rows


@every_format
@pytest.mark.parametrize(("rows", "dtype"), [(512, BF16), (16, BF16), (5, F32)])
def test_many_row_quantized_products_use_tensor_cores(compiled, target, qtype, rows, dtype):
    reports = compiled(call("linear", tensor(dtype, rows, 4096), quantized((4096, 4096), qtype)))
    tiled = reports["tiled_product"]
    assert tiled.count(TENSOR_CORE[target.capability])
    assert bool(tiled.count(r"HG?MMA.*TF32")) == (dtype is F32)
    assert rows > 16 or 0 < tiled.count_in_loop("BAR", around="HG?MMA") <= MOST_BARRIERS


@exhaustive
@pytest.mark.parametrize("qtype", [QuantType.Q4_K, QuantType.Q6_K, QuantType.Q8_0], ids=str)
@pytest.mark.parametrize("rows", [16, 64, 512])
@pytest.mark.parametrize(("dtype", "precise"), [(F32, False), (F32, True), (F16, False)])
def test_every_quantized_tile_uses_tensor_cores(compiled, target, qtype, rows, dtype, precise):
    x, weight = tensor(dtype, rows, 4096), quantized((4096, 4096), qtype)
    reports = compiled(call("linear", x, weight, tensor(F32, 4096), precise))
    tiled = reports["tiled_product"]
    assert tiled.count(TENSOR_CORE[target.capability])
    assert rows > 16 or tiled.count_in_loop("BAR", around="HG?MMA") <= MOST_BARRIERS


@pytest.mark.parametrize(
    "qtype", tiers([QuantType.Q4_K, QuantType.INT8, QuantType.MXFP4], QuantType.Q4_K), ids=str
)
def test_float16_products_take_tf32_only_in_a_loop_of_its_own(compiled, qtype):
    """That one is for the tiles whose weights float16 cannot hold."""
    reports = compiled(call("linear", tensor(F16, 16, 4096), quantized((4096, 4096), qtype)))
    tiled, in_16_bits = reports["tiled_product"], r"HG?MMA(?!.*TF32)"
    assert tiled.count_in_loop(r"HG?MMA.*TF32", around=in_16_bits) == 0
    assert tiled.count_in_loop("BAR", around=in_16_bits) <= MOST_BARRIERS


@exhaustive
@pytest.mark.parametrize("rows", [1, 16, 512])
def test_rows_of_an_odd_length_compile(compiled, rows):
    for weight in quantized((4096, 4001), QuantType.INT8), tensor(BF16, 4096, 4001):
        assert compiled(call("linear", tensor(BF16, rows, 4001), weight))


@every_format
def test_quantized_lookups_compile(compiled, qtype):
    assert compiled(call("embedding", quantized((32000, 4096), qtype), tensor(I32, 512)))


@pytest.mark.parametrize("dtype", tiers([F32, F16, BF16], BF16))
def test_float_products_use_16_byte_loads_and_tensor_cores(compiled, target, dtype):
    def reports(rows):
        return compiled(call("linear", tensor(dtype, rows, 4096), tensor(dtype, 4096, 4096)))

    one_row = reports(1)["gemv"]
    assert one_row.count(WIDE_LOAD) == one_row.count("LDG") > 0
    for rows in 16, 64, 512:
        tiled = reports(rows)["tiled_product"]
        assert tiled.count(WIDE_LOAD)
        assert tiled.count(TENSOR_CORE[target.capability])
        assert rows > 16 or tiled.count_in_loop("BAR", around="HG?MMA") <= MOST_BARRIERS


@pytest.mark.parametrize("dtype", tiers([F16, BF16], BF16))
def test_a_prompts_attention_in_16_bits_uses_no_tf32(compiled, target, dtype):
    q, ids = tensor(dtype, 512, 32, 128), tensor(I32, 512)
    cache, table = paged(4096, 16, 8, 128, dtype, 128), tensor(I32, 1, 32)
    report = compiled(call("paged_attention", q, cache, table, ids, ids))["paged_flash_attention"]
    assert report.count(TENSOR_CORE[target.capability])
    assert not report.count(r"HG?MMA.*TF32")


def programs(call, target):
    steps = kernels.plan_call(call, target).steps
    return {step.variant.kernel.__name__: prod(step.grid) for step in steps}


def test_one_tokens_attention_over_512_keys_has_64_programs(target):
    q, ids = tensor(BF16, 1, 32, 128), tensor(I32, 1)
    cache, table = paged(4096, 16, 8, 128, BF16, 128), tensor(I32, 1, 512 // 16)
    attention = call("paged_attention", q, cache, table, ids, ids)
    assert programs(attention, target)["paged_flash_attention"] >= 64


@pytest.mark.parametrize("settings", [(0.0,), (0.8, 40, 0.9)], ids=["greedy", "filtered"])
def test_sampling_shares_a_vocabulary_among_programs(target, settings):
    counts = programs(call("sample", tensor(BF16, 1, 128256), 1, 2, *settings), target)
    assert counts.pop("draw") == 1  # It reads only the short list that the others leave.
    assert min(counts.values()) >= 128256 // 2048


@pytest.mark.parametrize(
    ("rows", "qtype", "other_qtype"),
    [
        pytest.param(1, QuantType.Q4_K, QuantType.Q6_K, marks=pytest.mark.integration),
        pytest.param(4, QuantType.Q4_K, QuantType.Q6_K, marks=exhaustive),
        pytest.param(4, QuantType.INT8, QuantType.Q8_0, marks=exhaustive),
        pytest.param(1, None, None, marks=exhaustive),
    ],
    ids=str,
)
def test_an_8b_layers_fused_calls_are_9_kernels_with_wide_loads(compiled, rows, qtype, other_qtype):
    reports = [
        each for call in decoding_calls(rows, qtype, other_qtype) for each in compiled(call).items()
    ]
    assert [name for name, _ in reports] == [
        *("norm_rows", "gemv", "rotate_and_scatter", "paged_flash_attention", "merge_parts"),
        *("gemv", "norm_rows", "gemv_epilogue", "gemv"),
    ]
    assert all(report.count(WIDE_LOAD) for name, report in reports if "gemv" in name)


@exhaustive
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_attention_uses_tensor_cores(compiled, dtype, dim):
    for each in attention_calls(dtype, dim):
        for name, report in compiled(each).items():
            assert "flash" not in name or report.count("HG?MMA")


@exhaustive
@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (128, 128)])
def test_windowed_attention_uses_tensor_cores(compiled, dim, value_dim):
    for each in windowed_calls(BF16, dim, value_dim):
        for name, report in compiled(each).items():
            assert "flash" not in name or report.count("HG?MMA")


@exhaustive
def test_penalties_and_masks_compile(compiled):
    for each in choosing_calls(F32):
        assert compiled(each)


@exhaustive
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_expert_products_use_16_byte_loads_and_tensor_cores(compiled, target, dtype):
    for each in expert_calls(dtype):
        reports = compiled(each)
        if "tiled_experts" in reports:
            assert reports["tiled_experts"].count(TENSOR_CORE[target.capability])
        else:
            assert reports["multiply_pairs"].count(WIDE_LOAD)


@exhaustive
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_other_ops_compile(compiled, dtype):
    for each in other_calls(dtype):
        assert compiled(each)


@exhaustive
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_vision_ops_compile_and_convolutions_use_tensor_cores(compiled, dtype):
    for each in vision_calls(dtype):
        for name, report in compiled(each).items():
            assert name != "convolve_tiles" or report.count("HG?MMA")


def test_a_fused_call_compiles_to_one_kernel(compiled):
    for each in fused_calls(BF16):
        assert len(compiled(each)) == 1


@exhaustive
def test_sorts_scans_and_scatters_compile(compiled):
    for each in axis_calls(BF16):
        assert compiled(each)


@pytest.mark.parametrize("hidden", [1, 3])
def test_a_triton_with_other_hidden_arguments_is_refused(hidden):
    parameters = ",\n".join(f".param .u64 k_param_{at}" for at in range(4 + hidden))
    with pytest.raises(KernelError, match=f"{hidden} hidden arguments"):
        compiler.check_hidden_arguments(f".visible .entry k(\n{parameters}\n)", own_parameters=4)


def test_these_tests_reach_every_kernel(target):
    weight = quantized((64, 64), QuantType.Q8_0)
    calls = [*other_calls(F32), *axis_calls(F32), *attention_calls(F32, 64)]
    calls += [*expert_calls(F32), *choosing_calls(F32)]
    calls += [call("linear", tensor(F32, 1, 64), w) for w in (weight, tensor(F32, 64, 64))]
    calls += [call("linear", tensor(F32, 8, 4096), tensor(F32, 64, 4096))]
    calls += [*vision_calls(F32), *decoding_calls(1, QuantType.Q4_K, QuantType.Q6_K)]
    steps = [step for each in calls for step in kernels.plan_call(each, target).steps]
    modules = (f"{kernels.__name__}.{m.name}" for m in pkgutil.iter_modules(kernels.__path__))
    sources = "".join(inspect.getsource(importlib.import_module(name)) for name in modules)
    launched = re.findall(
        r"(?:launch\(|(?:launch_rows|_reduce|_filter|_launch\w*)\(plan, )\s*(\w+),", sources
    )
    assert set(launched) - {"kernel"} == {step.variant.kernel.__name__ for step in steps}


@pytest.mark.integration
def test_the_elementwise_primitives_compile(compiled, assembler, target):
    x, ids = tensor(F32, 512, 4096), tensor(I32, 512, 4096)
    for op in "pow", "floor_divide":
        assert compiled(call(op, x, x))
        assert compiled(call(op, 3, ids))
    for op in "bitwise_left_shift", "bitwise_right_shift":
        assert compiled(call(op, tensor("uint8", 512), 3))
    assert compiled(call("log2", x))
    # libdevice reduces a huge angle in local memory, which `compiled` would take for a spill.
    (step,) = kernels.plan_call(call("tan", x), target).steps
    assert assembler.assemble(step.variant, target).parameters == declared_parameters(step.variant)

"""What exporters spell out becomes one op, and what only looks like it does not."""

import numpy as np
import pytest

from models.onnx.small_models import build, check, codes, normal, ops_in, save
from treadle import DTypeError
from treadle.models import OnnxModel

pytestmark = pytest.mark.anyio

LOWEST = np.finfo(np.float32).min


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def steps(mock_backend, tmp_path):
    async def checked_ops(model, *feeds, **options):
        return ops_in(await check(mock_backend, save(model, tmp_path), *feeds, **options))

    return checked_ops


@pytest.mark.parametrize(
    ("axis", "power", "is_norm"),
    [(-1, 2.0, True), (2, 2.0, True), (1, 2.0, False), (2, 4.0, False)],
)
async def test_layer_norm(steps, axis, power, is_norm):
    text = f"""g(float[N, 8, 8] x) => (float[N, 8, 8] y) {{
        mean = ReduceMean<axes=[{axis}]>(x)  centred = Sub(x, mean)  squares = Pow(centred, power)
        variance = ReduceMean<axes=[{axis}]>(squares)  padded = Add(variance, eps)
        spread = Sqrt(padded)  unit = Div(centred, spread)  scaled = Mul(w, unit)
        y = Add(b, scaled)
    }}"""
    model = build(text, 11, power=power, eps=0.01, w=normal(8), b=normal(8, seed=1))
    assert (await steps(model, {"x": normal(2, 8, 8)}) == ["layer_norm"]) == is_norm


@pytest.mark.parametrize(
    "unit",
    [
        "unit = Div(x, root)",
        "r = Reciprocal(root)  unit = Mul(x, r)",
        "r = Div(one, root)  unit = Mul(r, x)",
    ],
)
@pytest.mark.parametrize(("axis", "power"), [(-1, 2.0), (1, 2.0), (-1, 4.0)])
async def test_rms_norm(steps, unit, axis, power):
    text = f"""g(float[N, 8, 8] x) => (float[N, 8, 8] y) {{
        squares = Pow(x, power)  mean = ReduceMean<axes=[{axis}]>(squares)  padded = Add(mean, eps)
        root = Sqrt(padded)  {unit}  y = Mul(w, unit) }}"""
    model = build(text, 11, power=power, eps=0.01, one=1.0, w=normal(8))
    assert (await steps(model, {"x": normal(2, 8, 8)}) == ["rms_norm"]) == (
        (axis, power) == (-1, 2)
    )


ERF = "z = Div(x, root)  e = Erf(z)  gate = Add(e, one)"
TANH = """cube = Pow(x, three)  c = Mul(cube, small)  s = Add(x, c)  z = Mul(k, s)  t = Tanh(z)
    gate = Add(one, t)"""


@pytest.mark.parametrize("gate", [ERF, TANH])
@pytest.mark.parametrize(
    "ending",
    [
        "p = Mul(x, gate)  y = Mul(p, half)",
        "p = Mul(x, half)  y = Mul(p, gate)",
        "p = Mul(half, gate)  y = Mul(x, p)",
    ],
)
@pytest.mark.parametrize("half", [0.5, 0.501])
async def test_gelu(steps, gate, ending, half):
    numbers = {"root": 2**0.5, "one": 1.0, "three": 3.0, "small": 0.044715, "k": (2 / np.pi) ** 0.5}
    model = build(f"g(float[N] x) => (float[N] y) {{ {gate} {ending} }}", half=half, **numbers)
    assert (await steps(model, {"x": normal(50)}) == ["gelu"]) == (half == 0.5)


async def test_gelu_whose_constants_are_rounded_to_float16(steps):
    text = f"g(float16[N] x) => (float16[N] y) {{ {ERF}  p = Mul(x, gate)  y = Mul(p, half) }}"
    model = build(text, root=np.float16(2**0.5), one=np.float16(1), half=np.float16(0.5))
    assert await steps(model, {"x": normal(50).astype(np.float16)}, tolerance=2e-3) == ["gelu"]


TURN = "kt = Transpose<perm=[0, 1, 3, 2]>(k)"
SCORES = {
    "divided": f"{TURN}  p = MatMul(q, kt)  s = Div(p, c)",
    "both scaled": f"{TURN}  a = Mul(q, c)  b = Mul(c, kt)  s = MatMul(a, b)",
    "scaled by the shape": f"""{TURN}  d = Shape<start=3>(q)  f = Cast<to=1>(d)  r = Sqrt(f)
        i = Div(c, r)  root = Sqrt(i)  a = Mul(q, root)  b = Mul(kt, root)  s = MatMul(a, b)""",
    "turned as a stack": """stack = Reshape(k, flat)  t = Transpose<perm=[0, 2, 1]>(stack)
        kt = Reshape(t, deep)  s = MatMul(q, kt)""",
}
SOFTMAX = "w = Softmax<axis=3>(m)"
GUARDED = "u = Softmax(m)  bad = IsNaN(u)  w = Where(bad, zero, u)"
MASKS = {
    "none": f"m = Identity(s)  {SOFTMAX}",
    "added": f"bias = Where(seen, zero, lowest)  m = Add(bias, s)  {SOFTMAX}",
    "infinite": f"bias = Where(seen, zero, hidden)  m = Add(s, bias)  {GUARDED}",
    "filled": f"unseen = Not(seen)  m = Where(unseen, lowest, s)  {SOFTMAX}",
    "kept": f"m = Where(seen, s, hidden)  {GUARDED}",
    "guarded by its bias": """unseen = Not(seen)  bias = Where(unseen, hidden, zero)
        m = Add(s, bias)  u = Softmax(m)
        top = ReduceMax(bias, last)  none = Equal(top, hidden)  w = Where(none, zero, u)""",
    "filled and guarded": f"m = Where(seen, s, lowest)  {GUARDED}",
}


def attention_model(scores, mask):
    text = f"""g(float[B, 2, 5, 4] q, float[C, 2, 6, 4] k, float[C, 2, 6, 4] v,
        bool[D, 1, 5, 6] seen) => (float[?, 2, 5, 4] y) {{ {scores}  {mask}  y = MatMul(w, v) }}"""
    shapes = {"flat": [-1, 6, 4], "deep": [-1, 2, 4, 6], "last": [-1]}
    return build(text, c=1.5, zero=[0.0], lowest=LOWEST, hidden=-np.inf, **shapes)


def attention_inputs(queries=3, keys=3, masks=3):
    seen = normal(masks, 1, 5, 6) > 0
    seen[0, 0, 1] = False  # A query that sees no key.
    k, v = (normal(keys, 2, 6, 4, seed=seed) for seed in (1, 2))
    return {"q": normal(queries, 2, 5, 4), "k": k, "v": v, "seen": seen}


@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize("mask", MASKS)
async def test_attention(steps, scores, mask):
    found = await steps(attention_model(SCORES[scores], MASKS[mask]), attention_inputs())
    assert "attention" in found
    assert not {"matmul", "softmax", "copy", "add"} & set(found)


@pytest.mark.parametrize("mask", ["added", "infinite"])
async def test_a_query_that_sees_no_key_gets_what_the_file_says(each_backend, tmp_path, mask):
    path = save(attention_model(SCORES["divided"], MASKS[mask]), tmp_path)
    await check(each_backend, path, attention_inputs())


def inputs_with_nans(mask, keys=3):
    inputs = attention_inputs(keys=keys)
    inputs["seen"][..., 0] |= inputs["seen"].any(-1)
    inputs["q"][0, 0, :3, 0] = np.nan  # One of these queries sees no key.
    inputs["q"][1, 0, 0] = np.inf
    inputs["v"][-1, 1, 0, 2] = np.nan
    # A key that a bias of -inf hides is never read, though the file would add to its score.
    if mask not in ("infinite", "guarded by its bias"):
        inputs["k"][0, 1, 3, 0] = np.nan
    return inputs


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("keys", [3, 1])  # Keys that broadcast are not fused.
async def test_a_nan_in_attention_goes_where_the_file_says(steps, mask, keys):
    await steps(attention_model(SCORES["divided"], MASKS[mask]), inputs_with_nans(mask, keys))


@pytest.mark.parametrize("mask", ["infinite", "filled and guarded"])
async def test_no_backends_attention_lets_a_nan_past_the_guard(each_backend, tmp_path, mask):
    path = save(attention_model(SCORES["divided"], MASKS[mask]), tmp_path)
    await check(each_backend, path, inputs_with_nans(mask))


UNGUARDED = {
    "masked": f"m = Where(seen, s, hidden)  {SOFTMAX}",
    "biased": f"unseen = Not(seen)  m = Where(unseen, hidden, s)  {SOFTMAX}",
    "given another value": MASKS["kept"].replace("bad, zero", "bad, c"),
}


@pytest.mark.parametrize("mask", UNGUARDED)
@pytest.mark.parametrize("keys", [3, 1])  # Keys that broadcast are not fused.
async def test_with_no_guard_a_query_that_sees_no_key_gets_nan(each_backend, tmp_path, mask, keys):
    path = save(attention_model(SCORES["divided"], UNGUARDED[mask]), tmp_path)
    await check(each_backend, path, attention_inputs(keys=keys))


@pytest.mark.parametrize("mask", ["masked", "biased"])
async def test_attention_with_no_guard_is_still_fused(steps, mask):
    model = attention_model(SCORES["divided"], UNGUARDED[mask])
    assert "attention" in await steps(model, attention_inputs())


@pytest.mark.parametrize("batches", [(3, 1, 3), (1, 3, 1), (1, 1, 3)])
@pytest.mark.parametrize("mask", ["added", "infinite"])
async def test_attention_whose_batches_broadcast(steps, batches, mask):
    await steps(attention_model(SCORES["divided"], MASKS[mask]), attention_inputs(*batches))


@pytest.mark.parametrize(("opset", "axis"), [(11, 1), (11, 2), (13, 1), (13, -1)])
async def test_attention_keeps_its_softmax_axis(steps, opset, axis):
    text = f"""g(float[2, 3, 3] x) => (float[2, 3, 3] y) {{
        s = MatMul(x, x)  w = Softmax<axis={axis}>(s)  y = MatMul(w, x) }}"""
    assert ("attention" in await steps(build(text, opset), {"x": normal(2, 3, 3)})) == (axis != 1)


async def test_reshapes_around_a_transpose_that_move_data(steps):
    text = """g(float[2, 3, 4] x) => (float[2, 4, 3] y) {
        a = Reshape(x, first)  b = Transpose<perm=[0, 2, 1]>(a)  y = Reshape(b, last) }"""
    await steps(build(text, first=[0, 2, -1], last=[0, 4, 3]), {"x": normal(2, 3, 4)})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("p = MatMul(x, w)  y = Add(b, p)", ["linear"]),
        ("t = Transpose(w)  y = Gemm<transB=1>(x, t, b)", ["linear"]),
        ("p = Gemm(x, w, b)  y = Add(p, b)", ["add", "linear"]),
        ("p = MatMul(x, w)  y = Add(p, column)", ["add", "linear"]),
        ("p = MatMul(x, w)  y = Mul(p, b)", ["linear", "mul"]),
        ("y = Gemm<beta=2.0>(x, w, b)", ["add", "matmul", "mul"]),
    ],
)
async def test_a_product_with_a_constant(steps, body, expected):
    constants = {"w": normal(9, 80), "b": normal(80), "column": normal(80, 1)}
    model = build(f"g(float[80, 9] x) => (float[80, 80] y) {{ {body} }}", **constants)
    assert await steps(model, {"x": normal(80, 9)}) == expected


@pytest.mark.parametrize("conv", ["Conv<group=2>(x, w)", "Conv<group=2>(x, w, b)"])
@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("y = BatchNormalization<epsilon=0.1>(c, scale, b, mean, variance)", ["conv"]),
        ("m = Mul(c, factor)  y = Add(factor, m)", ["conv"]),
        ("y = Mul(c, scale)", ["conv", "mul"]),  # This one runs along the width.
    ],
)
async def test_what_scales_each_channel_folds_into_a_convolution(steps, conv, after, expected):
    text = f"g(float[N, 4, 8, 8] x) => (float[N, 6, 6, 6] y) {{ c = {conv}  {after} }}"
    rows = {name: normal(6, seed=at) for at, name in enumerate(["b", "scale", "mean"])}
    rest = {"w": normal(6, 2, 3, 3), "variance": abs(normal(6)), "factor": normal(1, 6, 1, 1)}
    assert await steps(build(text, **rows, **rest), {"x": normal(2, 4, 8, 8)}) == expected


@pytest.mark.parametrize("scale", [1.0, 2.0])
async def test_group_norm(steps, scale):
    text = """g(float[N, 6, 3, 3] x) => (float[N, 6, 3, 3] y) {
        a = Reshape(x, groups)  n = InstanceNormalization<epsilon=0.1>(a, scale, zeros)
        shape = Shape(x)  y = Reshape(n, shape) }"""
    model = build(text, groups=[0, 2, -1], scale=[scale] * 2, zeros=[0.0] * 2)
    assert await steps(model, {"x": normal(2, 6, 3, 3)}) == ["group_norm"]


@pytest.mark.parametrize(
    ("a", "b"), [((2, 1, 3, 9), (4, 9, 8)), ((9,), (2, 9, 8)), ((3, 9), (9,)), ((3, 9), (9, 32))]
)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
async def test_an_integer_product_is_exact(mock_backend, tmp_path, monkeypatch, a, b, dtype):
    monkeypatch.setattr("treadle.models.onnx.operators.products._MAX_TERMS", 400)
    x, w = codes(dtype, *a), codes(dtype, *b)
    text = f"g({dtype}{list(a)} x) => ({dtype}[] y) {{ y = MatMul(x, w) }}"
    path = save(build(text, w=w), tmp_path)
    async with OnnxModel(mock_backend, path, quantize="int8", dtype="bfloat16") as model:
        np.testing.assert_array_equal((await model.run({"x": x}))["y"], x @ w, strict=True)


async def test_nodes_on_constants_run_at_load(steps):
    text = "g(float[100] x) => (float[100] y) { e = Exp(w)  c = Cast<to=1>(e)  y = Add(x, c) }"
    assert await steps(build(text, w=normal(100)), {"x": normal(100)}) == ["add"]


def block():
    text = """g(float[N, 64] x) => (float[N, 64] y) {
        p = MatMul(x, w)  h = Add(p, b)  q = Reshape(h, heads)  k = Transpose<perm=[0, 2, 1]>(q)
        s = MatMul(q, k)  shares = Softmax(s)  a = MatMul(shares, q)  flat = Reshape(a, rows)
        out = MatMul(flat, w)  y = Add(out, x) }"""
    return build(text, w=normal(64, 64) / 16, b=normal(64), heads=[-1, 4, 16], rows=[-1, 64])


async def test_dtype_converts_only_around_a_run_of_products(steps, mock_backend, tmp_path):
    found = await steps(block(), {"x": normal(5, 64)}, dtype="bfloat16", tolerance=2e-2)
    assert found == ["add", "attention", "copy", "copy", "linear", "linear"]
    async with OnnxModel(mock_backend, save(block(), tmp_path), dtype="bfloat16"):
        assert [weight.dtype for weight in mock_backend.weights.values()] == ["bfloat16"]


@pytest.mark.parametrize("quantize", ["int8", "q8_0"])
async def test_quantize_stores_a_shared_weight_once(steps, mock_backend, tmp_path, quantize):
    await steps(block(), {"x": normal(5, 64)}, quantize=quantize, tolerance=2e-2)
    async with OnnxModel(mock_backend, save(block(), tmp_path), quantize=quantize):
        assert [weight.qtype for weight in mock_backend.weights.values()] == [quantize]


def test_dtype_must_be_a_float_type(mock_backend):
    with pytest.raises(DTypeError, match="float type"):
        OnnxModel(mock_backend, "model.onnx", dtype="int8")

"""What ONNX's own cases leave out: older opsets, values on the host, edges and refusals."""

from math import inf

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import treadle
from treadle.models import ModelError, OnnxModel

pytestmark = pytest.mark.anyio

BLOCK = np.sin(np.arange(24, dtype=np.float32)).reshape(2, 3, 4)
LOWEST, HIGHEST = -(2**63), 2**63 - 1


def f32(*values):
    return np.array(values, np.float32)


def i64(*values):
    return np.array(values, np.int64)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def one_node(op, opset, inputs, attributes, outputs=1, fed=None):
    """The first `fed` inputs are the model's, and the others constants. Also gives the former."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    arrays = [(name, np.asarray(x)) for name, x in zip(names, inputs, strict=True) if name]
    given = dict(arrays[:fed])
    results = [f"y{at}" for at in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in given.items()
        ],
        list(map(helper.make_empty_tensor_value_info, results)),
        [numpy_helper.from_array(x, name) for name, x in arrays[len(given) :]],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), given


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def run(mock_backend, tmp_path):
    """The outputs of a first run, and of a second, which is a graph's."""

    async def twice(model, given):
        onnx.save(model, tmp_path / "node.onnx")
        async with OnnxModel(mock_backend, tmp_path / "node.onnx", warm=False) as loaded:
            return [list((await loaded.run(given)).values()) for _ in range(2)]

    return twice


def assert_same(got, expected):
    for x, wanted in zip(got, map(np.asarray, expected), strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(x, wanted, rtol=1e-5, atol=2e-6, strict=True)
        else:
            np.testing.assert_array_equal(x, wanted, strict=True)


_SHARES = np.exp(BLOCK) / np.exp(BLOCK).sum((1, 2), keepdims=True)
_PEAKS = np.float32(BLOCK.max((1, 2), keepdims=True) == BLOCK)
_RAMP = f32(0, 1, 2, 3).reshape(1, 1, 4)

KNOWN = {
    "an old softmax spans all later axes": ("Softmax", 11, [BLOCK], {}, _SHARES),
    "an old log-softmax too": ("LogSoftmax", 12, [BLOCK], {"axis": -2}, np.log(_SHARES)),
    "a softmax of nothing but -inf": (
        *("Softmax", 13, [f32([-inf, -inf], [-inf, 0])], {}),
        f32([np.nan, np.nan], [0, 1]),
    ),
    "an old hardmax too": ("Hardmax", 11, [BLOCK], {}, _PEAKS),
    "a sum's axes as an attribute": (
        *("ReduceSum", 11, [BLOCK], {"axes": [0, -1], "keepdims": 0}),
        BLOCK.sum((0, 2)),
    ),
    "squeezing by attribute": ("Squeeze", 11, [_RAMP], {"axes": [1]}, _RAMP[0]),
    "squeezing every axis": ("Squeeze", 13, [_RAMP], {}, _RAMP[0, 0]),
    "unsqueezing by attribute": ("Unsqueeze", 11, [f32(1)], {"axes": [-1, 0]}, f32([[1]])),
    "splitting by attribute": ("Split", 11, [i64(1, 2, 3)], {"split": [1, 2]}, i64(1), i64(2, 3)),
    "an old prelu": ("PRelu", 11, [f32(-2, 2), f32(0.5)], {}, f32(-1, 2)),
    "an old group norm has a scale for each group": (
        *("GroupNormalization", 18, [f32([[1], [3]]), f32(2), f32(1)]),
        {"num_groups": 1, "epsilon": 0.0},
        f32([[-1], [3]]),
    ),
    "an old definition": ("Softsign", 11, [f32(-1, 3)], {}, f32(-0.5, 0.75)),
    "division toward zero": (
        *("Div", 11, [i64(7, -7, 7, -7, -1, -6, HIGHEST), i64(2, 2, -2, -2, 2, 2, 3)], {}),
        i64(3, -3, -3, 3, 0, -3, HIGHEST // 3),
    ),
    "division by a number": ("Div", 11, [i64(-7, 7), np.int64(2)], {}, i64(-3, 3)),
    "division of a number": ("Div", 11, [np.int64(-7), i64(2, -2)], {}, i64(-3, 3)),
    "fmod": ("Mod", 11, [i64(-7, 7), i64(3, -3)], {"fmod": 1}, i64(-1, 1)),
    "a mean of integers": ("ReduceMean", 11, [i64(-3, -4)], {}, i64(-3)),
    "a sum keeps its type": ("ReduceSum", 11, [np.int32([2**31 - 1, 1])], {}, np.int32([-(2**31)])),
    "the least of nothing": ("ReduceMin", 11, [i64()], {}, i64(HIGHEST)),
    "huge exponentials": ("ReduceLogSumExp", 11, [f32(1000, -inf)], {}, f32(1000)),
    "whole powers are exact": ("Pow", 12, [i64(3, 9), f32(30, 0.5)], {}, i64(3**30, 3)),
    "a narrowing cast wraps": ("Cast", 11, [i64(300, -1)], {"to": 2}, np.uint8([44, 255])),
    "a cast cuts fractions": ("Cast", 11, [f32(-1.9, 1.9)], {"to": 7}, i64(-1, 1)),
    "a fraction is true": ("Cast", 11, [f32(0.5, 0, np.nan)], {"to": 9}, [True, False, True]),
    "only an upper bound": ("Clip", 11, [f32(-5, 5), None, np.float32(1)], {}, f32(-5, 1)),
    "a slice back to the start": (
        *("Slice", 11, [i64(1, 2, 3), i64(-1), i64(LOWEST), i64(0), i64(-1)], {}),
        i64(3, 2, 1),
    ),
    "a slice back from before the start": (
        *("Slice", 11, [i64(1, 2, 3), i64(-9), i64(LOWEST), i64(0), i64(-1)], {}),
        i64(1),
    ),
    "a border wider than the axis": (
        *("Pad", 11, [i64(1, 2, 3), i64(5, 1)], {"mode": "reflect"}),
        np.pad(i64(1, 2, 3), (5, 1), "reflect"),
    ),
    "an old resize has empty inputs": (
        *("Resize", 11, [_RAMP, f32(), f32(), i64(1, 1, 2)], {"mode": "linear"}),
        f32([[0.5, 2.5]]),
    ),
    "an old resize's own coordinates": (
        *("Resize", 11, [_RAMP, f32(), f32(1, 1, 0.5)]),
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn"},
        f32([[1, 3]]),
    ),
    "a whole position is not missed": (
        *("Resize", 13, [np.arange(49), None, None, i64(7)]),
        {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        np.arange(0, 49, 7),
    ),
    "gathering does not broadcast": (
        *("GatherElements", 11, [i64([1, 2], [3, 4]), i64([-1])], {"axis": 1}),
        i64([2]),
    ),
    "scattering nothing": (
        *("ScatterND", 11, [f32(1, 2), i64().reshape(0, 1), f32()], {}),
        f32(1, 2),
    ),
    "scattering many to one place": (
        *("ScatterND", 16, [i64(1, 1), i64(*[[0], [-2], [1]] * 7), np.arange(21)]),
        {"reduction": "add"},
        i64(1 + 133, 1 + 77),
    ),
    "padding is never the largest": (
        *("MaxPool", 12, [f32([[-inf, -inf]])], {"kernel_shape": [2], "pads": [1, 1]}),
        *(f32([[-inf, -inf, -inf]]), i64([[0, 0, 1]])),
    ),
    "an einsum of integers": (
        "Einsum",
        12,
        [i64(2**40, 1), i64(3, 1)],
        {"equation": "i,i"},
        np.int64(3 * 2**40 + 1),
    ),
}


@pytest.mark.parametrize("fed", [None, 1, 0], ids=["on the device", "mixed", "on the host"])
@pytest.mark.parametrize("name", KNOWN)
async def test_a_node_gives_its_known_value(run, name, fed):
    op, opset, inputs, attributes, *expected = KNOWN[name]
    for got in await run(*one_node(op, opset, inputs, attributes, len(expected), fed)):
        assert_same(got, expected)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk,kl", [(2, 3), (3, 4), (4, 2)]),
        ("...ij,...jk->...ik", [(2, 1, 2, 3), (4, 3, 2)]),
        ("bij,bj->", [(2, 3, 4), (2, 4)]),
        ("iji,j->i", [(2, 3, 2), (3,)]),
        ("aB,c", [(2, 3), (4,)]),
    ],
)
async def test_einsum_agrees_with_numpy(run, equation, shapes):
    inputs = [noise(*shape) for shape in shapes]
    for got in await run(*one_node("Einsum", 12, inputs, {"equation": equation})):
        assert_same(got, [np.einsum(equation, *inputs)])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "where", ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
)
@pytest.mark.parametrize("scales", [(2, 4), (0.25, 1.5), (1, 1.7)])
async def test_resize_agrees_with_the_reference(run, mode, where, scales):
    attributes = {"mode": mode, "coordinate_transformation_mode": where, "nearest_mode": "floor"}
    inputs = [noise(1, 2, 4, 6), None, f32(1, 1, *scales)]
    model, given = one_node("Resize", 19, inputs, attributes, fed=1)
    for got in await run(model, given):
        assert_same(got, ReferenceEvaluator(model).run(None, given))


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
async def test_a_short_sequence_runs_in_a_batch_as_it_does_alone(run, op, gates):
    x, weights = noise(4, 2, 3), [noise(2, 5 * gates, 3), noise(2, 5 * gates, 5)]
    attributes = {"direction": "bidirectional", "hidden_size": 5}
    alone, given = one_node(op, 14, [x[:2, 1:], *weights], attributes, outputs=2)
    history, last = ReferenceEvaluator(alone).run(None, given)
    batch = one_node(op, 14, [x, *weights, None, np.int32([4, 2])], attributes, outputs=2)
    for histories, lasts in await run(*batch):
        assert_same([histories[:2, :, 1:], lasts[:, 1:]], [history, last])
        assert not histories[2:, :, 1].any()


@pytest.mark.parametrize(
    ("op", "attributes", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 5.0, "scale": 2.0}, 5, 2),
        ("RandomUniformLike", {"low": 2.0, "high": 8.0}, 5, 3**0.5),
    ],
)
async def test_each_run_draws_afresh(run, op, attributes, mean, deviation):
    (first,), (second,) = await run(*one_node(op, 11, [noise(10_000)], attributes, fed=0))
    assert (first != second).mean() > 0.99
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), rel=0.1)


async def test_a_spelled_out_log_softmax_keeps_a_likely_class_apart_from_a_certain_one(run):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 11]>
        spelled_out (float[1, 2] x) => (float[1, 2] y) {
            largest = ReduceMax <axes = [1]> (x)
            shifted = Sub (x, largest)
            exp = Exp (shifted)
            sum = ReduceSum <axes = [-1]> (exp)
            log = Log (sum)
            y = Sub (shifted, log)
        }
    """)
    for (y,) in await run(model, {"x": f32([0, -20])}):
        np.testing.assert_allclose(y, [[-np.exp(-20), -20]], rtol=1e-5)


_RECURRENT = [noise(1, 1, 1), noise(1, 4, 1), noise(1, 4, 1)]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "reason"),
    [
        ("RandomNormalLike", [BLOCK], {"seed": 1.0}, "with the attribute seed"),
        ("Dropout", [BLOCK, np.float32(0.5), True], {}, "in training mode"),
        ("Pad", [f32(1), i64(1, 1)], {"mode": "mirror"}, "with mode='mirror'"),
        ("LpPool", [BLOCK], {"kernel_shape": [3], "ceil_mode": 1}, "with ceil_mode=1"),
        ("LSTM", _RECURRENT, {"clip": 1.0}, "with the attribute clip"),
        ("LSTM", _RECURRENT, {"activations": ["Elu", "Tanh", "Tanh"]}, "with activations"),
        ("Einsum", [BLOCK], {"equation": "i.j"}, "with equation='i.j'"),
    ],
)
async def test_a_setting_that_is_not_honoured_is_refused_at_load(
    run, op, inputs, attributes, reason
):
    with pytest.raises(ModelError, match=f"lacks: {op} {reason}"):
        await run(*one_node(op, 19, inputs, attributes, fed=1))


@pytest.mark.parametrize(
    ("op", "inputs", "error"),
    [
        ("Gather", [BLOCK, np.int64(2)], treadle.OutOfRangeError),
        ("GatherND", [BLOCK, i64([0, 3])], treadle.OutOfRangeError),
        ("ScatterND", [BLOCK, i64([0, 0, 4]), f32(1)], treadle.OutOfRangeError),
        ("TopK", [BLOCK, i64(5)], treadle.InvalidArgumentError),
        ("Tile", [BLOCK, i64(2)], treadle.ShapeError),
        ("Slice", [BLOCK, i64(0, 0), i64(1, 1), i64(0, -3)], treadle.ShapeError),
        ("Resize", [_RAMP, None, None, i64(1, 1, 2**40)], treadle.OutOfMemoryError),
        ("DFT", [noise(1, 4096, 1)], treadle.UnsupportedError),
    ],
)
async def test_an_input_that_does_not_fit_is_an_error(run, op, inputs, error):
    with pytest.raises(error):
        await run(*one_node(op, 19, inputs, {}, outputs=1 + (op == "TopK"), fed=1))

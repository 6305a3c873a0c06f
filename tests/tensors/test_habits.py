"""What a NumPy or PyTorch user tries first either works or says what to use."""

import operator

import numpy as np
import pytest

import treadle
from treadle_testkit import assert_close

ARRAY = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)


@pytest.fixture
def x(mock_backend):
    return mock_backend.factory.from_numpy(ARRAY)


def test_integer_tensors_index_as_numpy_arrays_do(mock_backend, x):
    random = np.random.default_rng(0)
    for _ in range(300):
        arrays = [random.integers(-2, 2, shape, np.int32) for shape in [(), 3, (2, 1)]]
        choices = [*arrays, 1, slice(None), slice(None, None, -2), None]
        items = [choices[at] for at in random.integers(len(choices), size=random.integers(4))]
        for extra in [arrays[1], ...][: random.integers(1, 3)]:
            items.insert(random.integers(len(items) + 1), extra)
        placed = [
            mock_backend.factory.from_numpy(item) if isinstance(item, np.ndarray) else item
            for item in items
        ]
        np.testing.assert_array_equal(x[tuple(placed)].to_numpy(), ARRAY[tuple(items)], strict=True)


def test_each_index_is_checked_against_its_own_axis(mock_backend, x):
    zero, three = (mock_backend.factory.from_numpy([n]) for n in (0, 3))
    for index in three, (zero, three):
        with pytest.raises(treadle.OutOfRangeError):
            x[index].to_numpy()


def test_indexing_by_tensors_can_be_captured(mock_backend, x):
    pick = mock_backend.compile(lambda x, ids: x[ids, ids])
    for ids in [0, 1], [-1, 0]:
        assert_close(pick(x, mock_backend.factory.from_numpy(ids)), ARRAY[ids, ids])


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_reductions_are_methods(x, name):
    for options in {}, {"axis": (0, -1), "keepdims": True}:
        assert_close(getattr(x, name)(**options), getattr(ARRAY, name)(**options))


def test_one_element_becomes_a_python_number_except_in_a_capture(mock_backend, x):
    one = x[0, 0, 0, 1:2] * -2.5
    assert (float(one), int(one), bool(one), bool(one > 0)) == (-2.5, -2, True, False)
    with pytest.raises(treadle.GraphError, match="during capture"):
        mock_backend.compile(lambda x: x if x.sum() > 0 else -x)(x)


@pytest.mark.parametrize(
    ("habit", "error", "advice"),
    [
        (lambda x: operator.setitem(x, slice(1), 0), treadle.UnsupportedError, "ops.scatter"),
        (lambda x: x[x > 0], treadle.DTypeError, "ops.where"),
        (lambda x: x[x], treadle.DTypeError, "integer tensor"),
        (lambda x: x[[0, 1]], treadle.ShapeError, "from_numpy"),
        (lambda x: x.T, treadle.ShapeError, "mT"),
        (bool, treadle.ShapeError, "ops.any"),
        (lambda x: x.sum(dim=0), TypeError, "axis and keepdims"),
        (np.sum, TypeError, "to_numpy"),
        (lambda x: x.sum(True), treadle.ShapeError, "axis True"),
        (lambda x: round(x, 2), treadle.UnsupportedError, r"to_numpy\(\).round\(2\)"),
        (lambda x: np.ones((1, 4)) @ x, treadle.DTypeError, "from_numpy"),
        (lambda x: x.astype("int32"), AttributeError, "to_dtype"),
        (lambda x: x.cuda(), AttributeError, "to_device"),
        (lambda x: x.unsqueeze(0), AttributeError, "expand_dims"),
        (lambda x: x.softmax(-1), AttributeError, "backend.ops.softmax"),
        (lambda x: x.add_(1), AttributeError, "No op changes a tensor.*backend.ops.add"),
    ],
)
def test_an_unsupported_habit_names_what_to_use(x, habit, error, advice):
    with pytest.raises(error, match=advice):
        habit(x)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod", "pow"])
def test_a_whole_float_does_not_pass_for_an_integer_in_arithmetic(mock_backend, name):
    pixels, apply = mock_backend.factory.from_numpy([200], "uint8"), getattr(operator, name)
    apply(pixels, 2)  # Whose cached program must not serve the float.
    for operands in (pixels, 2.0), (2.0, pixels), (pixels, np.float32(2)):
        with pytest.raises(treadle.DTypeError, match="to_dtype"):
            apply(*operands)
    assert (pixels == 200.0).item()


def test_one_element_formats_as_its_number(x):
    assert f"{x.mean():.2f}" == "59.50"
    assert f"{x}" == str(x)


def test_divmod_and_round_mean_what_they_do_for_numbers(mock_backend):
    values = [-2.5, 0.5, 7.5]
    x = mock_backend.factory.from_numpy(values)
    assert round(x).tolist() == [round(value) for value in values]
    for got, expected in (divmod(x, 2), np.divmod(values, 2)), (divmod(2, x), np.divmod(2, values)):
        assert [each.tolist() for each in got] == [each.tolist() for each in expected]


def test_a_quantized_weight_says_how_to_read_it(mock_backend):
    weight = mock_backend.weights.put("w", np.ones((2, 32)), quantize="q8_0")
    with pytest.raises(AttributeError, match=r"no 'tolist'\. Call dequantize"):
        weight.tolist()
    with pytest.raises(treadle.DTypeError, match="not a plain tensor"):
        np.asarray(weight)
    assert not isinstance(weight, treadle.TensorLike)

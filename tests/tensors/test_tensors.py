import copy
import ctypes
import pickle
import struct
from types import SimpleNamespace

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import treadle
from treadle_testkit import MockTensor

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)


def indexed_pair(data):
    shape = data.draw(shapes)
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    index = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    tensor = MockTensor.from_f32(array, shape)
    return tensor, tensor[index], np.asarray(array[index])


@seeded
@given(st.data())
def test_indexing_gives_the_view_that_numpy_gives(data):
    base, view, expected = indexed_pair(data)
    assert (view.shape, view.tolist()) == (expected.shape, expected.tolist())
    assert view.is_contiguous == expected.flags.c_contiguous
    assert np.shares_memory(base, view) == bool(expected.size)


@seeded
@given(st.data())
def test_reshape_copies_only_when_numpy_must(data):
    _, view, expected = indexed_pair(data)
    shape = [*data.draw(st.permutations([*expected.shape, 1]))]
    at = data.draw(st.integers(0, len(shape) - 1))
    shape[at : at + 2] = [int(np.prod(shape[at : at + 2]))]
    result, reshaped = view.reshape(shape), expected.reshape(shape)
    assert result.tolist() == reshaped.tolist()
    assert np.shares_memory(view, result) == np.shares_memory(expected, reshaped)


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda x: x[2], IndexError),
        (lambda x: x[0, 0, 0], IndexError),
        (lambda x: x[..., ...], IndexError),
        (lambda x: x[::0], ValueError),
        (lambda x: x[True], ValueError),
        (lambda x: x[[0, 1]], ValueError),
        (lambda x: x[x], ValueError),
        (lambda x: x[(None,) * 40], ValueError),
        (lambda x: x.view((0,), (1,)), ValueError),
        (lambda x: x.view((0, 2), (1, 1)), IndexError),
        (lambda x: x.view((0, 0), (3, 1)), IndexError),
        (lambda x: x.narrow(1, 2, 2), IndexError),
        (lambda x: x.narrow(1, -1, 1), IndexError),
        (lambda x: x.narrow(2, 0, 1), ValueError),
        (lambda x: x.reshape((4, -1)), ValueError),
        (lambda x: x.reshape((-1, -1)), ValueError),
        (lambda x: x.reshape((-2, -3)), ValueError),
        (lambda x: x.reshape(6.0), ValueError),
        (lambda x: x.to_dtype("float64"), TypeError),
        (lambda x: x.to_device("cuda:1"), ValueError),
        (lambda x: x.to_device(3), ValueError),
        (lambda x: x.to_cpu() + 1, ValueError),
        (lambda x: x + "1", TypeError),
        (lambda x: x + None, TypeError),
        (bool, ValueError),
        (pickle.dumps, NotImplementedError),
    ],
)
def test_misuse_raises_a_treadle_error_that_is_also_a_built_in(mock_backend, misuse, error):
    with pytest.raises(error) as caught:
        misuse(mock_backend.factory.ones((2, 3)))
    assert isinstance(caught.value, treadle.TreadleError)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: f.zeros((2**40, 2**40)), "more than 2\\*\\*59"),
        (lambda f: f.zeros(2**45), "the limit is"),
        (lambda f: f.empty(-1), "^empty: .* negative size"),
        (lambda f: f.kv_cache(2**40, 2**40, 1, 1), "^kv_cache: .* more than"),
        (lambda f: f.from_numpy(np.broadcast_to(1, 2**50), "int8"), "needs 1024 TiB"),
        (lambda f: f.from_numpy(np.broadcast_to([1, 300], (2**50, 2)), "int8"), "300 does not fit"),
        (lambda f: f.uniform(1, 0, 10**400), "high must be a number, and finite"),
        (lambda f: f.zeros("3"), "must hold integers"),
        (lambda f: f.full(1, 300, "uint8"), "uint8 cannot hold"),
        (lambda f: f.from_numpy([[1], [1, 2]]), "not an array"),
        (lambda f: f.from_numpy(["a"]), "real numbers"),
        (lambda f: f.from_numpy(np.int16(1)), "no tensor holds int16"),
        (lambda f: f.from_numpy([-1], "uint32"), "-1 does not fit uint32"),
        (lambda f: f.from_numpy([np.nan], "int32"), "nan does not fit int32"),
        (lambda f: f.from_tensor([1]), "expected a tensor"),
        (lambda f: f.from_dlpack([1]), "does not support DLPack"),
        (lambda f: f.from_dlpack(np.ones(1, "f4")), "makes tensors on cuda:0, not on cpu"),
        (lambda f: f.uniform(1, 2, 1), "not a finite interval"),
        (lambda f: f.uniform(1, "a"), "low must be a number"),
        (lambda f: f.uniform(1, 1.001, 1.002, dtype="bfloat16"), "no bfloat16"),
        (lambda f: f.normal(1, std=-1), "std must be"),
        (lambda f: f.normal(1, None), "mean must be a number"),
        (lambda f: f.normal(1, seed=-1), "seed must be"),
        (lambda f: f.normal(1, dtype="int32"), "must be a float type"),
        (lambda f: f.kv_cache(0, 16, 1, 8), "must be positive"),
    ],
)
def test_the_factory_names_what_is_wrong(mock_backend, make, message):
    with pytest.raises(treadle.TreadleError, match=message):
        make(mock_backend.factory)


def test_uniform_stays_inside_its_interval_after_rounding(mock_backend):
    values = mock_backend.factory.uniform(5000, 0.1, 1, seed=0, dtype="bfloat16").tolist()
    assert 0.1 <= min(values) < max(values) < 1


def test_normal_overflows_to_infinity_without_a_warning(mock_backend):
    assert mock_backend.factory.normal(2, mean=1e300, seed=0).tolist() == [np.inf, np.inf]


def test_a_broadcast_that_is_too_large_is_not_called_a_mismatch(host_backend):
    row = host_backend.factory.from_dlpack(np.broadcast_to(np.float32(1), 2**40))
    with pytest.raises(treadle.ShapeError, match=r"^add: .* more than 2\*\*59"):
        row + row[:, None]


def test_an_error_gives_the_op_the_rule_and_the_shapes(mock_backend):
    ones = mock_backend.factory.ones
    with pytest.raises(treadle.ShapeError) as caught:
        mock_backend.ops.linear(ones((4, 512)), ones((1536, 576)))
    assert str(caught.value) == (
        "linear: x has 512 features (shape (4, 512)) but the weight expects 576 (shape (1536, 576))"
    )


def test_a_tuple_of_floats_is_not_taken_for_the_equal_one_of_integers(mock_backend):
    x = mock_backend.factory.ones((2, 3))
    assert mock_backend.ops.tile(x, (1, 2)).shape == (2, 6)
    with pytest.raises(treadle.ShapeError, match="must hold integers"):
        mock_backend.ops.tile(x, (1.0, 2.0))


def test_ops_bind_their_arguments_as_functions_do(mock_backend):
    x, ops = mock_backend.factory.ones((2, 3)), mock_backend.ops
    assert isinstance(ops, treadle.TensorOps)
    assert ops.sum(keepdims=True, x=x, axis=np.int64(1)).tolist() == [[3], [3]]
    for call, problem in (
        (ops.sum, "missing .* 'x'"),
        (lambda: ops.sum(x, 0, axis=0), "multiple values for argument 'axis'"),
        (lambda: ops.sum(x, dim=0), "unexpected keyword argument 'dim'"),
    ):
        with pytest.raises(TypeError, match=rf"^sum\b.*{problem}"):
            call()


def test_equal_scalars_that_act_differently_do_not_share_a_program(mock_backend):
    x = mock_backend.factory.ones(())
    assert [(x / zero).tolist() for zero in (0.0, -0.0, 0)] == [np.inf, -np.inf, np.inf]
    assert (np.float32(2) * x).tolist() == 2
    mock_backend.ops.top_k(x[None], 1)
    with pytest.raises(treadle.ShapeError):
        mock_backend.ops.top_k(x[None], 1.0)


def test_repr_shows_values_only_where_reading_is_free(mock_backend):
    x = mock_backend.factory.from_numpy([1.5, 2])
    assert repr(x) == "<MockTensor float32[2] on cuda:0>"
    assert repr(x.to_cpu()) == "Tensor([1.5, 2. ], shape=(2,), dtype=float32, device=cpu)"
    assert copy.deepcopy(x) is x


def test_dlpack_shares_both_ways_with_strides(host_backend):
    array = np.arange(12, dtype=np.int32).reshape(3, 4)[::-1, ::2]
    tensor = host_backend.factory.from_dlpack(array)
    assert tensor.tolist() == [[8, 10], [4, 6], [0, 2]]
    assert np.shares_memory(np.from_dlpack(tensor[1:]), array)
    assert not np.shares_memory(np.from_dlpack(tensor, copy=True), array)


def test_an_export_outlives_pool_reuse_and_shutdown(host_backend):
    exported = np.from_dlpack(host_backend.factory.full(100, 7))
    host_backend.factory.zeros(100)
    anyio.run(host_backend.shutdown)
    assert exported.tolist() == [7] * 100
    del exported
    assert host_backend.memory.info().used == 0


def test_read_only_memory_is_exported_read_only(host_backend):
    frozen = np.ones(2, np.float32)
    frozen.flags.writeable = False
    for tensor in host_backend.weights.put("w", [1.0]), host_backend.factory.from_dlpack(frozen):
        assert not np.from_dlpack(tensor).flags.writeable
        assert not np.asarray(tensor[:1]).flags.writeable


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_bfloat16_crosses_dlpack_under_its_own_type_code(host_backend, max_version):
    capsule = host_backend.factory.from_numpy([1.5, -2], "bfloat16").__dlpack__(
        max_version=max_version
    )
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    # Where dlpack.h puts the `DLDataType`, and its value for bfloat16: code 4, 16 bits, one lane.
    name, offset = (b"dltensor_versioned", 52) if max_version else (b"dltensor", 20)
    address, bfloat16 = pointer(capsule, name) + offset, struct.pack("BBH", 4, 16, 1)
    assert ctypes.string_at(address, 4) == bfloat16

    producer = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (1, 0))
    shared = host_backend.factory.from_dlpack(producer)
    assert (shared.dtype, shared.tolist()) == ("bfloat16", [1.5, -2])
    assert ctypes.string_at(address, 4) == bfloat16
    del shared
    assert host_backend.memory.info().used == 0


def test_a_bfloat16_weight_stays_read_only_through_dlpack(host_backend):
    weight = host_backend.weights.put("w", np.ones(1, treadle.DataType.BFLOAT16.numpy))
    shared = np.asarray(host_backend.factory.from_dlpack(weight))
    assert (shared.dtype.name, shared.flags.writeable) == ("bfloat16", False)


def test_numpy_never_takes_bfloat16_for_another_type(host_backend):
    x = host_backend.factory.full(1, 1.5, "bfloat16")
    try:
        outcome = str(np.from_dlpack(x).tolist())
    except (BufferError, RuntimeError) as error:  # NumPy 2.4 refuses it, and 2.5 takes it.
        outcome = str(error)
    assert outcome == "[1.5]" or "dtype" in outcome


def test_dlpack_refuses_what_it_cannot_carry(host_backend):
    misaligned = np.frombuffer(bytes(9), np.float32, offset=1)
    for array in np.ones(1), np.ones(1, np.uint16), np.ones(1, ">f4"), misaligned:
        with pytest.raises(treadle.TreadleError):
            host_backend.factory.from_dlpack(array)


def test_comparisons_are_elementwise_and_tensors_still_hash(mock_backend):
    x = mock_backend.factory.from_numpy([0.1, -2, 3], "float16")
    assert ((x == 0.1).tolist(), (1 > abs(x)).tolist()) == ([True, False, False],) * 2  # noqa: SIM300
    assert (x != x[1]).tolist() == [True, False, True]
    assert {x: 1}[x] == 1
    assert x not in (None, "x")
    assert x[2:].item() == 3


@pytest.mark.parametrize(
    ("slip", "cure"),
    [
        (lambda b, x: x.view(1, 2, 3), "use reshape"),
        (lambda b, x: x.item(), "Use tolist"),
        (lambda b, x: x @ x, "use linear"),
        (lambda b, x: b.ops.softmax(x, dim=-1), "'dim'. It takes x, axis"),
        (lambda b, x: b.ops.softmax(x, 0, 1), "softmax: too many positional.* It takes x, axis"),
        (lambda b, x: b.ops.attention(*[x[None, None]] * 3, x[0, :2]), "pass it as bias"),
        (lambda b, x: b.weights.put("w", x.to_numpy(), "int4"), "type. Use Q8_0, Q4_0, Q4_K"),
        (lambda b, x: anyio.run(b.weights.load, "owner/model"), "download it first"),
        (lambda b, x: anyio.run(b.run, anyio.sleep, 0), "got the async function"),
    ],
)
def test_habits_from_other_libraries_get_a_way_forward(mock_backend, slip, cure):
    with pytest.raises((treadle.TreadleError, TypeError), match=cure):
        slip(mock_backend, mock_backend.factory.ones((2, 3)))


def test_common_slips_get_a_way_forward(host_backend):
    x = host_backend.factory.ones(12).reshape(3, 4)
    assert x.shape == (3, 4)
    with pytest.raises(treadle.ShapeError, match="transpose it"):
        host_backend.ops.linear(x, host_backend.factory.ones((4, 5)))
    with pytest.raises(AttributeError, match=r"no op 'fft'.*layer_norm"):
        host_backend.ops.fft(x)

"""An engine that knows no extension neither ignores one nor is broken by one."""

import numpy as np
import pytest

from treadle import UnsupportedError
from treadle.engine import COMPOSED, EXTENSIONS
from treadle.ops import PUBLIC


@pytest.fixture
def plain(mock_backend):
    mock_backend.engine.extensions = frozenset()
    return mock_backend


def test_extensions_come_after_the_other_parameters():
    for name, op in PUBLIC.items():
        is_extension = [f"{name}.{each}" in EXTENSIONS for each in op.signature.parameters]
        assert is_extension == sorted(is_extension), name


def test_an_extension_at_its_default_is_left_out_of_the_call(plain):
    plain.ops.sample(plain.factory.ones((1, 4)), 0, 0, min_p=0, allowed=None)
    assert list(plain.calls.last("sample").args)[-2:] == ["repetition_penalty", "history"]


def test_an_unknown_extension_is_refused_by_name(plain):
    x, ids = plain.factory.ones((1, 1, 4)), plain.factory.zeros((1, 1), "int32")
    for name, call in {
        "min_p": lambda: plain.ops.sample(x[0], 0, 0, min_p=0.1),
        "rotary_dim": lambda: plain.ops.rope(x, ids[0], rotary_dim=2),
        "experts": lambda: plain.ops.linear(x, x, experts=ids),
        "value_dim": lambda: plain.factory.kv_cache(1, 1, 1, 4, value_dim=2),
    }.items():
        with pytest.raises(UnsupportedError, match=name):
            call()


def test_attention_with_an_unknown_extension_is_composed(plain):
    zeros = plain.factory.zeros((1, 1, 3, 1))
    v = plain.factory.from_numpy(np.reshape([1.0, 3, 7], (1, 1, 3, 1)))
    result = plain.ops.attention(zeros, zeros, v, causal=True, window=2)
    assert result.to_numpy().ravel().tolist() == [1, 2, 5]
    plain.calls.assert_called("matmul")


@pytest.mark.parametrize("op", ["sum", "mean", "max"])
@pytest.mark.parametrize("axes", [(0, 2), (1, 2), ()])
def test_several_axes_reach_the_engine_as_one(plain, op, axes):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    result = getattr(plain.ops, op)(plain.factory.from_numpy(x), axes, keepdims=True)
    assert result.tolist() == getattr(x, op)(axes, keepdims=True).tolist()
    assert isinstance(plain.calls.last("max" if op == "max" else "sum").args["axis"], int)


def test_argmax_keeps_its_axis_without_the_engine(plain):
    assert plain.ops.argmax(plain.factory.from_numpy([[1, 3]]), keepdims=True).tolist() == [[1]]
    assert "keepdims" not in plain.calls.last("argmax").args


def test_arange_is_uploaded(plain):
    assert plain.factory.arange(np.int8(5), 0, -2).tolist() == [5, 3, 1]
    plain.calls.assert_called("arange", times=0)


def test_a_basic_engine_gets_the_usual_layers_by_composition():
    layers = (
        "linear tanh relu silu silu_mul gelu softmax mean layer_norm rms_norm add_rms_norm "
        "stack attention"
    )
    assert COMPOSED.issuperset(layers.split())

import gguf
import numpy as np
import pytest

from treadle import DTypeError, InvalidArgumentError, QuantType, ShapeError, quant

ENCODABLE = [QuantType.Q8_0, QuantType.Q4_0, QuantType.Q4_K, QuantType.Q1_0]


def sample(kind):
    """More than one piece of values. NumPy never changes what `RandomState` draws."""
    random, shape = np.random.RandomState(0), (130, 1024)
    draw = {
        "gaussian": lambda: random.normal(0, 0.02, shape),
        "heavy-tailed": lambda: random.standard_t(3, shape),
        "positive": lambda: random.uniform(3, 4, shape),
        "negative": lambda: random.uniform(-4, -3, shape),
        "sparse": lambda: random.normal(size=shape) * (random.uniform(size=shape) < 0.1),
        "tiny": lambda: random.normal(0, 1e-4, shape),
        "ternary": lambda: random.randint(-1, 2, shape) * 0.1,
    }
    return draw[kind]().astype(np.float32)


# The root-mean-square error of ggml's `ggml_quantize_chunk` on each sample.
GGML_Q4_K_ERROR = {
    "gaussian": 0.001426,
    "heavy-tailed": 0.1612,
    "positive": 0.06852,
    "negative": 0.0184,
    "sparse": 0.01569,
    "tiny": 8.036e-06,
    "ternary": 1.688e-05,
}


def round_trip(values, qtype):
    return quant.dequantize(quant.quantize(values, qtype), qtype, values.shape[-1]).reshape(
        values.shape
    )


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=np.float64)))


@pytest.mark.parametrize("kind", GGML_Q4_K_ERROR)
@pytest.mark.parametrize("qtype", [QuantType.Q8_0, QuantType.Q4_0], ids=str)
def test_q8_0_and_q4_0_are_as_accurate_as_the_gguf_package(qtype, kind):
    values, theirs = sample(kind), gguf.GGMLQuantizationType[qtype.name]
    error = rms(gguf.dequantize(quant.quantize(values, qtype), theirs) - values)
    assert error <= 1.001 * rms(gguf.dequantize(gguf.quantize(values, theirs), theirs) - values)


@pytest.mark.parametrize("kind", GGML_Q4_K_ERROR)
def test_q4_k_error_is_within_three_percent_of_ggml(kind):
    values = sample(kind)
    decoded = gguf.dequantize(quant.quantize(values, "q4_k"), gguf.GGMLQuantizationType.Q4_K)
    assert rms(decoded - values) <= 1.03 * GGML_Q4_K_ERROR[kind]


def test_q1_0_keeps_signs_and_the_mean_magnitude():
    values = sample("gaussian").reshape(-1, 128)
    best = np.sign(values) * np.abs(values).mean(axis=1, keepdims=True, dtype=np.float64)
    np.testing.assert_allclose(round_trip(values, QuantType.Q1_0), best, rtol=2**-11)


@pytest.mark.parametrize("value", [0, 1e-44, 1e-30, 1, -3, 2000])
@pytest.mark.parametrize("qtype", ENCODABLE, ids=str)
def test_constant_rows_survive_to_float16_precision(qtype, value):
    values = np.full((2, 256), value, np.float32)
    np.testing.assert_allclose(round_trip(values, qtype), values, rtol=2**-11, atol=1e-29)


@pytest.mark.parametrize("qtype", ENCODABLE, ids=str)
def test_bytes_do_not_depend_on_strides_dtype_or_neighbouring_rows(qtype):
    values = sample("heavy-tailed")
    whole = quant.quantize(values, qtype)
    awkward = np.asfortranarray(values.astype(">f8"))[::-1]
    np.testing.assert_array_equal(quant.quantize(awkward, qtype)[::-1], whole)
    np.testing.assert_array_equal(quant.quantize(values[-1], qtype), whole[-1])
    assert quant.quantize(values[:0], qtype).shape == (0, whole.shape[1])


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (np.nan, "holds nan"),
        (np.inf, "holds inf"),
        (-np.inf, "holds inf"),
        (1e9, "too large for a float16 scale"),
        (-3e38, "too large for a float16 scale"),
    ],
)
@pytest.mark.parametrize("qtype", ENCODABLE, ids=str)
def test_one_unusable_value_is_an_error_that_names_the_tensor(qtype, value, reason):
    values = np.ones((3, 256), np.float32)
    values[1, 77] = value
    with pytest.raises(InvalidArgumentError, match=f"up_proj cannot become {qtype}.*{reason}"):
        quant.quantize(values, qtype, "up_proj")


@pytest.mark.parametrize(
    ("array", "qtype", "error", "message"),
    [
        (np.ones((2, 256)), "q6_k", InvalidArgumentError, "Use Q8_0, Q4_0, Q4_K, Q1_0"),
        (np.ones((2, 256)), "q9", InvalidArgumentError, "not a quantized type"),
        (np.ones((2, 192)), "q1_0", ShapeError, "multiples of 128"),
        (1.0, "q8_0", ShapeError, "single number"),
        (np.ones((2, 32), complex), "q8_0", DTypeError, "complex"),
    ],
)
def test_impossible_requests_are_refused(array, qtype, error, message):
    with pytest.raises(error, match=message):
        quant.quantize(array, qtype)

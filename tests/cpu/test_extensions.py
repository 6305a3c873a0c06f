"""On the CPU, windows and experts skip work without changing a bit."""

import numpy as np
import pytest

from treadle_testkit import random_quantized


def gaussians(backend, *shapes, dtype="float32"):
    return [backend.factory.normal(shape, seed=at, dtype=dtype) for at, shape in enumerate(shapes)]


def same_bits(a, b):
    return a.shape == b.shape and a.tobytes() == b.tobytes()


@pytest.mark.parametrize("page_size", [5, 16])
@pytest.mark.parametrize("window", [1, 37, 1100])
def test_a_windowed_row_is_the_same_however_the_prompt_is_cut(cpu, page_size, window):
    length, make = 1600, cpu.factory.from_numpy
    q, k, v = gaussians(cpu, (length, 2, 8), (length, 1, 8), (length, 1, 24))
    cache = cpu.factory.kv_cache(length // page_size, page_size, 1, 8, value_dim=24)
    table = make(np.arange(length // page_size)[None])
    sequences, positions = make(np.zeros(length, np.int64)), make(np.arange(length))
    cpu.ops.write_kv(cache, k, v, table, sequences, positions)

    def attend(rows):
        places = table, sequences[rows], positions[rows]
        result = cpu.ops.paged_attention(q[rows], cache, *places, window=window, softcap=3.0)
        return result.to_numpy()

    whole = attend(np.s_[:])
    # A lone token's keys are shared among the threads.
    for rows in np.s_[0:1], np.s_[1279:1280], np.s_[1599:], np.s_[1001:1300], np.s_[::-97]:
        assert same_bits(attend(rows), whole[rows]), rows


@pytest.mark.parametrize("queries", [1, 30])
def test_a_window_gives_the_bits_of_the_same_mask(cpu, queries):
    keys, window = 1000, 301
    q, k, v = gaussians(cpu, (2, 2, queries, 8), (2, 1, keys, 8), (2, 1, keys, 8))
    back = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    for causal in True, False:
        masked = cpu.ops.attention(q, k, v, cpu.factory.from_numpy(abs(back) < window), causal)
        windowed = cpu.ops.attention(q, k, v, causal=causal, window=window)
        assert same_bits(windowed.to_numpy(), masked.to_numpy())


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("q8_0", 256),
        ("float32", 70),
        ("float32", 530),
        pytest.param("q6_k", 256, marks=pytest.mark.exhaustive),
        pytest.param("bfloat16", 530, marks=pytest.mark.exhaustive),
    ],
)
def test_an_experts_rows_have_the_bits_of_the_plain_product(cpu, kind, inputs):
    shape, dtype = (5, 70, inputs), kind if "float" in kind else "float32"
    weight, bias = gaussians(cpu, shape, shape[:2], dtype=dtype)
    if "float" not in kind:
        weight = cpu.weights.put_quantized("w", random_quantized(kind, shape).data, kind, shape)
    (x,) = gaussians(cpu, (1500, inputs), dtype=dtype)
    plain = np.stack([cpu.ops.linear(x, weight[at], bias[at]).to_numpy() for at in range(5)])
    # Expert 1 is never chosen, and expert 4 by more rows than one block holds.
    ids = np.random.default_rng(0).choice(5, (1500, 2), p=[0.02, 0, 0.03, 0.05, 0.9])
    for tokens in 1, 1500:
        chosen = cpu.factory.from_numpy(ids[:tokens])
        result = cpu.ops.linear(x[:tokens], weight, bias, experts=chosen).to_numpy()
        assert same_bits(result, plain[ids[:tokens], np.arange(tokens)[:, None]])

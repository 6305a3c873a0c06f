"""Attention in bfloat16, which takes its terms in pairs where the processor can."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from treadle.cpu.target import TARGET, Target
from treadle_testkit.helpers import assert_close

TOKENS, HEADS, SPOILED_FROM = 300, 3, 291


def expected_attention(q, k, v, window):
    back = np.subtract.outer(np.arange(len(q)), np.arange(len(k)))
    scores = np.einsum("qhd,kd->hqk", q, k[:, 0]) / np.sqrt(q.shape[-1])
    weights = np.exp(np.where((back >= 0) & (back < window), scores, -np.inf))
    return np.einsum("hqk,kd->qhd", weights / weights.sum(-1, keepdims=True), v[:, 0])


@pytest.mark.parametrize("window", [TOKENS, 45])
@pytest.mark.parametrize(("dim", "page_size"), [(64, 16), (41, 16), (40, 6), (41, 5)])
def test_pairs_may_be_split_by_a_head_a_page_or_a_window(cpu, dim, page_size, window):
    make, random = cpu.factory.from_numpy, np.random.default_rng(0)
    q, k, v = (random.standard_normal((TOKENS, heads, dim)) for heads in (HEADS, 1, 1))
    k[SPOILED_FROM:], v[SPOILED_FROM:] = np.nan, np.inf
    q, k, v = (make(x, "bfloat16") for x in (q, k, v))
    pages = TOKENS // page_size + 1
    cache = cpu.factory.kv_cache(pages, page_size, 1, dim, "bfloat16")
    table, positions = make(np.int32([range(pages)])), make(np.arange(TOKENS, dtype=np.int32))
    cpu.ops.write_kv(cache, k, v, table, positions * 0, positions)

    def attend(rows):
        places = table, positions[rows] * 0, positions[rows]
        return cpu.ops.paged_attention(q[rows], cache, *places, window=window).to_numpy()

    together = attend(slice(None))[:SPOILED_FROM]
    clean = [x.to_numpy()[:SPOILED_FROM].astype(np.float64) for x in (q, k, v)]
    # Rounding moves each weight, and then the result, by at most 2**-8 of itself.
    weighted_sizes = expected_attention(*clean[:2], np.abs(clean[2]), window)
    error = np.abs(together - expected_attention(*clean, window))
    assert (error <= 2 * 2**-8 * weighted_sizes).all()
    for token in 0, 1, 16, 255, 256, SPOILED_FROM - 1:
        assert_close(attend(slice(token, token + 1))[0], together[token], rtol=0, atol=0)


@pytest.mark.integration
@pytest.mark.skipif(TARGET.has_bfloat_dot, reason="the tests have run on the instruction itself")
def test_the_kernels_for_pairs_pass_with_the_instruction_emulated(tmp_path):
    conformance = Path(__file__).parent.parent / "test_conformance.py"
    selection = "test_pairs or (TestCpu and not Other and attention and bfloat16)"
    command = sys.executable, "-m", "pytest", "-q", "-p", "cpu.emulated_pairs", "-k", selection
    done = subprocess.run(
        [*command, __file__, conformance],
        env=os.environ | {"TREADLE_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]


@pytest.mark.parametrize(("vendor", "is_used"), [("+sse4a", True), ("-sse4a", False)])
def test_the_instruction_is_used_only_on_processors_where_it_is_faster(vendor, is_used):
    features = f"+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16,{vendor}"
    assert Target.named("x86_64", "", features).has_bfloat_dot is is_used

"""Ops that skip work: attention in a window, and products with a few of many experts."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from benchmarks.harness import Row, Setting, check, race
from benchmarks.peers import cpu_backend
from treadle import ComputeBackend
from treadle_testkit import random_quantized

KEYS, WINDOW, PAGE_SIZE = 8192, 512, 16
EXPERTS, CHOSEN, PROMPT = 64, 4, 512


def windows(setting: Setting) -> Iterator[Row]:
    kv_heads, group, dim = (int(setting.generator.choice(x)) for x in ([2, 4], [2, 3], [64, 128]))
    with cpu_backend(setting.threads) as backend:
        ops, make = backend.ops, backend.factory
        q = make.normal((KEYS, kv_heads * group, dim), seed=0)
        k, v = (make.normal((KEYS, kv_heads, dim), seed=seed) for seed in (1, 2))
        cache = make.kv_cache(KEYS // PAGE_SIZE, PAGE_SIZE, kv_heads, dim)
        table = make.from_numpy(setting.generator.permutation(cache.pages)[None])
        sequences, positions = make.zeros(KEYS, "int64"), make.from_numpy(np.arange(KEYS))
        ops.write_kv(cache, k, v, table, sequences, positions)
        q_heads, *kv = (ops.transpose(x, 0, 1)[None] for x in (q, k, v))

        for phase, rows in ("prompt", np.s_[:]), ("decoding", np.s_[-1:]):
            places = table, sequences[rows], positions[rows]
            jobs = {
                "paged_attention": partial(ops.paged_attention, q[rows], cache, *places),
                "attention": partial(ops.attention, q_heads[:, :, rows], *kv, causal=True),
            }
            paged, plain = (run(window=WINDOW).to_numpy() for run in jobs.values())
            check(phase, paged, plain[0].swapaxes(0, 1), 1e-5)
            for op, run in jobs.items():
                contenders = {"all": run, "window": partial(run, window=WINDOW)}
                seconds = race(contenders, min(setting.rounds, 3))
                yield Row(
                    f"{op}, {phase}: {WINDOW} of {KEYS} keys, {kv_heads} x {group} heads of {dim}",
                    figure=seconds["all"] / seconds["window"],
                    unit="times as fast",
                    target="at least 6",
                )


def _expert_rows(backend: ComputeBackend, setting: Setting, qtype: str) -> Iterator[Row]:
    ops, make, generator = backend.ops, backend.factory, setting.generator
    outputs, inputs = 64 * int(generator.integers(12, 24)), 256 * int(generator.integers(6, 11))
    blocks, values = random_quantized(qtype, (outputs, inputs))
    shape = EXPERTS, outputs, inputs
    weight = backend.weights.put_quantized("w", bytes(blocks) * EXPERTS, qtype, shape, replace=True)
    job = f"{CHOSEN} of {EXPERTS} {qtype} experts of {outputs} x {inputs}"

    # Each step takes the next few experts, so that its weights are not in the cache.
    token, steps = make.normal((1, inputs), seed=0), generator.permutation(EXPERTS)
    steps = steps.reshape(-1, 1, CHOSEN)
    ids = cycle([make.from_numpy(step) for step in steps])
    matrices = cycle([[weight[at] for at in step[0]] for step in steps])

    def routed() -> Any:
        return ops.linear(token, weight, experts=next(ids))

    def plain() -> Any:
        return [ops.linear(token, matrix) for matrix in next(matrices)]

    check(job, routed().to_numpy()[:, 0], token.to_numpy() @ values.T, 0.01)
    seconds = race({"routed": routed, "plain": plain}, setting.rounds)
    cost = seconds["routed"] / seconds["plain"]
    yield Row(f"{job}, 1 token", figure=cost, unit="of the plain time", target="at most 1.25")

    chosen = make.from_numpy(generator.random((PROMPT, EXPERTS)).argsort()[:, :CHOSEN])
    prompt = make.normal((PROMPT, inputs), seed=1)
    contenders = {
        "routed": partial(ops.linear, prompt, weight, experts=chosen),
        "dense": lambda: [ops.linear(prompt, weight[at]) for at in range(CHOSEN)],
    }
    seconds = race(contenders, setting.rounds)
    rate = 100 * seconds["dense"] / seconds["routed"]
    yield Row(f"{job}, {PROMPT} tokens", figure=rate, unit="% of dense", target="at least 75")


def experts(setting: Setting) -> Iterator[Row]:
    with cpu_backend(setting.threads) as backend:
        for qtype in "Q4_K", "Q8_0", "MXFP4":
            yield from _expert_rows(backend, setting, qtype)

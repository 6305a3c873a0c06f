"""Whole models beside llama.cpp and OpenVINO GenAI, on the same threads and tokens.

llama.cpp runs the same GGUF, or Q8_0 against int8. OpenVINO runs its own format of as many bits.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

from benchmarks import genai_peer
from benchmarks.harness import OURS, Row, Setting, check, race
from benchmarks.limits import memory_probe
from benchmarks.llama_peer import LlamaCpp
from benchmarks.models import model_file
from benchmarks.peers import Served, cpu_backend, served
from treadle.models import LanguageModel
from treadle.weights import inspect

STEPS, SHORT, MEDIUM, LONG = 32, 16, 512, 4096
_MOST_SLOW_ROUNDS = 3


class Peers(NamedTuple):
    llama_cpp: dict[str, LlamaCpp]
    paged: genai_peer.GenAI
    unpaged: genai_peer.GenAI


def _feed(peer: LlamaCpp, start: int, pieces: Sequence[list[int]]) -> None:
    peer.truncate(start)
    for piece in pieces:
        peer.feed(piece, start).argmax()
        start += len(piece)


def _prompt(llm: Served, peers: Peers, ids: list[int]) -> dict[str, Callable[[], Any]]:
    return {
        OURS: partial(llm.generate, ids, 1),
        **{who: partial(_feed, peer, 0, [ids]) for who, peer in peers.llama_cpp.items()},
        "OpenVINO GenAI (paged)": partial(peers.paged.generate, ids, 1),
        "OpenVINO GenAI": partial(peers.unpaged.generate, ids, 1),
    }


def _decode(llm: Served, peers: Peers, ids: list[int], start: int) -> dict[str, Callable[[], Any]]:
    """After its first call, each contender has the first `start` tokens cached."""
    steps = [[token] for token in ids[start : start + STEPS]]
    for peer in peers.llama_cpp.values():
        _feed(peer, 0, [ids[:start]])
    contenders: dict[str, Callable[[], Any]] = {
        OURS: partial(llm.generate, ids[: start + 1], STEPS, cached=True),
        **{who: partial(_feed, peer, start, steps) for who, peer in peers.llama_cpp.items()},
        "OpenVINO GenAI (paged)": partial(peers.paged.generate, ids[: start + 1], STEPS, True),
    }
    if start <= SHORT:  # It caches nothing, so it is let off the prompt.
        contenders["OpenVINO GenAI"] = partial(peers.unpaged.generate, ids[:1], STEPS)
    return contenders


def compare(
    setting: Setting, name: str, kind: str, prompts: Mapping[int, str], decodes: Mapping[int, str]
) -> Iterator[Row]:
    """The targets are by length, and the seed draws a length near each."""
    gguf = model_file(name, "Q8_0" if kind == "int8" else kind)
    path, quantize = (model_file(name), kind) if kind == "int8" else (gguf, None)
    nbytes = inspect(path, quantize).memory
    exported = genai_peer.exported(name, 4 if kind.startswith("Q4") else 8)
    near = {n: round(n * setting.generator.uniform(0.9, 1.1)) for n in (MEDIUM, LONG)}
    near[SHORT] = SHORT
    capacity = max(near[length] for length in (*prompts, *decodes)) + STEPS
    ids = setting.generator.integers(100, 40000, capacity).tolist()

    with cpu_backend(setting.threads) as backend, ExitStack() as stack:
        llm = stack.enter_context(served(LanguageModel(backend, path, quantize=quantize)))
        pipelines = (genai_peer.GenAI(exported, setting.threads, paged) for paged in (True, False))
        peers, logits = Peers({}, *pipelines), llm.call("logits", ids[:SHORT])
        for flash in True, False:  # Which is faster depends on the job.
            peer = stack.enter_context(closing(LlamaCpp(gguf, setting.threads, capacity, 1, flash)))
            check(f"{name} {kind} logits", logits, peer.feed(ids[:SHORT], 0, SHORT), 0.15)
            peers.llama_cpp["llama.cpp" + " (flash attention)" * flash] = peer

        for about, target in prompts.items():
            length = near[about]
            rounds = min(setting.rounds, _MOST_SLOW_ROUNDS) if about == LONG else setting.rounds
            seconds = race(_prompt(llm, peers, ids[:length]), rounds)
            yield Row(f"{name} {kind} prompt of {length}", seconds, tokens=length, target=target)
        for about, target in decodes.items():
            is_short = about == SHORT  # Long ones read the cache too.
            probe = memory_probe(backend) if is_short else {}
            seconds = race(_decode(llm, peers, ids, near[about]) | probe, setting.rounds)
            job = f"{name} {kind} decode after {near[about]} tokens"
            yield Row(job, seconds, nbytes * STEPS * is_short, tokens=STEPS, target=target)


def small_model(setting: Setting) -> Iterator[Row]:
    decode = {SHORT: "2x or 85%"}
    yield from compare(setting, "SmolLM2", "int8", {MEDIUM: "1.7x"}, decode)
    yield from compare(setting, "SmolLM2", "Q8_0", {MEDIUM: ""}, decode)
    yield from compare(setting, "SmolLM2", "Q4_K_M", {MEDIUM: "1.4x"}, decode)


def long_context(setting: Setting) -> Iterator[Row]:
    yield from compare(setting, "SmolLM2", "Q4_K_M", {LONG: "1.4x"}, {LONG: "1.5x"})


def large_model(setting: Setting) -> Iterator[Row]:
    decode = {SHORT: "1x and 90%"}
    yield from compare(setting, "1B", "int8", {MEDIUM: "1.7x"}, decode)
    yield from compare(setting, "1B", "Q8_0", {}, decode)
    yield from compare(setting, "1B", "Q4_K_M", {MEDIUM: "1.4x"}, decode)

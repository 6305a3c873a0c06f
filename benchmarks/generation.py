"""Whole models beside llama.cpp: the same GGUF, threads and tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial

from benchmarks.harness import OURS, Row, Setting, check, race
from benchmarks.limits import memory_probe
from benchmarks.llama_peer import LlamaCpp
from benchmarks.models import model_file
from benchmarks.peers import cpu_backend, served
from treadle.models import LanguageModel
from treadle.weights import inspect

PROMPT, STEPS, SHORT, LONG = 512, 32, 16, 4096


def _theirs(peer: LlamaCpp, start: int, pieces: Sequence[list[int]]) -> None:
    peer.truncate(start)
    for piece in pieces:
        peer.feed(piece, start).argmax()
        start += len(piece)


def compare(setting: Setting, name: str, kind: str, targets: dict[int, str]) -> Iterator[Row]:
    """`targets` is by context length, and 0 stands for the prompt."""
    path, capacity = model_file(name, kind), max(PROMPT, *targets) + STEPS
    ids = setting.generator.integers(100, 40000, capacity).tolist()
    nbytes = sum(tensor.file_nbytes for tensor in inspect(path).tensors.values())
    with cpu_backend(setting.threads) as backend, ExitStack() as stack:
        llm = stack.enter_context(served(LanguageModel(backend, path)))
        runners: dict[str, Callable[..., None]] = {}
        logits = llm.call("logits", ids[:SHORT])
        for flash in True, False:  # Which is faster depends on the job.
            peer = stack.enter_context(closing(LlamaCpp(path, setting.threads, capacity, 1, flash)))
            check(f"{name} {kind} logits", logits, peer.feed(ids[:SHORT], 0, SHORT), 0.15)
            runners["llama.cpp" + " (flash attention)" * flash] = partial(_theirs, peer)

        for context, target in targets.items():
            pieces = (
                [[token] for token in ids[context : context + STEPS]] if context else [ids[:PROMPT]]
            )
            ours = partial(llm.generate, ids[:PROMPT], 1)
            if context:  # After the first call, all but the prompt's last token is cached.
                ours = partial(llm.generate, ids[: context + 1], STEPS, cached=True)
                for runner in runners.values():
                    runner(0, [ids[:context]])
            contenders = {who: partial(runner, context, pieces) for who, runner in runners.items()}
            probe = memory_probe(backend) if context == SHORT else {}
            seconds = race({OURS: ours} | contenders | probe, setting.rounds)
            tokens = sum(map(len, pieces))
            job = f"decode after {context} tokens" if context else f"prompt of {PROMPT}"
            read = nbytes * STEPS if context == SHORT else 0  # Long ones read the cache too.
            yield Row(f"{name} {kind} {job}", seconds, read, tokens=tokens, target=target)


def small_model(setting: Setting) -> Iterator[Row]:
    targets = {0: "3.5x", SHORT: "2x or 85%"}
    yield from compare(setting, "SmolLM2", "Q4_K_M", targets | {LONG: "1.5x"})
    yield from compare(setting, "SmolLM2", "Q8_0", targets)


def large_model(setting: Setting) -> Iterator[Row]:
    yield from compare(setting, "1B", "Q4_K_M", {0: "2.3x", SHORT: "85%"})

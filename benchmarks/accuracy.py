"""What quantized inference costs in accuracy, beside llama.cpp and OpenVINO on the same text."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks import genai_peer
from benchmarks.harness import Row, Setting
from benchmarks.llama_peer import LlamaCpp
from benchmarks.models import model_file
from benchmarks.peers import cpu_backend, served
from treadle.cli.model_options import DEFAULT_MODEL
from treadle.models import LanguageModel, Tokenizer, locate

LENGTH = 512
TOPICS = (
    "execmodel",
    "objects",
    "exceptions",
    "import",
    "async",
    "formatstrings",
    "debugger",
    "types",
)
"""Pages of the Python reference, which every Python ships."""
KINDS = "Q8_0", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K"


def _log_softmax(logits: Any) -> Any:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64)).astype("f4")


def _ours(setting: Setting, texts: list[list[int]], path: Path, quantize: str | None = None) -> Any:
    with (
        cpu_backend(setting.threads) as backend,
        served(LanguageModel(backend, path, quantize=quantize)) as llm,
    ):
        return [_log_softmax(llm.call("logits", ids)) for ids in texts]


def _theirs(setting: Setting, texts: list[list[int]], path: Path, flash: bool) -> Any:
    results = []
    with closing(LlamaCpp(path, setting.threads, LENGTH, flash=flash)) as peer:
        for ids in texts:
            peer.truncate(0)
            results.append(_log_softmax(peer.feed(ids, 0, len(ids))))
    return results


def run(setting: Setting) -> Iterator[Row]:
    source = locate(DEFAULT_MODEL)
    folder, encode = source.download(), Tokenizer.read(source).encode
    texts = [encode(" ".join(topics[name].split()))[:LENGTH] for name in TOPICS]
    exact = _ours(setting, texts, folder)

    def divergence(results: Any) -> float:
        pairs = zip(exact, results, strict=True)
        return float(np.concatenate([(np.exp(p) * (p - q)).sum(-1) for p, q in pairs]).mean())

    def perplexity(results: Any) -> float:
        pairs = zip(texts, results, strict=True)
        return float(
            np.exp(-np.concatenate([p[range(len(ids) - 1), ids[1:]] for ids, p in pairs]).mean())
        )

    def of_openvino(bits: int) -> float:
        logits = genai_peer.logits(genai_peer.exported("SmolLM2", bits), setting.threads, texts)
        return divergence(map(_log_softmax, logits))

    figure = divergence(_ours(setting, texts, folder, "int8"))
    target = f"at most 0.005; OpenVINO's {of_openvino(8):.4g}"
    yield Row("int8: mean KL divergence from float32", figure=figure, target=target)
    for kind in KINDS:
        path = model_file("SmolLM2", kind)
        ours, theirs = _ours(setting, texts, path), _theirs(setting, texts, path, flash=True)
        if kind == "Q8_0":
            best = min(divergence(theirs), divergence(_theirs(setting, texts, path, flash=False)))
            at_load = _ours(setting, texts, folder, "q8_0")
            for source, results in ("from the GGUF", ours), ("quantized at load", at_load):
                job = f"Q8_0 {source}: mean KL divergence from float32"
                yield Row(job, figure=divergence(results), target=f"llama.cpp's {best:.4g}")
        if kind == "Q4_K_M":
            target = f"llama.cpp's {divergence(theirs):.4g}; OpenVINO's int4 {of_openvino(4):.4g}"
            job = f"{kind}: mean KL divergence from float32"
            yield Row(job, figure=divergence(ours), target=target)
        target = f"llama.cpp's {perplexity(theirs):.4g}, plus 1%"
        yield Row(f"{kind}: perplexity", figure=perplexity(ours), target=target)

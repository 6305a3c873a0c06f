"""Embedding with `Encoder`, beside ONNX Runtime and OpenVINO at each precision."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from benchmarks import openvino_peer
from benchmarks.harness import OURS, Row, Setting, race
from benchmarks.onnx_exports import dynamic_int8, onnx_file
from benchmarks.peers import cpu_backend, onnx_session, served
from benchmarks.report import fastest_peer
from treadle.cli.model_options import DEFAULT_ENCODER
from treadle.models import Encoder, Tokenizer, locate

Texts: TypeAlias = Sequence[Sequence[int]]
Embed: TypeAlias = Callable[[Texts], NDArray[Any]]

BATCH = 32
START, END = 101, 102
"""The tokens around a text, in both models' vocabulary."""
PRECISIONS = {
    # Treadle's options, the least cosine with float32 that it may have, and its target.
    "float32": ({}, 0.999999, "1x"),
    "bfloat16": ({"dtype": "bfloat16"}, 0.9999, "1.1x"),
    "int8": ({"quantize": "int8"}, 0.999, "1.6x; 1.5x for one text"),
}


def _mean_pooled(run: Callable[[Mapping[str, Any]], list[Any]], texts: Texts) -> NDArray[Any]:
    vectors = []
    for batch in (texts[at : at + BATCH] for at in range(0, len(texts), BATCH)):
        lengths = np.array([len(text) for text in batch])
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        ids = np.zeros_like(mask)
        ids[mask == 1] = np.concatenate(batch)
        states = run({"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0})[0]
        vectors.append(np.einsum("btd,bt->bd", states, mask.astype(np.float32)))
    return np.concatenate(vectors)


def _peers(path: Path, precision: str, threads: int) -> dict[str, Embed]:
    """A peer that lacks bfloat16 on this processor races in float32."""
    path = dynamic_int8(path) if precision == "int8" else path
    is_narrow = precision != "float32" and openvino_peer.has_bfloat16()
    runs = {
        "ONNX Runtime": partial(onnx_session(str(path), threads).run, None),
        "OpenVINO": openvino_peer.compile_onnx(
            path, "bfloat16" if is_narrow else "float32", threads
        ),
    }
    return {who: partial(_mean_pooled, run) for who, run in runs.items()}


def _least_cosine(a: NDArray[Any], b: NDArray[Any]) -> float:
    a, b = (x / np.linalg.norm(x.astype(np.float64), axis=1, keepdims=True) for x in (a, b))
    return float((a * b).sum(axis=1).min())


def _compare(setting: Setting, name: str, source: str, path: Path, jobs: Mapping[str, Any]) -> Any:
    """Each job is its texts' lengths. The texts are passages of the Python reference."""
    words = Tokenizer.read(locate(source)).encode(" ".join(topics["specialnames"].split()))

    def passage(length: int) -> list[int]:
        start = setting.generator.integers(len(words) - length)
        return [START, *words[start : start + length - 2], END]

    texts = {job: list(map(passage, lengths)) for job, lengths in jobs.items()}
    reference = _peers(path, "float32", setting.threads)["ONNX Runtime"]
    exact = {job: reference(each) for job, each in texts.items()}
    for precision, (options, least, target) in PRECISIONS.items():
        with (
            cpu_backend(setting.threads) as backend,
            served(Encoder(backend, source, **options)) as encoder,
        ):
            embedders = {OURS: partial(encoder.call, "embed")}
            embedders |= _peers(path, precision, setting.threads)
            for job, each in texts.items():
                runs = {who: partial(embed, each) for who, embed in embedders.items()}
                cosines = {who: _least_cosine(run(), exact[job]) for who, run in runs.items()}
                seconds, tokens = race(runs, setting.rounds), sum(map(len, each))
                row = Row(f"{name} {precision}, {job}", seconds, tokens=tokens)
                peer, _ = fastest_peer(row) or (OURS, 1)
                row.target = (
                    f"{target}. Cosine {cosines[OURS]:.5f} (at least {least}); "
                    f"the peer's {cosines[peer]:.5f}"
                )
                yield row


def run(setting: Setting) -> Iterator[Row]:
    short, usual = setting.generator.integers((16, 56), (32, 72)).tolist()
    # Equal lengths cost a peer no padding, and mixed ones reach it sorted, so as to cost little.
    mixed = sorted(setting.generator.integers(8, 129, 2 * BATCH).tolist())
    jobs = {
        f"one text of {short} tokens": [short],
        f"{2 * BATCH} texts of {usual} tokens": [usual] * 2 * BATCH,
        f"{2 * BATCH} texts of 8 to 128 tokens": mixed,
    }
    yield from _compare(setting, "MiniLM", DEFAULT_ENCODER, onnx_file("minilm"), jobs)
    jobs = {f"8 texts of {usual} tokens": [usual] * 8}
    path = onnx_file("bert-base-torchscript")
    yield from _compare(setting, "BERT-base", "google-bert/bert-base-uncased", path, jobs)

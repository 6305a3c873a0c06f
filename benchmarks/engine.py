"""What speculation and the prefix cache gain, and what a schema costs, on SmolLM2-360M."""

import re
import shutil
import statistics
import subprocess
from collections.abc import Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.harness import OURS, Row, Setting, check, race
from benchmarks.models import model_file
from benchmarks.peers import Served, cpu_backend, served
from treadle.models import LanguageModel

TEXTS, PASSAGE, REPLY, HISTORY = 3, 160, 128, 2000
SUBJECTS = "a lighthouse keeper", "the first frost", "a lost key", "a night train", "an old loom"
SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "year": {"type": "integer"},
        "characters": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
        "summary": {"type": "string", "minLength": 400},
    },
    "required": ["title", "year", "characters", "summary"],
    "additionalProperties": False,
}


def _passage(llm: Served, setting: Setting, tokens: int) -> str:
    """From a place in the Python reference that the seed draws."""
    tokenizer = llm.model.tokenizer
    pages = [" ".join(text.split()) for text in topics.values()]
    ids = tokenizer.encode(setting.generator.choice([p for p in pages if len(p) > 8 * tokens]))
    start = setting.generator.integers(len(ids) - tokens)
    return str(tokenizer.decode(ids[start : start + tokens]))


def _chat(llm: Served, text: str) -> list[int]:
    return list(llm.model.tokenizer.encode_chat([{"role": "user", "content": text}]))


def _lookup_rate(setting: Setting, prompt: str, drafts: int) -> float:
    """Tokens a second from llama.cpp's own lookup decoding."""
    path, threads = model_file("SmolLM2-360M", "Q8_0"), str(setting.threads)
    command = ["llama-lookup", "-m", str(path), "-t", threads, "-n", str(REPLY), "-p", prompt]
    command += ["--temp", "0", "--no-escape", "--spec-draft-n-max", str(drafts)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    return float(re.findall(r"decoded .* speed: +([\d.]+)", done.stdout + done.stderr)[-1])


def _speculation(
    llm: Served, setting: Setting, job: str, prompts: list[list[int]], target: str
) -> Iterator[Row]:
    def decode(speculate: bool) -> list[Any]:
        # Past its end a reply tends to loop, which would flatter speculation.
        options = {"cached": True, "ignore_eos": False, "speculate": speculate}
        return [llm.generate(ids, REPLY, **options).tokens for ids in prompts]

    tokens = np.concatenate(decode(False))
    check(job, np.concatenate(decode(True)), tokens, 0)
    contenders = {OURS: partial(decode, True), "no speculation": partial(decode, False)}
    yield Row(job, race(contenders, setting.rounds), tokens=len(tokens), target=target)
    if shutil.which("llama-lookup"):
        texts = [llm.model.tokenizer.decode(ids, keep_control=True) for ids in prompts]
        for name, drafts in ("with lookup decoding", 8), ("without", 0):
            rate = statistics.harmonic_mean(_lookup_rate(setting, text, drafts) for text in texts)
            yield Row(f"{job}: llama.cpp {name}", figure=rate, unit="tokens/s")


def _history(llm: Served, setting: Setting) -> Row:
    history = [{"role": "user", "content": _passage(llm, setting, HISTORY)}]
    history.append({"role": "assistant", "content": llm.generate(history, 16, cached=True).text})
    turns = iter(range(1, 1 << 30))

    def first_token(cached: bool) -> None:
        question = {"role": "user", "content": f"{next(turns)}. What is its main point, in short?"}
        llm.generate([*history, question], 1, cached)

    contenders = {OURS: partial(first_token, True), "cold": partial(first_token, False)}
    job = f"first token after a cached history of {HISTORY:,}"
    return Row(job, race(contenders, setting.rounds), target="10x")


def _schema(llm: Served, setting: Setting) -> Row:
    ids = _chat(llm, f"Describe a novel about {setting.generator.choice(SUBJECTS)}, in JSON.")
    bound = partial(llm.generate, ids, REPLY, cached=True, schema=SCHEMA, ignore_eos=False)
    tokens = len(bound().tokens)
    contenders = {OURS: bound, "no schema": partial(llm.generate, ids, tokens, cached=True)}
    seconds = race(contenders, setting.rounds)
    return Row("a reply under a JSON schema", seconds, tokens=tokens, target="0.9x")


def run(setting: Setting) -> Iterator[Row]:
    path = model_file("SmolLM2-360M", "Q8_0")
    with cpu_backend(setting.threads) as backend, served(LanguageModel(backend, path)) as llm:
        passages = [_passage(llm, setting, PASSAGE) for _ in range(TEXTS)]
        copying = [_chat(llm, f"Repeat this text word for word.\n\n{text}") for text in passages]
        yield from _speculation(llm, setting, "a reply that copies its prompt", copying, "2.5x")
        subjects = setting.generator.choice(SUBJECTS, TEXTS, replace=False)
        stories = [_chat(llm, f"Write a long story about {subject}.") for subject in subjects]
        yield from _speculation(llm, setting, "an open-ended reply", stories, "0.97x")
        yield _history(llm, setting)
        yield _schema(llm, setting)

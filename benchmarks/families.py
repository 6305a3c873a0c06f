"""Each dense family beside a Llama of the same size, with random weights."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, Setting, race
from benchmarks.peers import cpu_backend, served
from treadle.models import LanguageModel
from treadle_testkit import write_checkpoint

LAYERS, WIDTH, HEADS, INNER, VOCABULARY, CONTEXT, STEPS = 12, 768, 12, 2048, 32000, 1024, 64

_LLAMA = {
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "head_dim": WIDTH // HEADS,
    "max_position_embeddings": CONTEXT,
}
_SETTINGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3", "granite"), _LLAMA),
    "gemma3_text": _LLAMA | {"sliding_window": 512},
    # Two matrices in place of three, with as many weights.
    "gpt2": {
        "n_layer": LAYERS,
        "n_embd": WIDTH,
        "n_inner": INNER * 3 // 2,
        "n_head": HEADS,
        "n_positions": CONTEXT,
    },
}


def run(setting: Setting) -> Iterator[Row]:
    length = int(setting.generator.integers(400, 513))
    ids = setting.generator.integers(4, 260, length).tolist()
    with cpu_backend(setting.threads) as backend, ExitStack() as stack:
        models = {}
        for family, settings in _SETTINGS.items():
            with tempfile.TemporaryDirectory() as folder:
                write_checkpoint(Path(folder), family, vocab_size=VOCABULARY, **settings)
                model = LanguageModel(backend, folder, quantize="q8_0", slots=1)
                models[family] = stack.enter_context(served(model))
        for job, work in (f"prompt of {length}", (ids, 1)), ("decode", (ids[:1], STEPS)):
            contenders = {family: partial(llm.generate, *work) for family, llm in models.items()}
            seconds = race(contenders, setting.rounds)
            llama = seconds.pop("llama")
            for family, taken in seconds.items():
                name = f"{family}, {job}: time over Llama's"
                yield Row(name, figure=taken / llama, unit="x", target="at most 1.15x")

"""OpenVINO GenAI, on models that `optimum-cli` exports on first use."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.models import FOLDER, model_folder
from benchmarks.openvino_peer import cpu_settings, openvino

_FORMATS = {
    8: ["--weight-format", "int8"],
    # Groups of 64 are the largest that divide SmolLM2's rows.
    4: ["--weight-format", "int4", "--sym", "--ratio", "1.0", "--group-size", "64"],
}
_first_tokens = count(100)


def exported(name: str, bits: int) -> Path:
    """`optimum-cli` pins other packages, so it may be in another venv, that `OPTIMUM_CLI` names."""
    path = FOLDER / f"{name}-openvino-int{bits}"
    if not path.exists():
        command = shutil.which(os.environ.get("OPTIMUM_CLI", "optimum-cli"))
        if command is None:
            raise RuntimeError("Install optimum-intel, and set OPTIMUM_CLI to its optimum-cli")
        if any(Path(command).parents[1].glob("lib/*/site-packages/openvino_telemetry")):
            raise RuntimeError(f"{command} would report its use. Uninstall openvino-telemetry")
        draft = path.with_suffix(".part")
        source = ["--model", str(model_folder(name)), "--task", "text-generation-with-past"]
        subprocess.run([command, "export", "openvino", *source, *_FORMATS[bits], draft], check=True)
        draft.replace(path)
    return path


class GenAI:
    """One of its two pipelines. Only the `paged` one can reuse a prompt."""

    def __init__(self, path: Path, threads: int, paged: bool) -> None:
        self._tensor = openvino().Tensor
        import openvino_genai

        self._settings = openvino_genai.GenerationConfig
        backend = {"ATTENTION_BACKEND": "PA" if paged else "SDPA"}
        self._pipeline = openvino_genai.LLMPipeline(
            str(path), "CPU", **cpu_settings(threads), **backend
        )

    def generate(self, ids: Sequence[int], tokens: int, cached: bool = False) -> list[int]:
        """Unless `cached`, the first token is replaced by a new one, so that nothing is reused."""
        prompt = np.array([ids if cached else [next(_first_tokens), *ids[1:]]], np.int64)
        settings = self._settings(max_new_tokens=tokens, ignore_eos=True)
        reply: list[int] = self._pipeline.generate(self._tensor(prompt), settings).tokens[0]
        if len(reply) != tokens:
            raise AssertionError(f"OpenVINO GenAI gave {len(reply)} tokens, not {tokens}")
        return reply


def logits(path: Path, threads: int, texts: Sequence[Sequence[int]]) -> list[NDArray[np.float32]]:
    """For every token of each text, from the model that the pipelines run."""
    model = (
        openvino().Core().compile_model(path / "openvino_model.xml", "CPU", cpu_settings(threads))
    )
    results = []
    for text in texts:
        ids: Any = np.array([text], np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(text))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        results.append(model.create_infer_request().infer(inputs)["logits"][0])
    return results

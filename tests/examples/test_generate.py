"""The example on the real model, which the first run downloads (270 MB)."""

import json
import subprocess
import sys
from pathlib import Path

import anyio
import numpy as np
import pytest
from safetensors.numpy import save_file

import treadle
from generate import default_quantization
from hub import DEFAULT_MODEL, locate
from llama import Config, Conversation, Llama
from vocabulary import Vocabulary

RECORDED = json.loads(Path(__file__).with_name("transformers.json").read_bytes())
GENERATE = Path(__file__).parents[2] / "examples/generate.py"


def generate(*args):
    command = sys.executable, GENERATE, *args, "--backend", "cpu"
    return subprocess.run(command, capture_output=True, encoding="utf-8")


@pytest.mark.exhaustive
def test_greedy_tokens_match_transformers_in_float32():
    async def main():
        async with treadle.registry.create("cpu") as backend:
            folder = locate(DEFAULT_MODEL)
            model, vocabulary = await Llama.load(backend, folder), Vocabulary.from_folder(folder)
            for case in RECORDED:
                ids = vocabulary.encode_chat([{"role": "user", "content": case["prompt"]}])
                assert ids == case["ids"]
                conversation = Conversation(model, len(ids) + 63)
                await conversation.prepare()
                assert [token async for token in conversation.stream(ids)] == case["greedy"]

    anyio.run(main)


@pytest.mark.exhaustive
def test_the_command_prints_only_the_answer_on_stdout():
    done = generate("What is the capital of France?", "--max-tokens", "7")
    assert done.stdout == "The capital of France is Paris.\n"
    assert "tokens/s" in done.stderr


@pytest.mark.exhaustive
def test_a_vocabulary_from_gguf_metadata_splits_text_as_the_original_does():
    folder = locate(DEFAULT_MODEL)
    source, original = (
        json.loads((folder / "tokenizer.json").read_bytes()),
        Vocabulary.from_folder(folder),
    )
    tokens = sorted(source["model"]["vocab"], key=source["model"]["vocab"].get)
    controls = {token["content"] for token in source["added_tokens"]}
    fields = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "merges": source["model"]["merges"],
    }
    fields |= {"token_type": [3 if token in controls else 1 for token in tokens], "eos_token_id": 2}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    rebuilt = Vocabulary.from_gguf(metadata | {"tokenizer.chat_template": original.template})
    for case in RECORDED:
        assert rebuilt.encode_chat([{"role": "user", "content": case["prompt"]}]) == case["ids"]
    text = "It's  2,024:\r\n\tnaïve 日本語 🧵   x"
    assert rebuilt.encode(text) == original.encode(text)
    assert rebuilt.tokenizer.decode(rebuilt.encode(text)) == text


def test_a_missing_model_is_one_clear_line(tmp_path):
    done = generate("Hi", "--model", tmp_path / "absent.gguf")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: ")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(("name", "expected"), [("m.gguf", "none"), ("m.safetensors", "q8_0")])
def test_a_file_and_its_folder_are_quantized_alike(tmp_path, name, expected):
    (tmp_path / name).touch()
    assert default_quantization(tmp_path) == default_quantization(tmp_path / name) == expected


@pytest.mark.exhaustive
def test_a_safetensors_file_is_read_with_the_files_beside_it():
    model = locate(DEFAULT_MODEL) / "model.safetensors"
    done = generate("What is the capital of France?", "--max-tokens", "7", "--model", model)
    assert done.stdout == "The capital of France is Paris.\n"


def test_an_incomplete_model_is_told_what_it_lacks(mock_backend, tmp_path):
    save_file({"w": np.ones(1, np.float32)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ValueError, match="lack 'num_attention_heads'"):
        anyio.run(Llama.load, mock_backend, tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("template", "text", "message"),
    [("{% if %}", "a", "template failed"), ("{{ messages[0].content }}", "\udcff", "not UTF-8")],
)
def test_a_prompt_that_cannot_be_encoded_is_a_value_error(template, text, message):
    fields = {"model": "gpt2", "tokens": list(map(chr, range(33, 324))), "merges": []}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    vocabulary = Vocabulary.from_gguf(metadata | {"tokenizer.chat_template": template})
    with pytest.raises(ValueError, match=message):
        vocabulary.encode_chat([{"role": "user", "content": text}])


def test_llama3_scaling_stretches_only_slow_rotations():
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 8192
    settings = {
        "model_type": "llama",
        "hidden_size": 128,
        "num_attention_heads": 1,
        "rope_theta": 5e5,
    }
    settings |= {"num_hidden_layers": 1, "max_position_embeddings": 1, "rms_norm_eps": 0}
    stretch = Config.from_hugging_face(settings | {"rope_scaling": scaling}).stretch
    wavelength = 2 * np.pi * 5e5 ** (62 / 128)
    blend = (8192 / wavelength - 1) / 3
    assert stretch[[0, 31, 63]] == pytest.approx([1, 1 / ((1 - blend) / 8 + blend), 8])
    with pytest.raises(ValueError, match="yarn"):
        Config.from_hugging_face(settings | {"rope_scaling": {"rope_type": "yarn"}})

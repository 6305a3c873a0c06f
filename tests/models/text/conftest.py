"""Small vocabularies, written as the files that checkpoints hold."""

import json
from itertools import count

import gguf
import pytest
from tokenizers import pre_tokenizers

from treadle.models import Tokenizer
from treadle.models.source import locate


@pytest.fixture
def from_gguf(tmp_path):
    """Takes the keys under `tokenizer.ggml.`, and others as `metadata`."""
    numbers = count()

    def read(metadata=(), **fields):
        path = tmp_path / f"{next(numbers)}.gguf"
        writer = gguf.GGUFWriter(path, "llama")
        keys = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
        for key, value in (keys | dict(metadata)).items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return Tokenizer.read(locate(path))

    return read


@pytest.fixture
def from_folder(tmp_path):
    """Takes each file's text, or the value to save as JSON."""
    numbers = count()

    def read(files, **saving):
        folder = tmp_path / f"folder{next(numbers)}"
        folder.mkdir()
        for name, content in files.items():
            text = content if isinstance(content, str) else json.dumps(content, indent=1)
            (folder / name).write_text(text, **{"encoding": "utf-8"} | saving)
        return Tokenizer.read(locate(folder))

    return read


@pytest.fixture
def byte_letters():
    """GPT-2's letter for each byte, in the order of the bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]


@pytest.fixture
def of_bytes(from_gguf, byte_letters):
    """Each byte is its own id. The control tokens follow from 256, and then the added ones."""

    def read(template="", controls=("<|start|>", "<|end|>"), added=(), **fields):
        return from_gguf(
            {"tokenizer.chat_template": template} if template else {},
            model="gpt2",
            pre="gpt-2",
            tokens=[*byte_letters, *controls, *added, "ĀĀ"],
            token_type=[1] * 256 + [3] * len(controls) + [4] * len(added) + [1],
            merges=["Ā Ā"],
            **{"eos_token_id": 257} | fields,
        )

    return read

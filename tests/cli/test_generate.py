"""`treadle generate`. The tests of the real model download it at their first run (270 MB)."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import treadle
from treadle.cli import main
from treadle.cli.model_options import DEFAULT_MODEL
from treadle.models import LanguageModel, Tokenizer, locate
from treadle_testkit import write_checkpoint

RECORDED = json.loads(Path(__file__).with_name("transformers.json").read_bytes())


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path)


@pytest.fixture
def generate(mock_cuda, folder, capsys):
    """Runs the command on a mock GPU whose model says `reply`, and gives what it printed."""

    def run(reply, *flags):
        ids = Tokenizer.read(locate(folder)).encode(reply)
        # By place in the reply, and not by call, since entering a model draws too.
        mock_cuda.script.computes(
            "sample", lambda positions, **_: np.take(ids or [0], positions, mode="clip")
        )
        main(["generate", "Hi", "--model", str(folder), "--backend", "cuda", *flags])
        return capsys.readouterr()

    return run


def test_only_the_answer_goes_to_stdout(generate):
    printed = generate("Grüße</s>")
    assert printed.out == "Grüße\n"
    assert "tokens/s" in printed.err


def test_a_reply_cannot_steer_a_terminal(generate, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert generate("a\x1b[2J\tb\n</s>").out == "a\\x1b[2J\tb\n\n"


def test_what_the_outputs_encoding_lacks_is_escaped(generate, monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\n")
    monkeypatch.setattr(sys, "stdout", output)
    generate("é日</s>")
    assert output.buffer.getvalue() == b"\xe9\\u65e5\n"


def test_a_reply_ends_at_max_tokens(generate):
    assert generate("abcdef", "--max-tokens", "3").out == "abc\n"


def test_a_model_with_no_template_continues_the_text(generate, folder, mock_cuda):
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    assert "no chat template" in generate("!</s>").err
    assert mock_cuda.calls.find("embedding")[-2].shapes[1] == (len("Hi"),)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "absent.gguf"], "not a file, a folder or a Hub name"),
        (["--temperature", "nan"], "temperature"),
        (["--memory-limit", "4KiB"], "the limit is"),
    ],
)
def test_an_error_is_one_line(generate, flags, cause):
    with pytest.raises(SystemExit, match=rf"^treadle: .*{cause}") as stop:
        generate("", *flags)
    assert stop.value.code.isprintable()


@pytest.mark.parametrize("package", ["tokenizers", "jinja2"])
def test_a_missing_extra_is_one_line_with_its_cure(folder, package):
    program = f"import sys; sys.modules[{package!r}] = None; import treadle.__main__"
    command = [sys.executable, "-c", program, "generate", "Hi", "--model", folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert package in done.stderr
    assert "extra 'models'" in done.stderr


@pytest.mark.integration
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_greedy_tokens_match_transformers_in_float32(anyio_backend):
    async with treadle.registry.create("cpu") as cpu, LanguageModel(cpu, DEFAULT_MODEL) as llm:
        for case in RECORDED:
            messages = [{"role": "user", "content": case["prompt"]}]
            assert llm.tokenizer.encode_chat(messages) == case["ids"]
            reply = await llm.generate(messages, max_tokens=64, ignore_eos=True)
            assert reply.tokens == case["greedy"]

"""What a language model's steps ask of the GPU: how many kernels, which, and how many waits."""

from contextlib import asynccontextmanager

import numpy as np
import pytest
from tokenizers import Tokenizer

from cuda.stand_in import interpreter
from treadle.cuda import CudaBackend
from treadle.cuda.driver import Driver
from treadle.models import LanguageModel
from treadle.models.generation.runner import Runner
from treadle_testkit import write_checkpoint

pytestmark = pytest.mark.anyio

H100_PROCESSORS = 132
NARROW = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128, "num_attention_heads": 4}
"""With one key head, these plan the kernels that an 8B Llama does, in the same order."""


@pytest.fixture
def machine(install):
    return install(processors=H100_PROCESSORS)


@pytest.fixture
def ran():
    """The variants that `unrun_model` was asked to run."""
    return []


@pytest.fixture
def unrun_model(machine, monkeypatch, ran):
    """Opens a model whose kernels are only listed, since interpreting them would take minutes."""

    @asynccontextmanager
    async def open_model(folder, **options):
        async with CudaBackend() as backend:
            monkeypatch.setattr(interpreter, "run", lambda variant, *_: ran.append(variant))
            download = backend.engine.download
            monkeypatch.setattr(backend.engine, "download", lambda x: np.ones_like(download(x)))
            async with LanguageModel(
                backend, folder, warm=False, speculate=False, **options
            ) as llm:
                yield llm

    return open_model


@pytest.fixture
def per_step(monkeypatch):
    """Given a list that grows, gives a list of what each step will add to it."""

    def watch(log):
        steps, draw = [], Runner.draw

        def logged(*args, **named):
            before = len(log)
            result = draw(*args, **named)
            steps.append(log[before:])
            return result

        monkeypatch.setattr(Runner, "draw", logged)
        return steps

    return watch


def with_vocabulary(folder, size):
    """Steps draw only from the tokenizer's ids, so it must have that many too."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([f"<{at}>" for at in range(tokenizer.get_vocab_size(), size)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(("quantize", "dtype"), [("q4_k", None), (None, "bfloat16")])
async def test_a_decoding_step_of_32_layers_is_at_most_300_kernels(
    unrun_model, ran, per_step, tmp_path, quantize, dtype
):
    sizes = {"num_hidden_layers": 32, "num_key_value_heads": 1, "vocab_size": 8192, **NARROW}
    folder = with_vocabulary(write_checkpoint(tmp_path, **sizes), sizes["vocab_size"])
    steps = per_step(ran)
    async with unrun_model(folder, quantize=quantize, dtype=dtype) as llm:
        await llm.generate([5], max_tokens=2, temperature=0.8, top_p=0.9, ignore_eos=True)
    names = [variant.kernel.__name__ for variant in steps[-1]]
    # Like a real model's, this step splits its attention and its vocabulary.
    assert (names.count("merge_parts"), names.count("gather_parts")) == (32, 1)
    assert "round_activations" not in names
    assert len(names) <= 300


@pytest.mark.parametrize(
    ("family", "options", "operand"),
    [
        ("llama", {"quantize": "q4_0"}, "bf16"),
        ("llama", {"quantize": "int8", "dtype": "float16"}, "fp16"),
        ("llama", {"dtype": "bfloat16"}, "bf16"),
        ("llama", {"quantize": "q4_0", "dtype": "float32"}, "fp32"),
        ("gemma3_text", {"quantize": "q8_0"}, "bf16"),
    ],
)
async def test_the_tensor_cores_get_16_bit_operands_unless_float32_is_asked_for(
    unrun_model, ran, tmp_path, family, options, operand
):
    async with unrun_model(write_checkpoint(tmp_path, family), **options) as llm:
        await llm.generate(list(range(4, 44)), max_tokens=2, ignore_eos=True)
    arguments = [dict(zip(each.kernel.arg_names, each.arguments, strict=True)) for each in ran]
    found = {
        (variant.kernel.__name__, str(named["OPERAND"].value))
        for variant, named in zip(ran, arguments, strict=True)
        if "OPERAND" in named
    }
    assert found == {("tiled_product", operand), ("paged_flash_attention", operand)}


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 1), ({"logprobs": 2, "repetition_penalty": 1.1, "frequency_penalty": 0.5}, 2)],
)
async def test_a_step_waits_for_the_device_only_to_read_its_results(
    unrun_model, per_step, monkeypatch, tmp_path, options, most
):
    waits, wait = [], Driver.wait
    monkeypatch.setattr(Driver, "wait", lambda *args: waits.append(wait(*args)))
    steps = per_step(waits)
    folder = write_checkpoint(tmp_path, num_hidden_layers=8, max_position_embeddings=1024)
    async with unrun_model(folder, quantize="q4_0") as llm:
        # A whole chunk is a graph, and the rest of this prompt runs eagerly.
        await llm.generate([5] * (512 + 150), max_tokens=3, ignore_eos=True, **options)
    assert len(steps) == 4
    assert max(map(len, steps)) == most

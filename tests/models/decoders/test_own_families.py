"""What a family that is not built in relies on. `test_families.py` checks the logits of three."""

import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from models.decoders.cases import CASES, IDS, Case
from treadle import InvalidArgumentError
from treadle.models import (
    Checkpoint,
    Decoder,
    Family,
    LanguageModel,
    ModelError,
    family,
    locate,
    read_checkpoint,
)
from treadle.models.families import llama

REGISTERS = """
from treadle.models import Family, register
from treadle.models.families import llama

register(Family("plugged", llama.LlamaSettings, llama.Llama))
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


def test_an_undeclared_key_is_refused_unless_the_family_ignores_it(tmp_path):
    usual = {"is_decoder": False, "hidden_dropout": 0.1, "transformers_version": "5"}
    read_checkpoint(Case("gpt_neox", {}, usual).write(tmp_path), Decoder)
    Case("gpt_neox", {}, usual | {"alibi": True, "output_bias": True}).write(tmp_path)
    with pytest.raises(ModelError, match="NeoXSettings does not declare keys 'alibi', 'output_b"):
        read_checkpoint(tmp_path, Decoder)


def test_a_network_must_be_a_class():
    with pytest.raises(InvalidArgumentError, match="subclass of Decoder"):
        Family("odd", llama.LlamaSettings, lambda *given: llama.Llama(*given))


@pytest.mark.anyio
async def test_a_parallel_block_generates_the_likeliest_tokens(mock_backend, tmp_path):
    """Generating drops the prompt's other tokens within the last block, and `logits` does not."""
    async with LanguageModel(mock_backend, CASES["gpt_neox"].write(tmp_path), warm=False) as llm:
        tokens = list((await llm.generate(IDS, max_tokens=3, ignore_eos=True)).tokens)
        logits = await llm.logits(IDS + tokens[:-1])
    assert tokens == logits[-3:].argmax(axis=1).tolist()


@pytest.mark.anyio
async def test_weights_that_ask_for_one_name_keep_their_own_values(mock_backend, tmp_path):
    class Network(Decoder):
        def __init__(self, tensors):
            super().__init__(tensors)
            self.asked = [tensors.take("w", (1,), offset=offset) for offset in (0, 10, 0)]
            self.asked += [tensors.derive("w", lambda n=n: np.float32([n])) for n in (2, 3)]

    save_file({"w": np.float32([1])}, tmp_path / "model.safetensors")
    async with Checkpoint(locate(tmp_path), Network, config={}).loaded(mock_backend) as network:
        assert [each.value.to_numpy()[0] for each in network.asked] == [1, 11, 1, 2, 3]


class TestEntryPoints:
    @pytest.fixture
    def install(self, tmp_path, monkeypatch):
        """Put a package on the path that claims the family "plugged"."""
        monkeypatch.setattr(family, "_FAMILIES", dict(family._FAMILIES))

        def install(name, code):
            (tmp_path / f"{name}.py").write_text(code)
            info = tmp_path / f"{name}-1.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
            (info / "entry_points.txt").write_text(f"[treadle.families]\nplugged = {name}")
            monkeypatch.syspath_prepend(tmp_path)

        yield install
        sys.modules.pop("plugin", None)

    @pytest.fixture
    def folder(self, tmp_path):
        return Case("llama", {}, {"model_type": "plugged"}).write(tmp_path / "model")

    def test_a_family_is_imported_when_a_checkpoint_names_it(self, install, folder):
        install("plugin", REGISTERS)
        with pytest.raises(ModelError, match="'other' is not a known family"):
            family.find_family("other", "test")
        assert "plugin" not in sys.modules
        assert isinstance(read_checkpoint(folder, Decoder).network, llama.Llama)

    @pytest.mark.parametrize(
        ("code", "message"),
        [("1 / 0", "plugin failed: ZeroDivisionError"), ("", "plugin did not register 'plugged'")],
    )
    def test_a_broken_package_is_named(self, install, folder, code, message):
        install("plugin", code)
        with pytest.raises(ModelError, match=message):
            read_checkpoint(folder, Decoder)

    def test_a_family_that_two_packages_claim_is_refused(self, install, folder):
        install("plugin", REGISTERS)
        install("rival", REGISTERS)
        with pytest.raises(ModelError, match="plugin and rival each claim"):
            read_checkpoint(folder, Decoder)

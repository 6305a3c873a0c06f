"""The options that a checkpoint recommends."""

import json

import pytest

from treadle.models import LanguageModel, ModelError, requirements
from treadle_testkit import write_checkpoint

pytestmark = pytest.mark.asyncio


def recommending(folder, **config):
    (write_checkpoint(folder) / "generation_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("name", "recommended", "neutral"),
    [("repetition_penalty", 5.0, 1), ("top_k", 2, 0), ("top_p", 0.1, 1), ("min_p", 0.8, 0)],
)
async def test_it_holds_unless_the_request_has_its_own(
    mock_backend, tmp_path, name, recommended, neutral
):
    async def tokens(folder, *requests):
        shared = {"max_tokens": 12, "temperature": 0.7, "seed": 1, "ignore_eos": True}
        prompt = range(4, 200)
        async with LanguageModel(mock_backend, folder, warm=False) as llm:
            return [(await llm.generate(prompt, **shared, **each)).tokens for each in requests]

    asked, plain = await tokens(write_checkpoint(tmp_path / "plain"), {name: recommended}, {})
    assert asked != plain
    folder = recommending(tmp_path / "own", **{name: recommended})
    assert await tokens(folder, {}, {name: None}, {name: neutral}) == [asked, asked, plain]


@pytest.mark.parametrize(
    ("name", "value"),
    [("suppress_tokens", [5]), ("no_repeat_ngram_size", 3), ("typical_p", 0.9), ("top_p", 7)],
)
async def test_a_rule_that_is_not_implemented_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(ModelError, match=rf"generation_config\.json: cannot run {name}"):
        await requirements(recommending(tmp_path, **{name: value}))


async def test_a_file_that_spells_out_transformers_defaults_is_accepted(tmp_path):
    neutral = {"typical_p": 1.0, "epsilon_cutoff": 0.0, "min_length": 0, "no_repeat_ngram_size": 0}
    unset = {"bad_words_ids": None, "suppress_tokens": [], "do_sample": True, "max_length": 20}
    assert (await requirements(recommending(tmp_path, **neutral, **unset))).memory

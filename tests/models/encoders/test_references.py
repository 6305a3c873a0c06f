"""An encoder gives what its own libraries give, or is refused by name."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import treadle
from models.encoders import cases
from models.encoders.cases import (
    BASES,
    CASES,
    CLASS_NAMES,
    MODEL_FILE,
    PREFIXES,
    TRANSFORMER_FILE,
    WIDTH,
    Case,
    classifier,
    dense,
    edit_tensors,
    modules,
    pooled,
    put,
)
from treadle import UnsupportedError
from treadle.models import Encoder, ModelError, requirements

pytestmark = pytest.mark.anyio

REFERENCES = json.loads(Path(__file__).with_name("references.json").read_text())


@pytest.fixture
def anyio_backend():
    return "asyncio"


def assert_rows_match(got, expected, share=1e-4):
    assert (got.dtype, got.shape) == (np.float32, np.shape(expected))
    errors = np.linalg.norm(got - expected, axis=1)
    assert (errors <= share * np.linalg.norm(expected, axis=1)).all()


async def assert_follows(backend, source, name):
    case, expected = CASES[name], REFERENCES[name]
    async with Encoder(backend, source, warm=False) as encoder:
        got = await getattr(encoder, case.task)(case.items, truncate=True, **case.arguments)
        assert_rows_match(got, expected[case.task])
        if case.task == "score":
            assert_rows_match(encoder.activate(got), expected["activated"])
        assert got.shape[1] == (len(encoder.labels) if case.task == "score" else encoder.dimensions)


async def assert_refused(source, named):
    """From the headers, before anything is loaded."""
    with pytest.raises(ModelError, match=re.escape(named)):
        await requirements(source)


@pytest.mark.parametrize("name", CASES)
async def test_each_setting_is_followed(host_backend, tmp_path, name):
    await assert_follows(host_backend, CASES[name].write(tmp_path), name)


@pytest.mark.integration
@pytest.mark.parametrize("name", cases.REAL)
async def test_real_weights_match_sentence_transformers(name):
    task, items = cases.REAL[name]
    async with treadle.registry.create("cpu") as backend, Encoder(backend, name) as encoder:
        got = await getattr(encoder, task)(items, truncate=True)
    assert_rows_match(got, REFERENCES[name][task])


def _unrunnable_settings():
    for family in BASES:
        is_distilled = family == "distilbert"
        yield family, "activation" if is_distilled else "hidden_act", "mish"
        yield family, "n_heads" if is_distilled else "num_attention_heads", 3
        yield family, "n_layers" if is_distilled else "num_hidden_layers", 10**9
        yield family, "is_causal", True
        yield family, "id2label", {"0": "a", "1": "b", "5": "c"}
        yield family, "quantization_config", {"quant_method": "gptq"}
    for family in "bert", "roberta", "xlm-roberta":
        yield family, "position_embedding_type", "relative_key"
        yield family, "is_decoder", True
        yield family, "add_cross_attention", True
    yield "roberta", "pad_token_id", None
    yield "mpnet", "relative_attention_num_buckets", 16
    yield "distilbert", "num_attention_heads", 4


@pytest.mark.parametrize(("family", "key", "value"), list(_unrunnable_settings()), ids=str)
async def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, family, key, value):
    put(classifier(family).write(tmp_path) / "config.json", {key: value})
    await assert_refused(tmp_path, key)


@pytest.mark.parametrize("family", BASES)
class TestTensors:
    async def test_a_size_that_the_tensors_contradict_is_refused(self, tmp_path, family):
        config = classifier(family).write(tmp_path) / "config.json"
        original = json.loads(config.read_text())
        sizes = [key for key in BASES[family] if re.search("size|dim|layers|max_|buckets", key)]
        for key in sizes:
            for change in -2 if original[key] > 2 else -1, 2:
                put(config, original | {key: original[key] + change})
                await assert_refused(tmp_path, "tensor")

    async def test_each_missing_one_is_refused_by_name(self, tmp_path, family):
        whole = {}
        edit_tensors(classifier(family).write(tmp_path), lambda found: whole.update(found) or found)
        for name in whole:
            others = {other: tensor for other, tensor in whole.items() if other != name}
            edit_tensors(tmp_path, lambda _, others=others: others)
            await assert_refused(tmp_path, repr(name))

    @pytest.mark.parametrize(
        "name",
        [
            "encoder.layer.0.attention.self.distance_embedding.weight",
            "encoder.layer.0.attention.self.query.lora_A.weight",
            "embeddings.task_type_embeddings.weight",
            "classifier.second.weight",
            "linear.weight",
        ],
    )
    async def test_an_unknown_one_is_refused_by_name(self, tmp_path, family, name):
        extra = {name: np.ones((2, WIDTH), np.float32)}
        edit_tensors(classifier(family).write(tmp_path), lambda tensors: tensors | extra)
        await assert_refused(tmp_path, repr(name))

    async def test_a_prefix_and_old_names_change_nothing(self, host_backend, tmp_path, family):
        def as_published(name):
            name = name.replace("LayerNorm.weight", "LayerNorm.gamma")
            name = name.replace("LayerNorm.bias", "LayerNorm.beta")
            return name if "classifier" in name else f"{PREFIXES[family]}.{name}"

        classifier(family).write(tmp_path)
        edit_tensors(tmp_path, lambda found: {as_published(name): found[name] for name in found})
        await assert_follows(host_backend, tmp_path, f"{family}, classifier")

    async def test_known_leftovers_change_nothing(self, host_backend, tmp_path, family):
        heads = {
            "bert": ["bert.pooler.dense", "cls.predictions.decoder", "cls.seq_relationship"],
            "distilbert": ["vocab_transform", "vocab_layer_norm", "vocab_projector"],
        }.get(family, ["pooler.dense", "lm_head.dense", "lm_head.layer_norm"])
        extra = {f"{head}.weight": np.ones((2, WIDTH), np.float32) for head in heads}
        extra[f"{PREFIXES[family]}.embeddings.position_ids"] = np.arange(160)[None]
        edit_tensors(Case(family).write(tmp_path), lambda tensors: tensors | extra)
        await assert_follows(host_backend, tmp_path, family)

    @pytest.mark.parametrize("head", ["TokenClassification", "QuestionAnswering", "MultipleChoice"])
    async def test_another_head_never_passes_as_a_sequence_classifier(
        self, host_backend, tmp_path, family, head
    ):
        architecture = f"{CLASS_NAMES[family]}For{head}"
        put(classifier(family).write(tmp_path) / "config.json", {"architectures": [architecture]})
        async with Encoder(host_backend, tmp_path, warm=False) as encoder:
            assert (encoder.can_score, encoder.labels) == (False, ())
            with pytest.raises(UnsupportedError, match=architecture):
                await encoder.score(["text"])
            vectors = await encoder.embed(cases.TEXTS, truncate=True)
        assert_rows_match(vectors, REFERENCES[family]["embed"])


async def test_an_embedding_model_needs_no_head_that_its_config_once_had(host_backend, tmp_path):
    stale = {"architectures": ["BertForSequenceClassification"]}
    put(CASES["normalized"].write(tmp_path) / "config.json", stale)
    await assert_follows(host_backend, tmp_path, "normalized")


async def test_files_saved_on_windows_give_the_same_result(host_backend, tmp_path):
    for path in CASES["every module"].write(tmp_path).rglob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=1)
        path.write_text(text, "utf-8-sig", newline="\r\n")
    await assert_follows(host_backend, tmp_path, "every module")


def _with_module(kind):
    entry = {"name": "2", "path": "2", "type": kind}
    return pooled(files={"modules.json": [*modules("Transformer", "Pooling"), entry]})


def _with_transformer_file(**settings):
    return pooled(files={TRANSFORMER_FILE: settings})


UNRUNNABLE = {
    "models.LSTM": _with_module("sentence_transformers.models.LSTM"),
    "models.Router": _with_module("sentence_transformers.models.Router"),
    "custom.Dense": _with_module("custom.Dense"),
    "Transformer, Normalize in": Case(files={"modules.json": modules("Transformer", "Normalize")}),
    "Pooling, Pooling in": pooled("Pooling"),
    "Transformer in": Case(files={"modules.json": modules("Transformer")}),
    "1_Pooling lacks config.json": Case(files={"modules.json": modules("Transformer", "Pooling")}),
    "2_Dense lacks config.json": pooled("Dense"),
    "pooling_mode.0 = 'median'": pooled(pooling_mode="median"),
    "pooling_mode = []": pooled(pooling_mode=[]),
    "pooling_mode_median_tokens": pooled(pooling_mode_median_tokens=True),
    "in_features is 8": pooled("Dense", files=dense(inputs=8)),
    "activation_function": pooled("Dense", files=dense(activation_function="custom.Tanh")),
    "module_input_name": pooled("Dense", files=dense(module_input_name="token_embeddings")),
    "linear.bias": pooled("Dense", files=dense()).adding(
        {"2_Dense/config.json": {"in_features": WIDTH, "out_features": 6, "bias": False}}
    ),
    "module_output_name = 'other'": pooled(
        "Normalize", files={"2_Normalize/config.json": {"module_output_name": "other"}}
    ),
    "SparseEncoder": pooled(files={MODEL_FILE: {"model_type": "SparseEncoder"}}),
    "saved as a CrossEncoder": pooled(files={MODEL_FILE: {"model_type": "CrossEncoder"}}),
    "default_prompt_name": pooled(files={MODEL_FILE: {"default_prompt_name": "absent"}}),
    "sbert_ce_default": classifier(sbert_ce_default_activation_function="custom.Sigmoid"),
    "fill-mask": _with_transformer_file(transformer_task="fill-mask"),
    "pooler_output": _with_transformer_file(
        modality_config={"text": {"method": "forward", "method_output_name": "pooler_output"}}
    ),
    "processing_kwargs": _with_transformer_file(processing_kwargs={"text": {"max_length": 5}}),
    "add_prefix_space": _with_transformer_file(tokenizer_args={"add_prefix_space": True}),
    "variant": _with_transformer_file(model_args={"variant": "other"}),
    "tokenizer_name_or_path": _with_transformer_file(tokenizer_name_or_path="other/model"),
    "max_position_embeddings": Case("roberta", {"max_position_embeddings": 4}),
}


@pytest.mark.parametrize("named", UNRUNNABLE)
async def test_what_sentence_transformers_files_ask_in_vain_is_refused_by_name(tmp_path, named):
    await assert_refused(UNRUNNABLE[named].write(tmp_path), named)


async def test_a_module_outside_the_models_folder_is_refused(tmp_path):
    entries = modules("Transformer", "Pooling")
    entries[1]["path"] = "../1_Pooling"
    put(pooled().write(tmp_path / "model") / "modules.json", entries)
    await assert_refused(tmp_path / "model", "../1_Pooling")

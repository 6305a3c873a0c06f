"""Each family follows transformers, or refuses by name. `record.py` made the references."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import treadle
from models.decoders.cases import (
    ABSENT,
    BASES,
    CASES,
    CHANGED,
    FULL,
    IDS,
    INERT,
    LINEAR,
    LLAMA3,
    OTHERS,
    REAL_MODELS,
    SAME,
    SLIDING,
    YARN,
    Case,
    longrope,
)
from models.decoders.running import (
    distance,
    error,
    logits_of,
    new_batch,
    new_caches,
    recorded,
    sketch,
)
from treadle import DataType, QuantType
from treadle.models import Decoder, LanguageModel, ModelError, read_checkpoint
from treadle.models.family import find_family
from treadle_testkit import MockBackend

TOLERANCE = 1e-4


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("case", [*BASES, *SAME, *OTHERS])
def test_logits_match_transformers(case, tmp_path):
    logits = logits_of(CASES[case].write(tmp_path), IDS[: CASES[case].length])
    assert error(logits, case) < TOLERANCE


def in_its_tier(case):
    """The families share the code that follows sizes, so the first tier checks it on a few."""
    is_resized = case.endswith("with its tensors")
    is_second = is_resized and CASES[case].family not in ("llama", "qwen3_moe", "gpt2")
    return pytest.param(case, marks=[pytest.mark.integration] if is_second else [])


@pytest.mark.parametrize("case", [in_its_tier(case) for case in CHANGED])
def test_a_changed_setting_is_followed_or_its_tensors_are_refused(case, tmp_path):
    folder, references = CASES[case].write(tmp_path), recorded()["logits"]
    if references[case] is None:  # transformers found tensors missing, unused or misshapen.
        with pytest.raises(ModelError, match=r"tensors? '[\w.]+\.(weight|bias)'"):
            read_checkpoint(folder, Decoder)
        return
    if not CASES[case].then.keys() & {"tie_word_embeddings", "n_positions"}:  # These need not show.
        assert distance(references[case], references[CASES[case].family]) > 5 * TOLERANCE
    assert error(logits_of(folder, IDS), case) < TOLERANCE


@pytest.mark.anyio
@pytest.mark.parametrize("case", ["olmo", "gpt_neox", "phi3", "gpt2", "gemma3: vision tensors"])
async def test_a_language_model_gives_the_same_logits(case, tmp_path):
    folder = CASES[case].write(tmp_path)
    async with MockBackend("cpu") as backend, LanguageModel(backend, folder, warm=False) as llm:
        assert error(await llm.logits(IDS), case) < TOLERANCE


@pytest.mark.parametrize("family", BASES)
def test_each_key_of_transformers_has_its_default_or_is_inert(family):
    settings = find_family(family, "test").settings
    ours = {field.alias or name: field.default for name, field in settings.model_fields.items()}
    for key, default in recorded()["defaults"][family].items():
        if key not in {*INERT, "text_config", "vision_config", "mm_tokens_per_image"}:
            assert ours[key] == default, key


@pytest.mark.parametrize("family", BASES)
def test_each_missing_or_extra_tensor_is_refused_by_name(family, tmp_path):
    weights = CASES[family].write(tmp_path) / "model.safetensors"
    tensors, extra = load_file(weights), np.ones(64, np.float32)
    one_of_each = {re.sub(r"\d+\.", "", name): name for name in sorted(tensors)}.values()
    added = {"lm_head.bias", "score.weight", "rope_freqs.weight"}
    for name in one_of_each:
        added |= {name.replace(".weight", end) for end in (".bias", ".lora_A.weight")}
    added.add(re.sub(r"\.\d+\.", ".9.", max(name for name in tensors if ".1." in name)))
    changes = [(name, {n: t for n, t in tensors.items() if n != name}) for name in one_of_each]
    changes += [(name, tensors | {name: extra}) for name in added - tensors.keys()]
    for name, changed in changes:
        save_file(changed, weights)
        with pytest.raises(ModelError) as refusal:
            read_checkpoint(tmp_path, Decoder)
        spellings = name, find_family(family, "test").rename(name)
        assert any(repr(each) in str(refusal.value) for each in spellings)


def test_an_untied_checkpoint_without_lm_head_is_refused(tmp_path):
    Case("llama", {"tie_word_embeddings": True}, {"tie_word_embeddings": False}).write(tmp_path)
    with pytest.raises(ModelError, match=r"'lm_head\.weight', which it lacks"):
        read_checkpoint(tmp_path, Decoder)


_FOR_ALL = [
    ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ({"architectures": ["Qwen2Model"]}, "Qwen2Model.*not a causal language model"),
    ({"is_causal": False}, "is_causal"),
    ({"per_layer_config": {"0": {"hidden_act": "relu"}}}, "per_layer_config"),
]
_TEXT = BASES["gemma3"]["text_config"]
_REFUSED = {
    "llama": [
        ({"model_type": "mamba"}, "'mamba' is not a known family"),
        ({"hidden_act": "xielu"}, "hidden_act = 'xielu'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"hidden_size": 10**15}, "hidden_size"),
        ({"hidden_size": 2**30, "head_dim": None}, "hidden_size"),
        ({"hidden_size": 66, "head_dim": None}, "hidden_size = 66 must be a multiple"),
        ({"head_dim": 10**9}, "head_dim"),
        ({"head_dim": 23}, "head_dim of 23"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads = 3"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0}, "partial_rotary_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_scaling": {"rope_type": "proportional"}}, "rope_scaling.*'proportional'"),
        ({"rope_scaling": {"rope_type": ["linear"]}}, "rope_type"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor is missing"),
        ({"rope_scaling": LINEAR | {"factor": 0}}, "factor = 0"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 9}}, "low_freq_factor"),
        ({"rope_scaling": longrope(5)}, "short_factor"),
    ],
    "mistral": [
        ({"sliding_window": 0}, "sliding_window"),
        ({"layer_types": [FULL]}, "layer_types has 1 entries"),
        ({"layer_types": [FULL, "linear_attention"]}, "linear_attention"),
    ],
    "mixtral": [
        ({"num_experts_per_tok": 6}, "num_experts_per_tok = 6"),
        ({"num_local_experts": 10**9}, "num_local_experts"),
        ({"num_experts": 4}, "num_experts and num_local_experts"),
    ],
    "qwen2": [
        ({"use_sliding_window": False, "layer_types": [FULL, SLIDING]}, "use_sliding_window"),
        ({"rope_scaling": ABSENT, "rope_parameters": {FULL: YARN}}, "full_attention"),
    ],
    "qwen3_moe": [
        ({"num_experts_per_tok": 6}, "num_experts_per_tok = 6"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
    ],
    "phi3": [
        ({"rope_scaling": LINEAR}, "'linear'"),
        ({"partial_rotary_factor": 0.5}, "short_factor"),
    ],
    "granite": [({"logits_scaling": 0}, "logits_scaling")],
    "gemma3_text": [
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"hidden_activation": "xielu"}, "hidden_activation"),
        ({"sliding_window": None}, "sliding_window"),
        ({"rope_parameters": LINEAR}, "rope_parameters"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type"),
        ({"rope_parameters": {SLIDING: longrope(12)}}, "longrope"),
    ],
    "gemma3": [
        ({"text_config": ABSENT}, "text_config is missing"),
        ({"text_config": _TEXT | {"final_logit_softcapping": 3.0}}, "final_logit_softcapping"),
        ({"text_config": _TEXT | {"num_key_value_heads": 3}}, "text_config: .*num_key_value_heads"),
    ],
    "gpt2": [
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"n_head": 5}, "multiple of n_head = 5"),
        ({"n_layer": 10**9}, "n_layer"),
        ({"hidden_size": 32}, "hidden_size and n_embd"),
    ],
}


@pytest.mark.parametrize("family", BASES)
def test_a_setting_that_cannot_be_run_is_refused_by_name_without_the_weights(family, tmp_path):
    for change, message in _FOR_ALL + _REFUSED.get(family, []):
        Case(family, BASES[family], change).write(tmp_path)
        (tmp_path / "model.safetensors").write_bytes(b"")
        with pytest.raises(ModelError, match=rf"config\.json: .*{message}"):
            read_checkpoint(tmp_path, Decoder)


def test_longrope_follows_the_length_of_each_sequence_in_a_batch(tmp_path):
    folder = CASES["phi3"].write(tmp_path)
    logits = logits_of(folder, IDS[:32], IDS)
    assert error(logits[:32], "phi3: within the original context") < TOLERANCE
    assert error(logits[32:], "phi3") < TOLERANCE
    assert read_checkpoint(folder, Decoder).network.sizes.rescaled_after == 32


def test_yarn_lengthens_a_context_that_the_config_leaves_short(tmp_path):
    Case("qwen2", {"max_position_embeddings": 32, "rope_scaling": YARN}).write(tmp_path)
    assert read_checkpoint(tmp_path, Decoder).network.sizes.context == 4 * 32


@pytest.mark.anyio
@pytest.mark.parametrize("family", BASES)
async def test_a_graph_on_the_cpu_matches_transformers_in_chunks(family, tmp_path):
    checkpoint = read_checkpoint(CASES[family].write(tmp_path), Decoder)
    backend = treadle.registry.create("cpu")
    async with backend, checkpoint.loaded(backend, progress=False) as model:
        caches, batch = new_caches(model), new_batch(backend, [IDS])
        step = backend.compile(lambda *parts: model.forward(batch._make((*parts, None)), caches))
        chunks = [new_batch(backend, [IDS], start, start + 20)[:-1] for start in (0, 20)]
        logits = np.concatenate([step(*chunk).to_numpy() for chunk in chunks])
    assert error(logits, family) < TOLERANCE


@pytest.mark.anyio
@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "granite", "gemma3_text", "gpt2"])
async def test_a_graph_fuses_a_dense_block_into_four_products(family, tmp_path):
    checkpoint = read_checkpoint(CASES[family].write(tmp_path), Decoder)
    backend = treadle.registry.create("cpu")
    async with backend, checkpoint.loaded(backend, progress=False) as model:
        caches, batch = new_caches(model), new_batch(backend, [IDS], stop=20)
        graph = await backend.capture(
            lambda ids: model.forward(batch._replace(ids=ids), caches), batch.ids
        )
        products = [step for step in str(graph).splitlines() if "linear(" in step]
    assert len(products) == 4 * len(model.blocks) + 1


def typical_error(logits, folder):
    """Of the median token, against float32. Rounding sends a few tokens to other experts."""
    return np.median(list(map(distance, logits.astype(np.float32), logits_of(folder, IDS))))


@pytest.mark.parametrize("family", ["llama", "mixtral", "phi3", "gemma3_text"])
def test_bfloat16_on_a_gpu_stays_near_float32(family, tmp_path):
    folder = CASES[family].write(tmp_path)
    logits = logits_of(folder, IDS, backend=MockBackend(), dtype="bfloat16")
    assert logits.dtype == DataType.BFLOAT16.numpy
    assert TOLERANCE < typical_error(logits, folder) < 0.05


def test_a_float16_gemma_does_not_overflow_on_a_gpu(tmp_path):
    def large(tensors):
        """The published models' residual streams also grow past 65,504."""
        tensors["model.layers.0.post_feedforward_layernorm.weight"] *= 30_000
        return {name: each.astype(np.float16) for name, each in tensors.items()}

    folder = Case("gemma3_text", {}, edit=large).write(tmp_path)
    on_gpu = logits_of(folder, IDS, backend=MockBackend())
    assert distance(on_gpu, logits_of(folder, IDS, dtype="float32")) < TOLERANCE


def test_gemmas_shifted_norms_are_not_rounded_to_16_bits(tmp_path):
    checkpoint = read_checkpoint(CASES["gemma3_text"].write(tmp_path), Decoder, dtype="bfloat16")
    for name, weight in checkpoint.weights.tensors.items():
        assert weight.loads_as == ("float32" if "norm" in name else "bfloat16")


@pytest.mark.parametrize(
    "case", ["llama", "phi3", "gpt2: tiny", "qwen3_moe: fused experts", "mixtral"]
)
def test_quantize_spares_norms_and_routers(case, tmp_path):
    folder = CASES[case].write(tmp_path)
    for name, weight in read_checkpoint(folder, Decoder, quantize="q8_0").weights.tensors.items():
        is_spared = re.search(r"norm|ln_|bias|wpe|mlp\.gate\.", name)
        assert weight.loads_as == (DataType.FLOAT32 if is_spared else QuantType.Q8_0), name
    assert TOLERANCE < typical_error(logits_of(folder, IDS, quantize="q8_0"), folder) < 0.05


def test_sketches_are_about_as_far_apart_as_their_logits():
    logits = np.random.default_rng(1).normal(size=(40, 260))
    for wrong in np.s_[:], np.s_[-1], np.s_[:, 7], np.s_[3, 5]:
        changed = logits.copy()
        changed[wrong] *= 1.01
        assert 0.5 < distance(sketch(changed), sketch(logits)) / distance(changed, logits) < 2


@pytest.mark.integration
@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_weights_match_transformers(name):
    logits = logits_of(name, recorded()["ids"][name], backend=treadle.registry.create("cpu"))
    assert error(logits, name) < TOLERANCE

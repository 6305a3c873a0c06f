"""Tiny encoders whose results `record.py` takes from sentence-transformers and transformers."""

import json
from dataclasses import dataclass, field, replace

import numpy as np
from safetensors.numpy import load_file, save_file

from treadle_testkit import write_checkpoint

LONG = "Far from each other, Tokens fall in MPNet's last Buckets. " * 3
TEXTS = ["", "A <pad> in KÖLN</s>ΟΔΟΣ", LONG]
PAIRS = [("Why?", "Because <pad>."), ("Short", LONG), (LONG[:150], LONG)]
"""Each byte is a token, so `LONG` has 174."""

WIDTH = 16
_BERT = {
    "vocab_size": 264,
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_act": "gelu_new",
    "max_position_embeddings": 160,
    "layer_norm_eps": 0.01,
}
BASES = {
    "bert": {**_BERT, "type_vocab_size": 3, "pad_token_id": 1},
    "roberta": {**_BERT, "type_vocab_size": 3, "pad_token_id": 3},
    "xlm-roberta": {**_BERT, "type_vocab_size": 3, "pad_token_id": 3},
    "mpnet": {**_BERT, "relative_attention_num_buckets": 40, "pad_token_id": 3},
    "distilbert": {
        "vocab_size": 264,
        "dim": WIDTH,
        "hidden_dim": 24,
        "n_layers": 2,
        "n_heads": 2,
        "activation": "gelu_new",
        "max_position_embeddings": 160,
        "sinusoidal_pos_embds": True,
        "pad_token_id": 1,
    },
}
"""Every setting is off its default."""
CLASS_NAMES = {
    "bert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "mpnet": "MPNet",
    "distilbert": "DistilBert",
}
PREFIXES = {**{family: family for family in BASES}, "xlm-roberta": "roberta"}


@dataclass(frozen=True)
class Case:
    family: str = "bert"
    settings: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    """Keys to add to JSON files, or tensors' shapes for safetensors files."""
    task: str = "embed"
    arguments: dict = field(default_factory=dict)

    @property
    def items(self):
        return TEXTS if self.task == "embed" else PAIRS

    def write(self, folder):
        files = {"tokenizer_config.json": {"model_max_length": 150}}
        for name, content in self.files.items():
            files[name] = files[name] | content if name in files else content
        inner = folder / files.get("modules.json", [{}])[0].get("path", "")
        write_checkpoint(inner, self.family, **BASES[self.family] | self.settings)
        edit_tensors(inner, _sharpened)
        for name, content in files.items():
            is_inner = name.startswith(("tokenizer", "sentence_"))
            put((inner if is_inner else folder) / name, content)
        return folder

    def adding(self, files):
        return replace(self, files=self.files | files)


def put(path, content):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".safetensors":
        random = np.random.default_rng(1)
        tensors = {name: random.normal(0, 0.4, shape) for name, shape in content.items()}
        save_file({name: each.astype(np.float32) for name, each in tensors.items()}, path)
        return
    if path.exists() and isinstance(content, dict):
        content = json.loads(path.read_text()) | content
    path.write_text(json.dumps(content))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.copy() for name, tensor in load_file(path).items()}
    save_file(edit(tensors), path, {"format": "pt"})


def _sharpened(tensors):
    """So that attention is far from uniform, and a wrong key or bias shows in the result."""
    for name, tensor in tensors.items():
        tensor *= 10 if "relative_attention_bias" in name else 3 if tensor.ndim == 2 else 1
    return tensors


def classifier(family="bert", labels=3, files=(), **settings):
    head = {
        "architectures": [f"{CLASS_NAMES[family]}ForSequenceClassification"],
        "id2label": {str(at): f"class {at}" for at in range(labels)},
    }
    return Case(family, head | settings, dict(files), "score")


_NEW_MODULES = {
    "Transformer": "base.modules.transformer",
    "Pooling": "sentence_transformer.modules.pooling",
    "Dense": "base.modules.dense",
    "LayerNorm": "sentence_transformer.modules.layer_norm",
    "Dropout": "sentence_transformer.modules.dropout",
    "Normalize": "base.modules.normalize",
}


def modules(*kinds, new=False, first=""):
    """`modules.json`, as version 6 writes it or as those before did."""
    return [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" if at else first,
            "type": f"sentence_transformers.{_NEW_MODULES[kind] if new else 'models'}.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]


def pooled(*later, files=(), arguments=(), new=False, first="", **pooling):
    width = "embedding_dimension" if new else "word_embedding_dimension"
    usual = {
        "modules.json": modules("Transformer", "Pooling", *later, new=new, first=first),
        "1_Pooling/config.json": {width: WIDTH, **pooling},
    }
    return Case(files=usual | dict(files), arguments=dict(arguments))


def dense(at=2, inputs=WIDTH, outputs=6, **settings):
    shapes = {"linear.weight": (outputs, inputs)}
    if settings.get("bias", True):
        shapes["linear.bias"] = (outputs,)
    if settings.get("use_residual") and inputs != outputs:
        shapes["residual.weight"] = outputs, inputs
    return {
        f"{at}_Dense/config.json": {"in_features": inputs, "out_features": outputs, **settings},
        f"{at}_Dense/model.safetensors": shapes,
    }


_BERT_CHANGES = [
    {"vocab_size": 300},
    {"hidden_size": 12},
    {"intermediate_size": 8},
    {"num_hidden_layers": 1},
    {"num_attention_heads": 4},
    *({"hidden_act": name} for name in ("gelu", "relu", "silu")),
    {"max_position_embeddings": 200},
    {"layer_norm_eps": 0.1},
    {"pad_token_id": 0},
    {"hidden_dropout_prob": 0.5},
    {"tie_word_embeddings": False},
]
_TYPED_CHANGES = [{"type_vocab_size": 2}, {"position_embedding_type": "absolute"}]
_CHANGES = {
    "bert": [*_BERT_CHANGES, *_TYPED_CHANGES],
    "roberta": [*_BERT_CHANGES, *_TYPED_CHANGES, {"pad_token_id": 1}],
    "xlm-roberta": [*_BERT_CHANGES, *_TYPED_CHANGES, {"pad_token_id": 1}],
    "mpnet": [*_BERT_CHANGES, {"relative_attention_num_buckets": 32}, {"is_decoder": True}],
    "distilbert": [
        {"vocab_size": 300},
        {"dim": 12},
        {"hidden_dim": 8},
        {"n_layers": 1},
        {"n_heads": 4},
        *({"activation": name} for name in ("gelu", "relu")),
        {"max_position_embeddings": 100},
        {"sinusoidal_pos_embds": False},
        {"pad_token_id": 0},
        {"layer_norm_eps": 0.1},
        {"hidden_act": "relu"},
    ],
}


def _family_cases():
    for family, changes in _CHANGES.items():
        yield family, Case(family)
        yield f"{family}, classifier", classifier(family)
        for change in changes:
            ((key, value),) = change.items()
            yield f"{family}, {key}={value}", classifier(family, **change)


MODEL_FILE, TRANSFORMER_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_EVERY_MODE = list(_MODES.values())[::-1]
_PROMPTS = {MODEL_FILE: {"prompts": {"q": "Ask: ", "d": "Text: "}, "default_prompt_name": "d"}}
_TORCH = "torch.nn.modules."


def _transformer_file(task, output, name):
    text = {"method": "forward", "method_output_name": output}
    return {"transformer_task": task, "modality_config": {"text": text}, "module_output_name": name}


NEW_CROSS_ENCODER = {
    "modules.json": modules("Transformer", new=True),
    TRANSFORMER_FILE: _transformer_file("sequence-classification", "logits", "scores"),
    MODEL_FILE: {"model_type": "CrossEncoder", "activation_fn": _TORCH + "activation.Tanh"},
}
EVERY_MODULE = pooled(
    *("Dense", "LayerNorm", "Dropout", "Dense", "Normalize"),
    new=True,
    pooling_mode=["max", "cls"],
    files={
        TRANSFORMER_FILE: _transformer_file(
            "feature-extraction", "last_hidden_state", "token_embeddings"
        ),
        MODEL_FILE: {"model_type": "SentenceTransformer", "truncate_dim": 4},
        **dense(inputs=2 * WIDTH, outputs=8),
        "3_LayerNorm/config.json": {"dimension": 8},
        "3_LayerNorm/model.safetensors": {"norm.weight": (8,), "norm.bias": (8,)},
        "4_Dropout/config.json": {"dropout": 0.2},
        **dense(5, inputs=8),
        "6_Normalize/config.json": {"module_input_name": "sentence_embedding"},
    },
)


def _sentence_cases():
    for flag, mode in _MODES.items():
        flags = {f"pooling_mode_{each}": each == flag for each in _MODES}
        yield f"pooling by the flag {flag}", pooled(**flags)
        yield f"pooling by the mode {mode}", pooled(new=True, pooling_mode=mode)
    yield "every flag", pooled(**{f"pooling_mode_{flag}": True for flag in reversed(_MODES)})
    yield "no flag", pooled(pooling_mode_mean_tokens=False)
    yield "a mode and a flag", pooled(pooling_mode="max", pooling_mode_cls_token=True)
    yield "normalized", pooled("Normalize")
    yield "every module", EVERY_MODULE
    yield "a network in its own folder", pooled("Normalize", first="0_Transformer")

    yield "dense", pooled("Dense", files=dense())
    yield "dense with no bias", pooled("Dense", files=dense(bias=False))
    for outputs in 6, WIDTH:
        files = dense(outputs=outputs, use_residual=True)
        yield f"dense with a residual of {outputs}", pooled("Dense", files=files)
    for name in "ReLU", "GELU", "SiLU", "Sigmoid":
        files = dense(activation_function=f"{_TORCH}activation.{name}")
        yield f"dense with {name}", pooled("Dense", files=files)
    linear = {"activation_function": _TORCH + "linear.Identity"}
    yield "dense with Identity", pooled("Dense", files=dense(**linear))

    for name, settings in {
        "max_seq_length": {"max_seq_length": 12},
        "max_seq_length above the tokenizer's": {"max_seq_length": 155},
        "do_lower_case": {"do_lower_case": True},
        "tokenizer_args": {"max_seq_length": 12, "tokenizer_args": {"model_max_length": 20}},
        "config_args": {"config_args": {"layer_norm_eps": 0.5}},
    }.items():
        yield name, pooled(files={TRANSFORMER_FILE: settings})
    yield (
        "an older file name",
        pooled(files={"sentence_roberta_config.json": {"max_seq_length": 9}}),
    )
    yield "no limit", Case(files={"tokenizer_config.json": {"model_max_length": int(1e30)}})
    yield "cut on the left", Case(files={"tokenizer_config.json": {"truncation_side": "left"}})
    yield "files without modules.json", Case(files={TRANSFORMER_FILE: {"max_seq_length": 9}})
    yield "truncate_dim above the width", pooled(files={MODEL_FILE: {"truncate_dim": 99}})

    yield "the default prompt", pooled(files=_PROMPTS)
    yield "a named prompt", pooled(files=_PROMPTS, arguments={"prompt_name": "q"})
    yield "a prompt that is not saved", pooled(files=_PROMPTS, arguments={"prompt_name": "query"})
    yield "a given prompt", pooled(files=_PROMPTS, arguments={"prompt": "Mine: "})
    without = {"pooling_mode": _EVERY_MODE, "include_prompt": False}
    yield "a prompt left out of pooling", pooled(files=_PROMPTS, **without)
    yield "no prompt to leave out", pooled(**without)

    yield "a classifier's embedding", replace(classifier(), task="embed")
    yield "one label", classifier(labels=1)
    yield "no id2label", classifier(id2label=None)
    yield "num_labels", classifier(id2label=None, num_labels=4)
    untyped = {"tokenizer_config.json": {"model_input_names": ["input_ids", "attention_mask"]}}
    yield "a tokenizer that gives no types", classifier(files=untyped)
    identity = linear["activation_function"]
    yield (
        "version 2's activation",
        classifier(labels=1, sbert_ce_default_activation_function=identity),
    )
    sigmoid = {"activation_fn": _TORCH + "activation.Sigmoid"}
    yield "version 4's activation", classifier(sentence_transformers=sigmoid)
    yield "version 6's cross-encoder", classifier(files=NEW_CROSS_ENCODER)
    prompted = {MODEL_FILE: {"model_type": "CrossEncoder", **_PROMPTS[MODEL_FILE]}}
    yield "a cross-encoder's prompt", classifier(files=NEW_CROSS_ENCODER | prompted)
    scorer = dense(outputs=1, module_output_name="scores", **linear)
    scorer[MODEL_FILE] = {"model_type": "CrossEncoder"}
    yield "scores from a dense layer", replace(pooled("Dense", files=scorer), task="score")


CASES = dict([*_family_cases(), *_sentence_cases()])

REAL_TEXTS = [
    "",
    "How do I cancel a running matrix product without blocking the event loop?",
    "Größe: 東京タワー is 333 m tall 🗼 [SEP]",
    "A treadle drives the loom. " * 40,
]
REAL_PAIRS = [
    ("How many people live in Berlin?", "Berlin has 3,520,031 registered inhabitants."),
    ("How many people live in Berlin?", "New York is known for its museums. " * 80),
]
REAL = {
    "sentence-transformers/all-MiniLM-L6-v2": ("embed", REAL_TEXTS),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("score", REAL_PAIRS),
}

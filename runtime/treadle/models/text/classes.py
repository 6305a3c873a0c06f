"""The tokenizer classes of transformers.

A class takes only the vocabulary and the framing tokens from tokenizer.json. It sets the other
steps itself, from tokenizer_config.json, so these are what decide a checkpoint's ids.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from treadle.models.text import pipelines, splits

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class TokenizerClass:
    model: type[models.Model]
    set_steps: Callable[[Tokenizer, Settings], None]
    tokens: Mapping[str, str]
    """The special tokens that it has where the settings name no others."""
    frame: tuple[list[str], list[str], list[str]] | None = None
    """The tokens before, between and after texts. Without these, tokenizer.json decides."""
    has_type_ids: bool = False


def _bert(pipeline: Tokenizer, settings: Settings) -> None:
    _set(pipeline.model, continuing_subword_prefix="##", max_input_chars_per_word=100)
    _set(pipeline.model, unk_token=settings["unk_token"])
    pipelines.use_word_pieces(
        pipeline,
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        split_chinese=settings.get("tokenize_chinese_chars", True),
    )


def _gpt2(pipeline: Tokenizer, settings: Settings) -> None:
    _reset_bpe(pipeline)
    prefix_space = bool(settings.get("add_prefix_space"))
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    pipeline.decoder = decoders.ByteLevel()


def _gpt_neox(pipeline: Tokenizer, settings: Settings) -> None:
    _gpt2(pipeline, settings)
    pipeline.normalizer = normalizers.NFC()


def _qwen2(pipeline: Tokenizer, settings: Settings) -> None:
    _reset_bpe(pipeline)
    pipeline.normalizer = normalizers.NFC()
    prefix_space = bool(settings.get("add_prefix_space"))
    pipelines.use_bytes(pipeline, [splits.QWEN2], prefix_space=prefix_space)


def _llama(pipeline: Tokenizer, settings: Settings) -> None:
    _reset_bpe(pipeline, byte_fallback=True)
    prefix_space = settings.get("add_prefix_space") is not False
    # The legacy tokenizer also puts a space after each special token.
    scheme = "always" if settings.get("legacy") else "first"
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme=scheme if prefix_space else "never", split=False
    )
    pipeline.decoder = pipelines.sentencepiece_decoder(prefix_space=prefix_space)


def _code_llama(pipeline: Tokenizer, settings: Settings) -> None:
    _llama(pipeline, {**settings, "legacy": False})


def _gemma(pipeline: Tokenizer, settings: Settings) -> None:
    _reset_bpe(pipeline, byte_fallback=True, unknown=settings["unk_token"])
    pipeline.normalizer = normalizers.Replace(" ", pipelines.SPACE)
    pipeline.decoder = pipelines.sentencepiece_decoder(prefix_space=False)


def _xlm_roberta(pipeline: Tokenizer, settings: Settings) -> None:
    pipelines.use_unigram_words(pipeline, prefix_space=settings.get("add_prefix_space", True))


def _t5(pipeline: Tokenizer, settings: Settings) -> None:
    pipelines.use_unigram_words(pipeline, prefix_space=True)


def _reset_bpe(
    pipeline: Tokenizer, *, byte_fallback: bool = False, unknown: str | None = None
) -> None:
    _set(pipeline.model, ignore_merges=False, end_of_word_suffix=None)
    _set(pipeline.model, byte_fallback=byte_fallback, fuse_unk=byte_fallback, unk_token=unknown)


def _set(model: models.Model, **options: object) -> None:
    for name, value in options.items():
        setattr(model, name, value)


def _tokens(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in tokens.items()}


_END = "<|endoftext|>"
_BERT_TOKENS = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_LLAMA_TOKENS = _tokens(bos="<s>", eos="</s>", unk="<unk>")
_ROBERTA_TOKENS = _LLAMA_TOKENS | _tokens(sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_GEMMA_TOKENS = _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
_INFILL_TOKENS = _tokens(prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>")
_GPT2_TOKENS = _tokens(bos=_END, eos=_END, unk=_END)
_BERT_FRAME = ["cls_token"], ["sep_token"], ["sep_token"]
_ROBERTA_FRAME = ["cls_token"], ["sep_token", "sep_token"], ["sep_token"]
_XLM_FRAME = ["bos_token"], ["eos_token", "eos_token"], ["eos_token"]

_BERT = TokenizerClass(models.WordPiece, _bert, _BERT_TOKENS, _BERT_FRAME, has_type_ids=True)
_ROBERTA = TokenizerClass(models.BPE, _gpt2, _ROBERTA_TOKENS, _ROBERTA_FRAME)

CLASSES = {
    "BertTokenizer": _BERT,
    "ElectraTokenizer": _BERT,
    "DistilBertTokenizer": TokenizerClass(models.WordPiece, _bert, _BERT_TOKENS, _BERT_FRAME),
    "MPNetTokenizer": TokenizerClass(
        models.WordPiece, _bert, _ROBERTA_TOKENS | _tokens(unk="[UNK]"), _ROBERTA_FRAME
    ),
    "RobertaTokenizer": _ROBERTA,
    "BartTokenizer": _ROBERTA,
    "XLMRobertaTokenizer": TokenizerClass(
        models.Unigram, _xlm_roberta, _ROBERTA_TOKENS, _XLM_FRAME
    ),
    "T5Tokenizer": TokenizerClass(
        models.Unigram,
        _t5,
        _tokens(eos="</s>", unk="<unk>", pad="<pad>"),
        ([], ["eos_token"], ["eos_token"]),
    ),
    "GPT2Tokenizer": TokenizerClass(models.BPE, _gpt2, _GPT2_TOKENS),
    "GPTNeoXTokenizer": TokenizerClass(
        models.BPE, _gpt_neox, _GPT2_TOKENS | _tokens(pad="<|padding|>"), ([], [], [])
    ),
    "Qwen2Tokenizer": TokenizerClass(models.BPE, _qwen2, _tokens(eos=_END, unk=_END, pad=_END)),
    "LlamaTokenizer": TokenizerClass(models.BPE, _llama, _LLAMA_TOKENS),
    "CodeLlamaTokenizer": TokenizerClass(models.BPE, _code_llama, _LLAMA_TOKENS | _INFILL_TOKENS),
    "GemmaTokenizer": TokenizerClass(models.BPE, _gemma, _GEMMA_TOKENS),
}

AS_STORED = "TokenizersBackend"
"""The class that runs tokenizer.json as it is."""

USUAL_CLASSES = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "t5": "T5Tokenizer",
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
}
"""The class for each `model_type`, where the checkpoint names none."""

IMPOSED_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(["mistral", "mixtral", "phi3", "granite"], AS_STORED),
}
"""The class for each `model_type` that gets it whichever class the checkpoint names."""

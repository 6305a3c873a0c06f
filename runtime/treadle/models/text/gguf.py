"""A vocabulary from a GGUF's metadata, read as llama.cpp reads it."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers

from treadle.models.errors import ModelError
from treadle.models.text import pipelines
from treadle.models.text.pipelines import SPACE
from treadle.models.text.splits import SPLITS
from treadle.models.text.vocabulary import TURN_ENDS, Vocabulary

_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
"""Values of `token_type`."""
_TOKEN_NAMES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
    "seperator": "sep_token",  # The format's own spelling.
}
_TEMPLATE_KEYS = {
    "default": "tokenizer.chat_template",
    "tool_use": "tokenizer.chat_template.tool_use",
}
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
    "t5": {"eos": 1, "unknown": 2},
}


class _Fields:
    """The keys under `tokenizer.ggml.`, without that prefix."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata
        self.kind: str = self.require("model")

    def get(self, name: str, default: Any = None) -> Any:
        return self.metadata.get(_PREFIX + name, default)

    def require(self, name: str) -> Any:
        if _PREFIX + name not in self.metadata:
            raise ModelError(f"{_PREFIX}{name} is missing. Convert the model again")
        return self.get(name)

    def for_each_token(self, name: str, default: float) -> list[Any]:
        values: list[Any] = self.get(name, [default] * len(self.tokens))
        if len(values) < len(self.tokens):
            raise ModelError(
                f"{_PREFIX}{name} has {len(values)} values for {len(self.tokens)} tokens. "
                "Convert the model again"
            )
        return values[: len(self.tokens)]

    @cached_property
    def tokens(self) -> list[str]:
        return [token or f"[EMPTY_{at}]" for at, token in enumerate(self.require("tokens"))]

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: at for at, token in enumerate(self.tokens)}

    @cached_property
    def types(self) -> list[int]:
        types = self.for_each_token("token_type", _NORMAL)
        # Older converters left the end of a turn as an ordinary token.
        for token in TURN_ENDS:
            if token in self.ids:
                types[self.ids[token]] = _CONTROL
        return types

    def named_id(self, role: str) -> int | None:
        """As in llama.cpp, an id past the vocabulary stands for no token."""
        token = self.get(f"{role}_token_id", _DEFAULT_IDS.get(self.kind, {}).get(role))
        return token if token in range(len(self.tokens)) else None

    def required_id(self, role: str) -> int:
        token = self.named_id(role)
        if token is None:
            raise ModelError(f"{_PREFIX}{role}_token_id names no token. Convert the model again")
        return token

    def added(self, role: str, default: bool) -> list[int]:
        """The BOS or EOS token, if the tokenizer adds it to a text."""
        return [self.required_id(role)] if self.get(f"add_{role}_token", default) else []


def read_gguf(metadata: Mapping[str, Any]) -> Vocabulary:
    fields = _Fields(metadata)
    if fields.kind not in _KINDS:
        raise _unsupported("model", fields.kind, f"The kinds read are {', '.join(_KINDS)}")
    if fields.get("suppress_tokens"):
        raise _unsupported("suppress_tokens", "set", "Use a model that may draw any token")
    pipeline = _KINDS[fields.kind](fields)
    pipeline.add_tokens(_added_tokens(fields))
    named = {name: fields.named_id(role) for role, name in _TOKEN_NAMES.items()}
    return Vocabulary(
        pipeline,
        named_tokens={name: fields.tokens[at] for name, at in named.items() if at is not None},
        templates={name: metadata[key] for name, key in _TEMPLATE_KEYS.items() if key in metadata},
        stop_ids=_stop_ids(fields),
        padding_ids=frozenset(at for at, kind in enumerate(fields.types) if kind == _UNUSED),
    )


def _byte_level(fields: _Fields) -> Tokenizer:
    name = fields.get("pre") or "default"
    if name not in SPLITS:
        raise _unsupported("pre", name, "Use the model's safetensors checkpoint")
    if (scheme := fields.get("metaspace.prepend_scheme", "never")) != "never":
        raise _unsupported("metaspace.prepend_scheme", scheme, "Use the safetensors checkpoint")
    split = SPLITS[name]
    merges = pipelines.parse_merges(fields.require("merges"))
    pipeline = Tokenizer(models.BPE(fields.ids, merges, ignore_merges=split.keeps_known_words))
    if fields.get("normalizer.nfc"):
        pipeline.normalizer = normalizers.NFC()
    pipelines.use_bytes(pipeline, split.patterns)
    _frame(pipeline, fields.added("bos", split.adds_bos), fields.added("eos", False))
    return pipeline


def _sentencepiece(fields: _Fields) -> Tokenizer:
    unknown = fields.named_id("unknown")
    model = models.BPE(
        fields.ids,
        _merges_by_score(fields),
        unk_token=None if unknown is None else fields.tokens[unknown],
        byte_fallback=True,
    )
    pipeline = Tokenizer(model)
    prefix_space = fields.get("add_space_prefix", True)
    prefix = [normalizers.Prepend(SPACE)] if prefix_space else []
    pipeline.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    pipeline.decoder = pipelines.sentencepiece_decoder(prefix_space=prefix_space)
    _frame(pipeline, fields.added("bos", True), fields.added("eos", False))
    return pipeline


def _merges_by_score(fields: _Fields) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score.

    So each way to cut a token into two others is a merge. Of equal scores it takes the leftmost,
    which is the one that has grown longest: a run of spaces is the usual case.
    """
    ids = fields.ids
    scores = fields.for_each_token("scores", 0.0)
    longest_first = sorted(ids, key=len, reverse=True)
    best_first = sorted(longest_first, key=lambda token: -scores[ids[token]])
    return [
        (left, right)
        for token in best_first
        for cut in range(len(token) - 1, 0, -1)
        if (right := token[cut:]) in ids and (left := token[:cut]) in ids
    ]


def _word_pieces(fields: _Fields) -> Tokenizer:
    def respell(token: str, token_type: int) -> str:
        """A GGUF marks the pieces that start a word, and WordPiece marks those that do not."""
        if token.startswith(SPACE):
            return token.removeprefix(SPACE)
        is_bracketed = token.startswith("[") and token.endswith("]")
        return token if token_type == _CONTROL or is_bracketed else f"##{token}"

    fields.tokens = list(map(respell, fields.tokens, fields.types))
    del fields.ids
    unknown = fields.tokens[fields.required_id("unknown")]
    pipeline = Tokenizer(models.WordPiece(fields.ids, unk_token=unknown))
    pipelines.use_word_pieces(
        pipeline,
        lowercase=fields.get("normalizer.lowercase", True),
        strip_accents=fields.get("normalizer.strip_accents"),
    )
    is_older = fields.get("bos_token_id") is None and fields.get("cls_token_id") is not None
    start, end = fields.required_id("cls" if is_older else "bos"), fields.required_id("seperator")
    pipelines.frame(pipeline, [start], [end], [end], second_type=1)
    return pipeline


def _unigram(fields: _Fields) -> Tokenizer:
    for name in "add_space_prefix", "remove_extra_whitespaces":
        if not fields.get(name):
            raise _unsupported(name, "off in a unigram vocabulary", "Use the safetensors files")
    pieces = list(zip(fields.tokens, fields.for_each_token("scores", 0.0), strict=True))
    pipeline = Tokenizer(models.Unigram(pieces, fields.required_id("unknown"), False))
    if table := fields.get("precompiled_charsmap"):
        # Some converters store the bytes as signed numbers.
        pipeline.normalizer = normalizers.Precompiled(bytes(byte & 0xFF for byte in table))
    pipelines.use_unigram_words(pipeline, prefix_space=True)
    _frame(pipeline, fields.added("bos", False), fields.added("eos", True))
    return pipeline


_KINDS: dict[str, Callable[[_Fields], Tokenizer]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "bert": _word_pieces,
    "t5": _unigram,
}


def _frame(pipeline: Tokenizer, bos: list[int], eos: list[int]) -> None:
    """RoBERTa and XLM-R add both tokens, and part the texts of a pair with two EOS tokens."""
    pipelines.frame(pipeline, bos, eos * 2 if bos else eos, eos)


def _added_tokens(fields: _Fields) -> list[AddedToken]:
    """The tokens that are found in a text before it is split."""
    # Phi-3's tokens swallow the space after them. Only the model's name says so.
    model = f"{fields.metadata.get('general.name')}".lower()
    is_phi3 = fields.kind == "llama" and ("phi-3" in model or "phi3" in model)
    control = {_CONTROL, _UNKNOWN}
    whole = {*control, _USER_DEFINED}
    return [
        AddedToken(
            token,
            special=token_type in control,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, token_type in zip(fields.tokens, fields.types, strict=True)
        if token_type in whole
    ]


def _stop_ids(fields: _Fields) -> frozenset[int]:
    named = [fields.named_id(role) for role in ("eos", "eot", "eom")]
    known = [fields.ids.get(token) for token in TURN_ENDS]
    # These two are ordinary text in some vocabularies, such as the HTML tag in Gemma's.
    doubtful = [fields.ids[token] for token in ("</s>", "<eos>") if token in fields.ids]
    control = [token for token in doubtful if fields.types[token] == _CONTROL]
    return frozenset(token for token in (*named, *known, *control) if token is not None)


def _unsupported(name: str, value: str, cure: str) -> ModelError:
    return ModelError(f"{_PREFIX}{name} is {value!r}, which is not implemented. {cure}")

"""The rules by which byte-level BPE splits a text into words.

A GGUF names its rule in `tokenizer.ggml.pre`, and does not store it. The names are llama.cpp's.
"""

from dataclasses import dataclass

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LINE_ENDS = r"\s*[\r\n]+"
_WORD_OPENER = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}+"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"
_THREE_ASCII_DIGITS = "[0-9]{3}"
_ASIAN_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"


def _either(*patterns: str) -> str:
    return "|".join(patterns)


def _whole_words(digits: str, marks: str = "") -> str:
    """GPT-4's rule. `marks` is a class of characters that count as letters."""
    word = rf"{_WORD_OPENER}[\p{{L}}{marks}]+"
    symbols = rf" ?[^\s\p{{L}}\p{{N}}{marks}]+[\r\n]*"
    return _either(f"(?i:{_CONTRACTIONS})", word, digits, symbols, _LINE_ENDS, _SPACES)


def _words_by_case(digits: str, ending: str = "") -> str:
    """GPT-4o's rule, which also splits camelCase."""
    ends_lower = f"{_WORD_OPENER}{_UPPER}*{_LOWER}+{ending}"
    starts_upper = f"{_WORD_OPENER}{_UPPER}+{_LOWER}*{ending}"
    return _either(ends_lower, starts_upper, digits, rf"{_SYMBOLS}[\r\n/]*", _LINE_ENDS, _SPACES)


GPT2 = _either(_CONTRACTIONS, r" ?\p{L}+", r" ?\p{N}+", _SYMBOLS, _SPACES)
QWEN2 = _whole_words(_DIGIT)
_GPT4 = _whole_words(_UP_TO_THREE_DIGITS)
_GPT4O = _words_by_case(_UP_TO_THREE_DIGITS, ending=f"(?i:{_CONTRACTIONS})?")
_BLOOM = r" ?[^(\s|.,!?)\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"
_DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^"
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab6f"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}]]"
)
"""The letters that have a case, less some of Armenian, Georgian, mathematics and others."""
_DEEPSEEK_PUNCTUATION = r"[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
_DEEPSEEK3 = _either(
    r"[!-/:-@\[-`{-~][A-Za-z]+",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    _LINE_ENDS,
    _SPACES,
)


@dataclass(frozen=True)
class Split:
    patterns: list[str]
    """Each pattern splits the pieces that the one before it made."""
    keeps_known_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_bos: bool = False
    """Whether a prompt starts with BOS, where the file does not say."""


_RULES = {
    "default": Split([r"[\p{P}$+<=>^~|]+", GPT2, _DIGITS, _THREE_ASCII_DIGITS]),
    "falcon": Split([r"[\p{P}$+<=>^~|`]+", GPT2, _THREE_ASCII_DIGITS]),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum "
    "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": Split([GPT2]),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Split([_DIGIT, GPT2]),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Split(
        [_GPT4], keeps_known_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Split([_GPT4]),
    "glm4 glm5": Split([_GPT4], keeps_known_words=True),
    "minicpm5": Split([_UP_TO_THREE_DIGITS, _whole_words(_DIGITS)], keeps_known_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan solar-open grok-2 kormo f2llmv2 domyn-edge "
    "bailingmoe bailingmoe2 llada-moe": Split([QWEN2]),
    "qwen35": Split([_whole_words(_DIGIT, marks=r"\p{M}")]),
    "tekken pixtral": Split([_words_by_case(_DIGIT)], keeps_known_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Split([_GPT4O]),
    "bloom poro-chat gpt3-finnish": Split([_BLOOM]),
    "viking": Split([_BLOOM, _DIGIT]),
    "deepseek-coder": Split([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_SCRIPTS, _DIGIT]),
    "deepseek-llm": Split(
        [
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTERS}+",
            rf"\s?{_DEEPSEEK_PUNCTUATION}+",
            r"(?<!\s)\s+\z",  # Looking behind keeps a long run of spaces linear.
            _ASIAN_SCRIPTS,
            _DIGITS,
        ]
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": Split(
        [_UP_TO_THREE_DIGITS, r"[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK3]
    ),
}
SPLITS = {name: split for names, split in _RULES.items() for name in names.split()}

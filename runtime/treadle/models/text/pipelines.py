"""The steps around a model of the `tokenizers` package, for each kind of vocabulary.

A folder and a GGUF describe the same kinds in different words, and both are built from these.
"""

from collections.abc import Iterable, Sequence

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors

SPACE = "▁"
"""How SentencePiece writes a space."""


def parse_merges(lines: Iterable[str]) -> list[tuple[str, str]]:
    """Each line is two tokens with a space between them."""
    return [(left, right) for left, _, right in (line.partition(" ") for line in lines)]


def use_bytes(pipeline: Tokenizer, patterns: Sequence[str], *, prefix_space: bool = False) -> None:
    """Split by each pattern in turn, then give every byte a letter, as GPT-2 does."""
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    pipeline.decoder = decoders.ByteLevel()


def use_word_pieces(
    pipeline: Tokenizer, *, lowercase: bool, strip_accents: bool | None, split_chinese: bool = True
) -> None:
    pipeline.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=split_chinese, strip_accents=strip_accents, lowercase=lowercase
    )
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pipeline.decoder = decoders.WordPiece()


def use_unigram_words(pipeline: Tokenizer, *, prefix_space: bool) -> None:
    """Any run of white space separates two words."""
    scheme = "always" if prefix_space else "never"
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    pipeline.decoder = decoders.Metaspace(prepend_scheme=scheme)


def sentencepiece_decoder(*, prefix_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefix_space))])


def frame(
    pipeline: Tokenizer,
    before: Sequence[int],
    between: Sequence[int],
    after: Sequence[int],
    *,
    second_type: int = 0,
) -> None:
    """Put special tokens before a text, between the texts of a pair, and after the last text."""

    def names(ids: Sequence[int], type_id: int = 0) -> list[str]:
        return [f"token{token}:{type_id}" for token in ids]

    first = [*names(before), "$A:0"]
    second = [f"$B:{second_type}", *names(after, second_type)]
    pipeline.post_processor = processors.TemplateProcessing(
        single=[*first, *names(after)],
        pair=[*first, *names(between), *second],
        special_tokens=[(f"token{token}", token) for token in {*before, *between, *after}],
    )


def lower_case_first(pipeline: Tokenizer) -> None:
    others = [] if pipeline.normalizer is None else [pipeline.normalizer]
    pipeline.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])

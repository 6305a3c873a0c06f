"""Vocabularies from a GGUF's metadata."""

import random
from itertools import pairwise, product

import pytest
from tokenizers import Regex, pre_tokenizers

from treadle.models import ModelError
from treadle.models.text.splits import SPLITS


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I/'/M/ aB/ 12345/!/\n/\n/x"),
        ("smollm", "I/'/M/ aB/ /1/2/3/4/5/!/\n/\n/x"),
        ("falcon", "I/'/M/ aB/ /123/45/!/\n/\n/x"),
        ("llama-bpe", "I/'M/ aB/ /123/45/!\n\n/x"),
        ("qwen2", "I/'M/ aB/ /1/2/3/4/5/!\n\n/x"),
        ("tekken", "I/'M/ a/B/ /1/2/3/4/5/!\n\n/x"),
        ("gpt-4o", "I'M/ a/B/ /123/45/!\n\n/x"),
        ("deepseek-llm", "I/'/M/ aB/ /12345/!/\n/\n/x"),
        ("deepseek-v3", "I/'M/ aB/ /123/45/!\n\n/x"),
    ],
)
def test_a_split_rule_gives_its_published_words(name, words):
    steps = [pre_tokenizers.Split(Regex(each), "isolated") for each in SPLITS[name].patterns]
    found = pre_tokenizers.Sequence(steps).pre_tokenize_str(words.replace("/", ""))
    assert [word for word, _ in found] == words.split("/")


def test_the_split_name_decides_merges_and_bos(from_gguf):
    fields = {"model": "gpt2", "tokens": ["1", "2", "12", "121", "<s>"], "merges": ["1 2"]}
    assert from_gguf(**fields, pre="gpt-2").encode_prompt("121") == [2, 0]
    assert from_gguf(**fields, pre="qwen2").encode_prompt("121") == [0, 1, 0]
    llama = from_gguf(**fields, pre="llama-bpe", bos_token_id=4)
    assert (llama.encode("121"), llama.encode_prompt("121")) == ([3], [4, 3])


def test_a_raw_prompt_may_spell_control_tokens(of_bytes):
    assert of_bytes().encode("<|start|><|end|>") == [256, 257]


def test_every_end_of_a_turn_stops_a_reply(of_bytes):
    controls = ["<|start|>", "<eos>", "<|eom_id|>", "<end_of_turn>", "<done>"]
    tokenizer = of_bytes(controls=controls, added=["</s>"], eot_token_id=260)
    assert tokenizer.stop_ids == {257, 258, 259, 260}


@pytest.fixture
def sentencepiece(from_gguf):
    def read(scores, *metadata, **fields):
        tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *scores]
        types = [2, 3, 3, 6, 6] + [1] * len(scores)
        values = [0.0] * 5 + [float(score) for score in scores.values()]
        fields |= {"tokens": tokens, "token_type": types, "scores": values}
        return from_gguf(*metadata, model="llama", **fields)

    return read


def test_sentencepiece_joins_the_best_pair_first(sentencepiece):
    draw = random.Random(0)
    words = ["".join(word) for size in (2, 3) for word in product("ab▁", repeat=size)]
    scores = {word: -draw.random() for word in [*"ab▁", *draw.sample(words, 20)]}
    tokenizer, ids = sentencepiece(scores), {word: 5 + at for at, word in enumerate(scores)}
    for _ in range(200):
        text = "".join(draw.choices("ab ", k=8))
        pieces = list(f" {text}".replace(" ", "▁"))
        while joins := [at for at, (a, b) in enumerate(pairwise(pieces)) if a + b in scores]:
            best = max((scores[pieces[at] + pieces[at + 1]], -at) for at in joins)
            at = -best[1]
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        assert tokenizer.encode(text) == [ids[piece] for piece in pieces]
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_sentencepiece_spaces_bytes_and_bos(sentencepiece):
    scores = {"▁": -2, "a": -3, "▁a": -1}
    tokenizer = sentencepiece(scores)
    assert tokenizer.encode_prompt("aé</s>a") == [1, 7, 3, 4, 2, 7]
    assert tokenizer.decode([1, 7, 3, 4, 7]) == "aé a"
    assert tokenizer.stream([1, 7]).add(7) == " a"
    assert sentencepiece(scores, add_space_prefix=False).encode("a a") == [6, 7]
    assert sentencepiece(scores, {"general.name": "Phi3"}).encode("</s> \na") == [2, 7]


def test_word_pieces_are_framed_and_typed(from_gguf):
    tokens = ["[UNK]", "[CLS]", "[SEP]", "▁koln", "er", "▁!"]
    ids = {"unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2}
    tokenizer = from_gguf(model="bert", tokens=tokens, token_type=[3, 3, 3, 1, 1, 1], **ids)
    (pair,) = tokenizer.encode_inputs([("Kölner!", "er")], 9)
    assert (pair.ids, pair.type_ids) == ([1, 3, 4, 5, 2, 0, 2], [0, 0, 0, 0, 0, 1, 1])


def test_a_unigram_vocabulary_takes_the_likeliest_pieces(from_gguf):
    tokenizer = from_gguf(
        model="t5",
        tokens=["<s>", "</s>", "<unk>", "▁a", "b", "▁ab"],
        token_type=[3, 3, 2, 1, 1, 1],
        scores=[0.0, 0.0, 0.0, -1.0, -1.0, -3.0],
        bos_token_id=0,
        **dict.fromkeys(["add_bos_token", "add_space_prefix", "remove_extra_whitespaces"], True),
    )
    assert tokenizer.encode_inputs([("ab  a", "a")], 9)[0].ids == [0, 3, 4, 3, 1, 1, 3, 1]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model": "rwkv"}, "model is 'rwkv'"),
        ({"model": "gpt2", "pre": "superbpe"}, "pre is 'superbpe'"),
        ({"model": "gpt2"}, "merges is missing"),
        ({"model": "gpt2", "merges": ["a z"]}, "damaged"),
        ({"model": "llama", "scores": [0.0]}, "1 values for 2 tokens"),
        ({"model": "llama", "suppress_tokens": [0]}, "suppress_tokens"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(from_gguf, fields, words):
    with pytest.raises(ModelError, match=words):
        from_gguf(tokens=["a", "b"], **fields)

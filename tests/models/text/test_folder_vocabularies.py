"""Vocabularies from a Hugging Face checkpoint's files."""

from itertools import product

import anyio
import pytest
import tokenizers

from treadle import InvalidArgumentError
from treadle.models import ModelError, Tokenizer

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "A", "##b"]
BERT = {"config.json": {"model_type": "bert"}, "vocab.txt": "\n".join(WORDS) + "\n"}
GPT2 = {
    "config.json": {"model_type": "gpt2"},
    "vocab.json": {"a": 0, "Ġ": 1, "Ġa": 2, "Ċ": 3, "<|endoftext|>": 4},
    "merges.txt": "#version: 0.2\nĠ a\n",
}


def stored_bert():
    stored = tokenizers.BertWordPieceTokenizer({word: at for at, word in enumerate(WORDS)})
    stored.enable_truncation(3)
    stored.enable_padding(length=20)
    return stored


@pytest.mark.parametrize(
    ("files", "settings", "text", "ids"),
    [
        (BERT, {}, "Ab [MASK]", [2, 5, 9, 4, 3]),
        (BERT, {"do_lower_case": False}, "Ab", [2, 8, 9, 3]),
        (BERT, {"split_special_tokens": True}, "[MASK]", [2, 1, 1, 1, 3]),
        (BERT | {"added_tokens.json": {"new": 10}}, {}, "new", [2, 10, 3]),
        (BERT | {"special_tokens_map.json": {"cls_token": "c"}}, {}, "a", [7, 5, 3]),
        (BERT | {"tokenizer.json": stored_bert().to_str()}, {}, "a A", [2, 5, 5, 3]),
        (
            BERT | {"tokenizer.json": stored_bert().to_str()},
            {"do_lower_case": False},
            "A",
            [2, 8, 3],
        ),
        (GPT2, {}, "a a<|endoftext|>", [0, 2, 4]),
        (GPT2, {"add_prefix_space": True, "add_bos_token": True}, "a", [4, 2]),
        (GPT2, {"added_tokens_decoder": {5: {"content": "<x>", "lstrip": True}}}, "a <x>", [0, 5]),
    ],
)
def test_the_settings_decide_the_ids(from_folder, files, settings, text, ids):
    assert from_folder(files | {"tokenizer_config.json": settings}).encode_prompt(text) == ids


@pytest.mark.parametrize(
    ("model_type", "settings", "ids"),
    [
        ("llama", {}, [3, 0, 2]),
        ("llama", {"legacy": True}, [3, 0, 3]),
        ("llama", {"add_prefix_space": False}, [2, 0, 2]),
        ("mistral", {"legacy": True}, [2, 0, 2]),
    ],
)
def test_llamas_spaces_follow_its_class_and_mistrals_its_file(
    from_folder, model_type, settings, ids
):
    model = tokenizers.models.BPE({"<s>": 0, "▁": 1, "a": 2, "▁a": 3}, [("▁", "a")])
    settings = settings | {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>"}
    files = {"config.json": {"model_type": model_type}, "tokenizer_config.json": settings}
    tokenizer = from_folder(files | {"tokenizer.json": tokenizers.Tokenizer(model).to_str()})
    assert tokenizer.encode("a<s>a") == ids


def test_end_tokens_are_gathered_from_every_file(from_folder):
    files = {
        "generation_config.json": {"eos_token_id": [3]},
        "tokenizer_config.json": {"eos_token": {"content": "<done>"}},
    }
    assert from_folder(GPT2 | files).stop_ids == {3, 4, 5}


@pytest.mark.parametrize(("stated", "ids"), [(-1, {4}), ([-1, 3], {3, 4})])
def test_a_negative_end_token_stands_for_none(from_folder, stated, ids):
    assert from_folder(GPT2 | {"generation_config.json": {"eos_token_id": stated}}).stop_ids == ids


@pytest.mark.parametrize("stated", ["</s>", 2.5, True, [3, None], [[3]]])
def test_an_end_token_that_is_no_id_is_refused_by_name(from_folder, stated):
    with pytest.raises(ModelError, match=r"eos_token_id in generation_config\.json"):
        from_folder(GPT2 | {"generation_config.json": {"eos_token_id": stated}})


def test_a_byte_order_mark_and_crlf_change_nothing(from_folder):
    saving = {"encoding": "utf-8-sig", "newline": "\r\n"}
    gpt2 = from_folder(GPT2 | {"chat_template.jinja": "a\na a\n"}, **saving)
    assert gpt2.encode_chat([{"role": "user"}]) == [0, 3, 0, 2]
    assert from_folder(BERT, **saving).encode("[PAD] ab") == [0, 5, 9]
    assert from_folder({"tokenizer.json": stored_bert().to_str(True)}, **saving).encode("a") == [5]


def test_a_processors_template_serves_where_the_tokenizer_has_none(from_folder):
    files = GPT2 | {"chat_template.json": {"chat_template": "a"}}
    assert from_folder(files).encode_chat([{"role": "user"}]) == [0]
    files["tokenizer_config.json"] = {"chat_template": " a"}
    assert from_folder(files).encode_chat([{"role": "user"}]) == [2]


def test_tools_get_their_own_template(from_folder):
    named = {"default": "a", "tool_use": "{{ ' a' if tools }}"}
    templates = [{"name": name, "template": text} for name, text in named.items()]
    tokenizer = from_folder(GPT2 | {"tokenizer_config.json": {"chat_template": templates}})
    assert tokenizer.encode_chat([{"role": "user"}]) == [0]
    assert tokenizer.encode_chat([{"role": "user"}], [{"name": "f"}]) == [2]


@pytest.mark.parametrize("side", ["left", "right"])
def test_inputs_are_cut_as_the_tokenizers_library_cuts_them(from_folder, side):
    tokenizer = from_folder(BERT | {"tokenizer_config.json": {"truncation_side": side}})
    reference = tokenizers.Tokenizer.from_str(stored_bert().to_str())
    reference.no_padding()
    texts = [" ".join("abcacbb"[:length]) for length in range(8)]
    for first, second, limit in product(texts, [None, *texts], range(5, 12)):
        reference.enable_truncation(limit, direction=side)
        expected = reference.encode(first, second)
        item = first if second is None else (first, second)
        (found,) = tokenizer.encode_inputs([item], limit, truncate=True)
        assert (found.ids, found.type_ids) == (expected.ids, expected.type_ids)


@pytest.mark.parametrize(
    ("items", "words"),
    [
        (["a", "a b c"], "input 1 has 5 tokens, but the model takes at most 4"),
        ([("a", "b", "c")], "a text or a pair"),
        ([("a", None)], "must be a str"),
        ("a", "not one str"),
    ],
)
def test_a_bad_input_is_refused_with_its_cause(from_folder, items, words):
    with pytest.raises(InvalidArgumentError, match=words):
        from_folder(BERT).encode_inputs(items, 4, truncate=False)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"config.json": {}}, "no tokenizer.json"),
        ({"tokenizer.json": "{"}, "tokenizer.json is damaged"),
        (BERT | {"tokenizer_config.json": []}, "tokenizer_config.json must hold"),
        (BERT | {"tokenizer_config.json": {"tokenizer_class": "Mecab"}}, "class 'Mecab'"),
        ({name: GPT2[name] for name in ("config.json", "vocab.json")}, "no merges.txt"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(from_folder, files, words):
    with pytest.raises(ModelError, match=words):
        from_folder(files)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("openai-community/gpt2", [15496, 995]),
        ("sentence-transformers/all-MiniLM-L6-v2", [101, 7592, 2088, 102]),
    ],
)
def test_a_hub_model_gives_its_known_ids(name, ids):
    assert anyio.run(Tokenizer.load, name).encode_prompt("Hello world") == ids

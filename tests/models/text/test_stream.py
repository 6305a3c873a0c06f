"""Tokens to text, on a vocabulary of single bytes."""

import random

import pytest

from treadle import InvalidArgumentError

END = 257


def streamed(stream, ids):
    return [*map(stream.add, ids), stream.finish()]


def test_a_reply_is_decoded_in_whole_letters_without_control_tokens(of_bytes):
    ids = [*" é".encode(), END, *b"!"]
    assert streamed(of_bytes().stream(b"Say:"), ids) == [" ", "", "é", "", "!", ""]
    assert of_bytes().decode(ids, keep_control=True) == " é<|end|>!"


def test_any_bytes_stream_as_python_decodes_them_whole(of_bytes):
    tokenizer, draw = of_bytes(), random.Random(0)
    for _ in range(300):
        data = bytes(draw.choices("aé\ufffd🦙".encode(), k=draw.randint(0, 9)))
        assert "".join(streamed(tokenizer.stream(), data)) == data.decode(errors="replace")


def test_added_tokens_and_a_last_replacement_character_come_back(of_bytes):
    tokenizer = of_bytes(added=["Köln"])
    assert tokenizer.encode("Köln\ufffd") == [258, 0xEF, 0xBF, 0xBD]
    assert tokenizer.decode([258, 0xEF, 0xBF, 0xBD]) == "Köln\ufffd"


def test_a_reply_completes_a_letter_that_the_prompt_began(of_bytes):
    assert of_bytes().stream([0x61, 0xC3]).add(0xA9) == "é"


def test_only_what_may_begin_a_stop_string_is_held_back(of_bytes):
    assert streamed(of_bytes().stream(stop="ab"), b"xaaca") == ["x", "", "a", "ac", "", "a"]


def test_the_text_ends_before_the_first_stop_string(of_bytes):
    tokenizer, draw = of_bytes(), random.Random(0)
    for _ in range(500):
        text, *stops = ("".join(draw.choices("abé", k=length)) for length in (12, 3, 3))
        stream = tokenizer.stream(stop=stops)
        starts = [text.index(stop) for stop in stops if stop in text]
        assert "".join(streamed(stream, text.encode())) == text[: min(starts, default=None)]
        assert stream.stopped == bool(starts)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("<|end|>", "ab"), ("b<|end|>c", "a"), ("bc", "a"), ("<|end|>x", "abcd"), ("end", "abcd")],
)
def test_a_stop_string_may_spell_a_control_token(of_bytes, stop, expected):
    assert "".join(streamed(of_bytes().stream(stop=[stop]), [*b"ab", END, *b"cd"])) == expected


def test_a_padding_row_of_the_model_has_no_text(of_bytes):
    assert of_bytes().decode([0x61, 9999]) == "a"


def test_a_negative_id_and_an_empty_stop_string_are_refused(of_bytes):
    with pytest.raises(InvalidArgumentError, match="-1 is not a token id"):
        of_bytes().decode([-1])
    with pytest.raises(InvalidArgumentError, match="stop string"):
        of_bytes().stream(stop=[""])

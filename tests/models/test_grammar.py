"""Whatever a grammar's masks allow fits its schema. The draws here are random, with no model."""

import json

import jsonschema
import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers

from treadle.models import Tokenizer
from treadle.models.generation.grammar import Grammars, schema_grammar
from treadle.models.source import locate
from treadle_testkit import write_checkpoint

NAME = {"type": "string", "maxLength": 5}
SCHEMAS = [
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "string", "pattern": "^[a-c]{2}-ö[0-9]$"},
    {"enum": ["the name", "</s>", "Köln 🙂", None, 1.5]},
    {"type": "array", "items": {"anyOf": [NAME, {"type": "boolean"}]}, "maxItems": 3},
    {
        "$defs": {"name": NAME},
        "type": "object",
        "properties": {"name": {"$ref": "#/$defs/name"}, "the end": {"const": [1, {"a": "b"}]}},
        "required": ["name"],
        "additionalProperties": False,
    },
]


def write_sentencepiece(folder):
    """It puts a space before every text, and spells rare characters as bytes."""
    letters = [*'▁thenamd":,']
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("n", "a"), ('"', ":"), ("▁", '"')]
    tokens = ["<s>", "<pad>", "</s>", "<|turn|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += letters + ["".join(pair) for pair in merges]
    ids = {token: at for at, token in enumerate(tokens)}
    pipeline = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    pipeline.add_special_tokens(tokens[:4])
    pipeline.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    pipeline.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    pipeline.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp(request.param))
    if request.param == "sentencepiece":
        write_sentencepiece(folder)
    return Tokenizer.read(locate(folder))


def allowed_by(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def random_reply(grammar, tokenizer, random):
    reply = []
    while not reply or reply[-1] not in tokenizer.stop_ids:
        reply.append(int(random.choice(allowed_by(grammar.masks(reply, ())[0]))))
    return reply


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_reply_fits_its_schema(tokenizer, schema):
    grammars, random = Grammars(tokenizer, tokenizer.size), np.random.default_rng(0)
    texts = set()
    for _ in range(40):
        reply = random_reply(grammars.compile(schema_grammar(schema)), tokenizer, random)
        texts.add(text := tokenizer.decode(reply))
        jsonschema.validate(json.loads(text), schema)
    assert len(texts) >= 5


def test_a_guess_gets_the_mask_that_it_would_get_as_a_token(tokenizer):
    grammars, text = Grammars(tokenizer, tokenizer.size), schema_grammar(SCHEMAS[-1])
    for seed in range(10):
        reply = random_reply(grammars.compile(text), tokenizer, np.random.default_rng(seed))
        plain, guessing = grammars.compile(text), grammars.compile(text)
        expected = [plain.masks(reply[:end], ())[0] for end in range(len(reply))]
        for at in range(len(reply)):
            ahead = guessing.masks(reply[:at], [*reply[at:], 50, 2])
            np.testing.assert_array_equal(ahead[: len(reply) - at], expected[at:])

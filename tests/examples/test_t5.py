"""The example on the real model, which the first run downloads (310 MB)."""

import anyio
import pytest

import treadle
from t5 import MODEL, T5
from treadle.models import locate


def numbers(text):
    return list(map(int, text.split()))


# A sentence to translate and a question, and transformers' greedy answers in float32.
PROMPTS = (
    numbers("""
        13959 1566 12 2968 10 37 629 19 1627 6 11 82 4806 133 114 12 805 34 416 215 6 68 8 2137 65
        59 780 9986 8 2068 24 255 1622 16 8 2141 5 1
    """),
    [363, 19, 8, 1784, 13, 1410, 58, 1],
)
ANSWERS = [
    numbers("""
        644 4598 229 19250 6 64 3494 7672 6368 3 362 3 15 7 218 236 2522 9055 6 862 211 1925 3 547
        763 311 67 3 2 20181 7 288 7921 397 6 67 680 16 74 29488 3 13295 5 1
    """),
    [3, 40, 31, 106, 26, 60, 1],
]


async def answers(batches, quantize=None):
    async with treadle.registry.create("cpu") as backend:
        await backend.weights.load(locate(MODEL).download(), quantize=quantize)
        model = T5(backend, locate(MODEL))
        return [answer for batch in batches for answer in await model.generate(batch, 64)]


@pytest.mark.integration
def test_a_padded_batch_matches_transformers():
    assert anyio.run(answers, [PROMPTS]) == ANSWERS


@pytest.mark.integration
def test_a_quantized_answer_owes_nothing_to_its_batch():
    found = anyio.run(answers, [PROMPTS, PROMPTS[:1], PROMPTS[1:]], "q8_0")
    assert found[:2] == found[2:]

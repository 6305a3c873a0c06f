"""The example on the real model, which the first run downloads (550 MB)."""

import anyio
import pytest

import treadle
from gpt2 import GPT2, MODEL, PAGE_SIZE
from hub import locate

# "The best way to learn a new language is", and what transformers adds, greedily in float32.
PROMPT = [464, 1266, 835, 284, 2193, 257, 649, 3303, 318]
ANSWER = [284, 2193, 340, 422, 257, 6868, 10834, 13]
REFRAIN = [262, 3303, 286, 534, 3572, 13, 198, 198]
GREEDY = [*ANSWER, 198, 198, *PROMPT, *ANSWER, 14365, *REFRAIN, *[20238, *REFRAIN] * 4]


@pytest.mark.exhaustive
def test_greedy_tokens_match_transformers_across_a_page_boundary():
    assert len(PROMPT) < PAGE_SIZE < len(PROMPT + GREEDY)

    async def main():
        async with treadle.registry.create("cpu") as backend:
            model = GPT2(backend, locate(MODEL))
            await model.load()
            return [token async for token in model.stream(PROMPT, len(GREEDY))]

    assert anyio.run(main) == GREEDY

"""Running a decoder without the generation engine, and comparing it with what was recorded."""

import json
from functools import cache
from pathlib import Path

import anyio
import numpy as np

from treadle.models import Batch, Decoder, read_checkpoint
from treadle_testkit import MockBackend

RECORDING = Path(__file__).with_name("recorded.json")
PAGE_SIZE, PAGES = 16, 4


@cache
def recorded():
    return json.loads(RECORDING.read_text())


def sketch(logits):
    """32 sums of all the logits under random signs. Sketches are about as far apart as logits."""
    random = np.random.default_rng(0)
    rows, columns = (random.choice([-1.0, 1.0], (32, size)) for size in logits.shape)
    return ((rows @ logits.astype(np.float64)) * columns).sum(axis=1)


def distance(actual, expected):
    """As a share of the expected norm."""
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)


def error(logits, case):
    return distance(sketch(logits), recorded()["logits"][case])


def new_caches(model, sequences=1):
    shape = sequences * PAGES, PAGE_SIZE, model.sizes.kv_heads, model.sizes.head_dim
    factory = model.tensors.backend.factory
    return [factory.kv_cache(*shape, model.tensors.dtype) for _ in model.blocks]


def new_batch(backend, prompts, start=0, stop=None):
    """The same span of each prompt."""
    tokens = [
        (token, row, position, len(prompt))
        for row, prompt in enumerate(prompts)
        for position, token in list(enumerate(prompt))[start:stop]
    ]
    table = np.arange(len(prompts) * PAGES).reshape(-1, PAGES)
    return Batch(*map(backend.factory.from_numpy, (*np.array(tokens).T.copy(), table)))


def logits_of(source, *prompts, backend=None, **options):
    """Of all the prompts' tokens, from one batch. The backend is the mock, unless one is given."""
    checkpoint, backend = read_checkpoint(source, Decoder, **options), backend or MockBackend("cpu")

    async def run():
        async with backend, checkpoint.loaded(backend, progress=False) as model:
            caches = new_caches(model, len(prompts))
            return model.forward(new_batch(backend, prompts), caches).to_numpy()

    return anyio.run(run)

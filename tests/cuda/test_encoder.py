"""An `Encoder` with random weights, against the mock's NumPy."""

import numpy as np
import pytest

from treadle.models import Encoder
from treadle.models.encoding import passes
from treadle_testkit import MockBackend, write_checkpoint

pytestmark = pytest.mark.anyio

TEXTS = ["A loom.", "Rain", ""]


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float32", 1e-5), pytest.param("bfloat16", 2e-2, marks=pytest.mark.exhaustive)],
)
async def test_embeddings_match_numpy_in_a_batch_and_in_a_graph(
    backend, tmp_path, monkeypatch, dtype, tolerance
):
    monkeypatch.setattr(passes, "_WARMING_PASSES", [[2]])  # All of them take long to interpret.
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 9}
    folder = write_checkpoint(tmp_path, "bert", **sizes)
    async with MockBackend() as mock, Encoder(mock, folder) as reference:
        expected = await reference.embed(TEXTS)
    async with Encoder(backend, folder, dtype=dtype) as encoder:
        together = await encoder.embed(TEXTS)
        await encoder.embed(TEXTS[:1])
        replayed = await encoder.embed(TEXTS[:1])  # A lone text's second run is a graph.
    for got, right in (together, expected), (replayed, expected[:1]):
        assert np.linalg.norm(got - right) < tolerance * np.linalg.norm(right)

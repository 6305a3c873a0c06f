"""Embeddings, reranking and the list of models."""

import base64

import numpy as np
import openai
import pytest

from server.harness import clients, error_of
from treadle.models import Encoder

pytestmark = pytest.mark.anyio

TEXTS = ["looms and bees", "a", "rivers"]


async def test_embeddings_come_back_in_order_in_either_encoding(shared, mock_backend, folders):
    async with Encoder(mock_backend, folders["org/embedder"], progress=False) as encoder:
        expected = np.concatenate([await encoder.embed([text]) for text in TEXTS])
        ids = [tokens.ids.tolist() for tokens in await encoder.tokenize(TEXTS)]
    async with clients(shared.url) as (client, http):
        for given, rows in (TEXTS, expected), (TEXTS[1], expected[1:2]), (ids, expected):
            answer = await client.embeddings.create(
                model="org/embedder", input=given, encoding_format="float", dimensions=64
            )
            np.testing.assert_allclose([each.embedding for each in answer.data], rows, atol=1e-5)
        assert answer.usage.prompt_tokens == len("".join(TEXTS)) + 2 * len(TEXTS)
        raw = await http.post("/v1/embeddings", json={"input": "a", "encoding_format": "base64"})
        vector = np.frombuffer(base64.b64decode(raw.json()["data"][0]["embedding"]), "<f4")
        np.testing.assert_allclose(vector, expected[1], atol=1e-5)
    async with clients(shared.url, strict=False) as (client, _):  # It asks for base64, and decodes.
        answer = await client.embeddings.create(model="", input=TEXTS)
        np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"input": "x" * 300}),
        ("/v1/rerank", {"query": "q", "documents": ["x" * 298]}),
    ],
)
async def test_a_text_past_the_encoders_length_is_refused_unless_truncated(http, path, body):
    refused = await http.post(path, json=body)
    assert refused.status_code == 400
    assert all(count in error_of(refused).message for count in ("302", "256"))
    truncated = await http.post(path, json=body | {"truncate": True})
    assert truncated.json()["usage"]["total_tokens"] == 256


async def test_rerank_gives_the_best_documents_first(http, mock_backend, folders):
    async with Encoder(mock_backend, folders["ranker"], progress=False) as ranker:
        logits = (await ranker.score([("bees", text) for text in TEXTS]))[:, 0]
    order = sorted(range(3), key=lambda at: -logits[at])
    answer = (await http.post("/v1/rerank", json={"query": "bees", "documents": TEXTS})).json()
    assert [each["index"] for each in answer["results"]] == order
    scores = [each["relevance_score"] for each in answer["results"]]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits[order])), atol=1e-5)
    request = {"query": "bees", "documents": [{"text": text} for text in TEXTS], "top_n": 2}
    answer = (await http.post("/v1/rerank", json=request | {"return_documents": True})).json()
    assert [each["document"]["text"] for each in answer["results"]] == [TEXTS[i] for i in order[:2]]


async def test_models_are_listed_and_found_by_name(client):
    assert [each.id async for each in client.models.list()] == ["chat", "org/embedder", "ranker"]
    assert (await client.models.retrieve("org/embedder")).id == "org/embedder"
    with pytest.raises(openai.NotFoundError) as refusal:
        await client.models.retrieve("other")
    assert refusal.value.code == "model_not_found"

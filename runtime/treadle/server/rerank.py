"""`/v1/rerank`, in the form that Cohere's and Jina's clients send."""

from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from treadle.server import limits
from treadle.server.errors import Refusal
from treadle.server.fields import Fields, Items, ModelRequest
from treadle.server.reading import read_body
from treadle.server.responses import json_response
from treadle.server.service import Served

routes = APIRouter()

_OR_ITS_TEXT = BeforeValidator(lambda value: {"text": value} if isinstance(value, str) else value)


class Document(Fields):
    text: str


class RerankRequest(ModelRequest):
    query: str = Field(max_length=limits.QUERY_CHARACTERS)
    documents: Items[Annotated[Document, _OR_ITS_TEXT]] = Field(
        min_length=1, max_length=limits.TEXTS
    )
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    truncate: bool = False


@routes.post("/v1/rerank")
async def rerank(request: Request, service: Served) -> Response:
    body = await read_body(request, RerankRequest)
    able = {name: each for name, each in service.encoders.items() if each.can_score}
    name, encoder = service.choose(body.model, able, "rerank")
    if len(encoder.labels) != 1:
        message = f"the model {name!r} gives {len(encoder.labels)} scores, but ranking needs one"
        raise Refusal(400, message, "model")
    pairs = [(body.query, document.text) for document in body.documents]
    with service.metrics.counting_errors(), service.metrics.running():
        inputs = await encoder.tokenize(pairs, truncate=body.truncate)
        logits = await encoder.score(inputs)
    scores = encoder.activate(logits)[:, 0].tolist()

    def result(at: int) -> dict[str, Any]:
        document = {"document": body.documents[at]} if body.return_documents else {}
        return {"index": at, "relevance_score": scores[at], **document}

    # By the logits, since a sigmoid rounds the largest of them all to 1.
    best = np.argsort(-logits[:, 0], kind="stable")[: body.top_n].tolist()
    usage = {"total_tokens": sum(len(tokens.ids) for tokens in inputs)}
    return json_response({"model": name, "results": list(map(result, best)), "usage": usage})

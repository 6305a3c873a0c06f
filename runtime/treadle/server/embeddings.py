"""`/v1/embeddings`."""

import base64
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from anyio.to_thread import run_sync
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray
from pydantic import Field
from pydantic_core import to_json

from treadle import InvalidArgumentError
from treadle.models import Encoder
from treadle.server import limits
from treadle.server.errors import Refusal
from treadle.server.fields import ONE_OR_MANY, Items, ModelRequest, TextOrIds
from treadle.server.reading import read_body
from treadle.server.service import Served

routes = APIRouter()


class EmbeddingRequest(ModelRequest):
    input: Annotated[Items[TextOrIds], ONE_OR_MANY] = Field(min_length=1, max_length=limits.TEXTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    # These are not OpenAI's.
    truncate: bool = False
    prompt_name: str | None = None


@routes.post("/v1/embeddings")
async def embed(request: Request, service: Served) -> Response:
    body = await read_body(request, EmbeddingRequest)
    able = {name: each for name, each in service.encoders.items() if not each.can_score}
    name, encoder = service.choose(body.model, able, "embed")
    if body.dimensions not in (None, encoder.dimensions):
        message = f"dimensions: this model's vectors have {encoder.dimensions}. Leave it out"
        raise Refusal(400, message, "dimensions")
    await _check_ids(body.input, encoder)
    with service.metrics.counting_errors(), service.metrics.running():
        inputs = await encoder.tokenize(
            body.input, truncate=body.truncate, prompt_name=body.prompt_name
        )
        vectors = await encoder.embed(inputs)
    count = sum(len(tokens.ids) for tokens in inputs)
    data = await run_sync(_data, vectors, body.encoding_format)
    usage = {"prompt_tokens": count, "total_tokens": count}
    content = b'{"object":"list","model":%b,"usage":%b,"data":[%b]}'
    return Response(content % (to_json(name), to_json(usage), data), media_type="application/json")


async def _check_ids(inputs: Sequence[str | list[int]], encoder: Encoder) -> None:
    """Some clients send the ids of OpenAI's tokenizer, which would give a meaningless vector."""
    if all(isinstance(each, str) for each in inputs):
        return
    try:
        (empty,) = await encoder.tokenize([""], prompt="")
    except InvalidArgumentError:  # This model has no special tokens to know its ids by.
        return
    special = empty.ids.tolist()
    for at, ids in enumerate(inputs):
        if not ids or isinstance(ids, str):
            continue
        if ids[0] != special[0] and ids[-1] != special[-1]:
            raise Refusal(
                400,
                f"input {at} lacks the ids {special} that this model's tokenizer puts around a "
                "text, so it may be another tokenizer's. Send text: in LangChain, set "
                "check_embedding_ctx_length=False",
                "input",
            )


def _data(vectors: NDArray[np.float32], encoding: str) -> bytes:
    """A vector at a time, since one call for them all would keep the loop waiting."""

    def encoded(vector: NDArray[np.float32]) -> object:
        if encoding == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    return b",".join(
        to_json({"object": "embedding", "index": at, "embedding": encoded(vector)})
        for at, vector in enumerate(vectors)
    )

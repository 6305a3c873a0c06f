"""The routes that describe the server: its models, health, status and metrics."""

from collections import Counter
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from treadle.server.errors import Refusal, describe
from treadle.server.responses import json_response
from treadle.server.service import Served

routes = APIRouter()
open_routes = APIRouter()
"""These need no key."""


def _card(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "treadle"}


@routes.get("/v1/models")
async def list_models(service: Served) -> Response:
    return json_response({"object": "list", "data": [_card(name) for name in service.models]})


@routes.get("/v1/models/{name:path}")
async def one_model(name: str, service: Served) -> Response:
    service.require(name)
    return json_response(_card(name))


@open_routes.get("/health")
async def health(service: Served) -> Response:
    if service.backend.status().is_ready:
        return json_response({"ready": True})
    status, body = describe(Refusal(503, "the device is lost. Restart the server"))
    return json_response({"ready": False, **body}, status)


@routes.get("/status")
async def status(service: Served) -> Response:
    chat = Counter[str]()
    for model in service.language_models.values():
        chat.update(model.status()._asdict())
    embeddings = {"queued": sum(encoder.queued for encoder in service.encoders.values())}
    backend = service.backend.status().model_dump(mode="json")
    return json_response({"backend": backend, "chat": chat, "embeddings": embeddings})


@routes.get("/metrics")
async def metrics(service: Served) -> Response:
    return Response(generate_latest(service.metrics), media_type=CONTENT_TYPE_LATEST)

"""A response in JSON."""

from typing import Any

from fastapi import Response
from pydantic_core import to_json  # Several times as fast as the json module, on floats most.


def json_response(payload: Any, status: int = 200) -> Response:
    return Response(to_json(payload), status, media_type="application/json")

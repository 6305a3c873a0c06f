"""Every error as a status, and a body in OpenAI's form."""

from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from treadle import TreadleError, UnsupportedError
from treadle.server.responses import json_response
from treadle.serving import http_status

_CODES = {
    400: "invalid_request",
    401: "invalid_api_key",
    404: "not_found",
    405: "method_not_allowed",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    503: "service_unavailable",
}
_ROUTES = "Use /v1/chat/completions, /v1/completions, /v1/embeddings, /v1/rerank or /v1/models"


class Refusal(HTTPException):
    """A request that is not served. `param` names the field at fault."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body. An unforeseen error's text is for the log, not for the client."""
    param = code = None
    if isinstance(error, Refusal):
        param, code = error.param, error.code
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, UnsupportedError):  # The model cannot do what was asked of it.
        status, message = 400, str(error)
    elif isinstance(error, TreadleError):
        status, message = http_status(error), str(error)
    else:
        status, message = 500, "the server failed, and its log says why"
    fields = {
        "message": message,
        "type": "invalid_request_error" if status < 429 else "server_error",
        "param": param,
        "code": code or _CODES.get(status, "internal_error"),
    }
    return status, {"error": fields}


async def _answer(request: Request, error: Exception) -> Response:
    if type(error) is HTTPException and error.status_code == 404:  # The router's, with no cause.
        error = Refusal(404, f"there is no route {request.url.path[:200]!r}. {_ROUTES}")
    status, body = describe(error)
    response = json_response(body, status)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response


def answer_errors(app: FastAPI) -> None:
    # Starlette raises a plain Exception again once it is answered, so that the server logs it.
    for kind in HTTPException, TreadleError, Exception:
        app.add_exception_handler(kind, _answer)

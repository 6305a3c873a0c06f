"""What ties tensor work to an HTTP request, in any ASGI framework."""

from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any, TypeAlias

import anyio

from treadle.serving.errors import OverloadedError
from treadle.serving.tasks import background
from treadle_interfaces import (
    BackendUnavailableError,
    DeviceLostError,
    InvalidArgumentError,
    JobCancelledError,
    NotInitializedError,
    OutOfMemoryError,
)

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]

_BODY_MESSAGES = "http.response.body", "http.response.pathsend", "http.response.zerocopysend"
_CLIENT_LEFT = 499
"""The status that nginx logs for a client that closed its request."""
_STATUSES: dict[type[BaseException], int] = {
    InvalidArgumentError: 400,
    OverloadedError: 429,
    BackendUnavailableError: 503,
    DeviceLostError: 503,
    JobCancelledError: 503,
    NotInitializedError: 503,
    OutOfMemoryError: 503,
}


def http_status(error: BaseException) -> int:
    """400 for bad input, 429 for overload, 503 for a lack of memory or of a backend, else 500."""
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


class _Response:
    """Passes a handler's messages on, and notes how far its response has come."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.started = self.complete = self._has_trailers = False

    async def send(self, message: Message) -> None:
        # Noted before sending, since the server may report a disconnect before `send` returns.
        self.complete |= self._is_last(message)
        await self._send(message)
        if message["type"] == "http.response.start":
            self.started, self._has_trailers = True, message.get("trailers", False)

    def _is_last(self, message: Message) -> bool:
        if message["type"] == "http.response.trailers":
            return not message.get("more_trailers")
        ends_body = message["type"] in _BODY_MESSAGES and not message.get("more_body")
        return ends_body and not self._has_trailers


class CancelOnDisconnect:
    """Middleware that cancels a request's handler, and so its jobs, when the client leaves.

    If the handler had not begun its response, the middleware around this one sees status 499.
    """

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        forward, inbox = anyio.create_memory_object_stream[Message](1)
        response, client_left = _Response(send), False

        async def listen(handler: anyio.CancelScope) -> None:
            nonlocal client_left
            while True:
                message = await receive()
                # Servers also report a disconnect after a whole response, when cleanup may remain.
                if message["type"] == "http.disconnect" and not response.complete:
                    client_left = True
                    return handler.cancel()
                await forward.send(message)

        with forward, inbox:
            async with background() as tasks:
                tasks.start_soon(listen, tasks.cancel_scope)
                await self._app(scope, inbox.receive, response.send)
        if client_left and not response.started:
            # Nobody will read this, but outer middleware takes a missing response for a bug.
            with suppress(OSError):  # What ASGI lets a server raise on a closed connection.
                await send({"type": "http.response.start", "status": _CLIENT_LEFT, "headers": []})
                await send({"type": "http.response.body", "body": b""})
        return None

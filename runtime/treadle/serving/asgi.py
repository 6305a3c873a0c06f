"""What ties tensor work to an HTTP request, in any ASGI framework."""

from collections.abc import Awaitable, Callable, MutableMapping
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


class CancelOnDisconnect:
    """Middleware that cancels a request's handler, and so its jobs, when the client leaves."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        forward, inbox = anyio.create_memory_object_stream[Message](1)
        answered = False

        async def listen(handler: anyio.CancelScope) -> None:
            while True:
                message = await receive()
                # Servers also report a disconnect after a whole response, when cleanup may remain.
                if message["type"] == "http.disconnect" and not answered:
                    return handler.cancel()
                await forward.send(message)

        async def respond(message: Message) -> None:
            nonlocal answered
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        with forward, inbox:
            async with background() as tasks:
                tasks.start_soon(listen, tasks.cancel_scope)
                await self._app(scope, inbox.receive, respond)
        return None

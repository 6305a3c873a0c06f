"""A response of server-sent events, which several tasks may write to."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from treadle import TreadleError
from treadle.server.errors import describe

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds events back.
]


class Events:
    """The status goes out with the first event, so an error before that gets its own."""

    def __init__(self, send: Send) -> None:
        self._send, self._turn = send, anyio.Lock(fast_acquire=True)
        self.started = False

    async def send(self, payload: dict[str, Any]) -> None:
        # JSON escapes line breaks, so no text can end an event early.
        await self.write(to_json(payload))

    async def write(self, data: bytes, last: bool = False) -> None:
        async with self._turn:
            if not self.started:
                self.started = True
                start = {"type": "http.response.start", "status": 200, "headers": [*_HEADERS]}
                await self._send(start)
            body = b"data: %b\n\n" % data
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})


class EventResponse(Response):
    """Runs `produce`. An error after the first event is sent as the last."""

    def __init__(self, produce: Callable[[Events], Awaitable[None]]) -> None:
        super().__init__()
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = Events(send)
        try:
            await self._produce(events)
        except Exception as error:
            if not events.started:
                raise
            await events.write(to_json(describe(error)[1]), last=True)
            if not isinstance(error, TreadleError):
                raise
        else:
            await events.write(b"[DONE]", last=True)

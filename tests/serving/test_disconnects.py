import anyio
import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from treadle.serving import CancelOnDisconnect

pytestmark = pytest.mark.anyio

SCOPE = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}


def message(kind, **fields):
    return {"type": f"http.response.{kind}", **fields}


START, START_WITH_TRAILERS = message("start", status=200), message("start", trailers=True)


class Connection:
    """A server's side of one request. Sending after `closed` raises, if it is `strict`."""

    def __init__(self, strict=False):
        self.closed, self._strict = anyio.Event(), strict
        self._unread = [{"type": "http.request"}]

    async def receive(self):
        if self._unread:
            return self._unread.pop()
        await self.closed.wait()
        return {"type": "http.disconnect"}

    async def send(self, message):
        if self._strict and self.closed.is_set():
            raise OSError("the client has left")

    async def serve(self, app):
        with anyio.fail_after(60):
            await app(dict(SCOPE), self.receive, self.send)


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_client_that_leaves_is_a_quiet_cancel_inside_other_middleware(streaming):
    app, connection, statuses = FastAPI(), Connection(), []

    async def abandoned():
        connection.closed.set()
        await anyio.sleep_forever()

    async def chunks():
        yield b"first"
        await abandoned()

    @app.get("/")
    async def handler():
        return StreamingResponse(chunks()) if streaming else await abandoned()

    app.add_middleware(CancelOnDisconnect)

    @app.middleware("http")
    async def log(request, call_next):
        response = await call_next(request)
        statuses.append(response.status_code)
        return response

    await connection.serve(app)
    assert statuses == [200 if streaming else 499]


async def test_a_cancel_is_quiet_on_a_server_that_refuses_to_send_afterwards():
    connection = Connection(strict=True)
    connection.closed.set()
    await connection.serve(CancelOnDisconnect(lambda *_: anyio.sleep_forever()))


@pytest.mark.parametrize(
    ("messages", "complete"),
    [
        ([START, message("body")], True),
        ([START, message("pathsend", path="/file")], True),
        ([START, message("zerocopysend", file=3)], True),
        ([START_WITH_TRAILERS, message("body"), message("trailers")], True),
        ([START_WITH_TRAILERS, message("pathsend"), message("trailers")], True),
        ([START, message("body", more_body=True)], False),
        ([START, message("zerocopysend", file=3, more_body=True)], False),
        ([START_WITH_TRAILERS, message("body")], False),
        ([START_WITH_TRAILERS, message("body"), message("trailers", more_trailers=True)], False),
    ],
)
async def test_work_after_a_response_runs_only_if_the_response_was_complete(messages, complete):
    connection, finished = Connection(), []

    async def app(scope, receive, send):
        await receive()
        for each in messages:
            await send(each)
        connection.closed.set()
        await receive()
        finished.append(True)

    await connection.serve(CancelOnDisconnect(app))
    assert bool(finished) == complete

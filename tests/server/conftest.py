from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from server.harness import clients, listening, tiny_app, write_models
from treadle.models import LanguageModel
from treadle_testkit import MockBackend, script_reply


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def shared(folders):
    """One server on the mock GPU, with all three models."""
    app = tiny_app(backend := MockBackend(), folders)
    with listening(app) as url:
        yield SimpleNamespace(url=url, backend=backend, llm=app.state.service.models["chat"])


@pytest.fixture
async def both(shared):
    async with clients(shared.url) as pair:
        yield pair
    shared.backend.script.clear()


@pytest.fixture
def client(both):
    return both[0]


@pytest.fixture
def http(both):
    return both[1]


@pytest.fixture
def reply_with(shared, both):
    return lambda reply: script_reply(shared.backend, shared.llm, reply)


@pytest.fixture
async def llm(mock_backend, folders):
    """The served model, without a server."""
    async with LanguageModel(mock_backend, folders["chat"], slots=1, warm=False) as model:
        yield model


@pytest.fixture
def serving(folders):
    """A server of the test's own, with the chat model alone."""

    @asynccontextmanager
    async def serve(backend, **options):
        with listening(tiny_app(backend, {"chat": folders["chat"]}, **options)) as url:
            async with clients(url) as pair:
                yield pair

    return serve

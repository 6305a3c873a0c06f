"""The application, and its life."""

import gc
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from fastapi import Depends, FastAPI

from treadle import ComputeBackend
from treadle.server import chat, completions, embeddings, monitoring, rerank
from treadle.server.auth import RequireKey
from treadle.server.errors import answer_errors
from treadle.server.service import Model, Service
from treadle.serving import CancelOnDisconnect

_SWITCH_SECONDS = 0.0005
"""The loop gives up the GIL at each socket call, and may wait this long to get it back."""


def create_app(
    backend: ComputeBackend, models: Mapping[str, Model], *, api_key: str | None = None
) -> FastAPI:
    """Serve each of `models` under its name. They are on `backend`, and not yet entered.

    With an `api_key`, every route but `/health` needs it. The application's lifespan is `running`.
    """
    app = FastAPI(title="Treadle", lifespan=running, openapi_url=None)
    app.state.service = Service(backend, models)
    guards = [] if api_key is None else [Depends(RequireKey(api_key))]
    for module in chat, completions, embeddings, rerank, monitoring:
        app.include_router(module.routes, dependencies=guards)
    app.include_router(monitoring.open_routes)
    app.add_middleware(CancelOnDisconnect)
    answer_errors(app)
    return app


@asynccontextmanager
async def running(app: FastAPI) -> AsyncIterator[None]:
    """Start an application's backend and load its models. Leaving frees them and shuts it down.

    A mounted application is given no lifespan, so enter this in that of the one around it.
    """
    service: Service = app.state.service
    async with AsyncExitStack() as stack:
        await service.backend.initialize()
        stack.push_async_callback(service.backend.shutdown)
        for model in service.models.values():
            await stack.enter_async_context(model)
        stack.enter_context(_favouring_the_loop())
        service.is_running = True
        try:
            yield
        finally:
            service.is_running = False


@contextmanager
def _favouring_the_loop() -> Iterator[None]:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    gc.freeze()  # Or each full collection stalls the loop, to walk what loading made.
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(usual)

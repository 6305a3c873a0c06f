import pytest_asyncio

import treadle


@pytest_asyncio.fixture
async def backend():
    async with treadle.registry.create("cpu", memory_limit="64MiB") as backend:
        yield backend

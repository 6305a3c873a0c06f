"""Needs only Treadle and pytest: no GPU, and no conftest."""

import anyio
import numpy as np
import pytest
from classifier import Classifier, serve

import treadle

pytestmark = pytest.mark.anyio

# Token i votes for class i, so a text's class is its commonest token.
WEIGHTS = {"embed": np.eye(3, 256), "head": np.eye(3, 256)}
TEXTS, CLASSES = [[2, 2, 0], [0, 1, 1]], [2, 1]


async def test_texts_get_their_commonest_token(each_backend, leak_check):
    for name, array in WEIGHTS.items():
        each_backend.weights.put(name, array)
    assert await Classifier(each_backend).classify(TEXTS) == CLASSES


async def test_a_batch_is_one_product_and_one_download(mock_cuda):
    async with serve(WEIGHTS) as service:
        await service.classify(TEXTS)
    mock_cuda.calls.assert_called("linear", times=1, weight="head", shapes=[(2, 256), (3, 256)])
    mock_cuda.calls.assert_called("download", times=1)


@pytest.mark.mock_options(memory_limit="128KiB")
async def test_a_batch_too_large_for_memory_is_split(mock_cuda, leak_check):
    async with serve(WEIGHTS) as service:
        assert await service.classify(TEXTS * 32) == CLASSES * 32
    assert mock_cuda.calls.count("linear") > 1


async def test_an_unknown_token_fails_only_its_own_request(mock_cuda):
    async with serve(WEIGHTS) as service:
        with pytest.raises(treadle.OutOfRangeError):
            await service.classify([[7]])
        assert await service.classify(TEXTS) == CLASSES


async def test_a_lost_gpu_fails_the_health_check(mock_cuda):
    mock_cuda.script.fail("linear", "device_lost", nth=2)
    async with serve(WEIGHTS) as service:
        await service.classify(TEXTS)
        assert service.healthy
        with pytest.raises(treadle.DeviceLostError):
            await service.classify(TEXTS)
        assert not service.healthy


async def test_a_client_that_hangs_up_stops_its_work(mock_cuda, leak_check):
    gate = mock_cuda.script.gate("embedding")
    async with serve(WEIGHTS) as service, anyio.create_task_group() as requests:
        requests.start_soon(service.classify, TEXTS)
        await gate.reached()
        requests.cancel_scope.cancel()
    mock_cuda.calls.assert_not_called("linear")


async def test_a_stuck_gpu_misses_the_deadline(mock_cuda):
    mock_cuda.script.gate("embedding")
    async with serve(WEIGHTS) as service:
        with pytest.raises(TimeoutError):
            await service.classify(TEXTS, deadline=0.01)


@pytest.mark.mock_options(unavailable="no NVIDIA driver was found")
async def test_startup_says_why_there_is_no_gpu(mock_cuda):
    with pytest.raises(treadle.BackendUnavailableError, match="driver"):
        async with serve(WEIGHTS):
            pass


@pytest.mark.treadle_gpu
async def test_a_real_gpu_agrees():
    async with serve(WEIGHTS) as service:
        assert await service.classify(TEXTS) == CLASSES

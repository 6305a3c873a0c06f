"""`mock_cuda` as a machine with two GPUs."""

import pytest

import treadle
from treadle import BackendRequirements, registry

pytestmark = [pytest.mark.anyio, pytest.mark.mock_options(device_count=2)]


@pytest.fixture
async def backends(mock_cuda):
    async with registry.create("cuda:0") as first, registry.create("cuda:1") as second:
        mock_cuda.calls.clear()
        yield first, second


async def test_both_are_found(mock_cuda):
    assert registry.create("cuda").device_count() == 2
    found = await registry.probe()
    assert found["cuda"].capabilities.supported_devices == ("cuda:0", "cuda:1")
    async with await registry.select(BackendRequirements(device="cuda:1")) as backend:
        assert backend.factory.ones(1).device == "cuda:1"


@pytest.mark.parametrize("device", ["cuda:2", "cuda:99"])
async def test_any_other_is_refused(mock_cuda, device):
    with pytest.raises(treadle.BackendUnavailableError, match=f"no device {device}"):
        await registry.create(device).initialize()
    with pytest.raises(treadle.DeviceError, match="device_count"):
        mock_cuda.device(device)


async def test_a_fault_hits_only_its_own_gpu(mock_cuda, backends):
    first, second = backends
    mock_cuda.device("cuda:1").script.fail("exp", "device_lost", nth=1)
    first.script.clear()
    assert first.ops.exp(first.factory.zeros(1)).tolist() == [1]
    with pytest.raises(treadle.DeviceLostError):
        second.ops.exp(second.factory.zeros(1))
    assert (first.status().is_ready, second.status().is_ready) == (True, False)


async def test_each_has_its_own_log(mock_cuda, backends):
    first, second = backends
    first.factory.from_numpy([1.0])
    second.factory.from_numpy([1.0]).tolist()
    assert [call.op for call in first.calls] == ["upload"]
    assert [call.op for call in mock_cuda.device("cuda:1").calls] == ["upload", "download"]
    second.calls.clear()
    assert (len(first.calls), len(second.calls), len(mock_cuda.calls)) == (1, 0, 1)


async def test_the_shared_script_and_log_cover_both(mock_cuda, backends):
    mock_cuda.script.returns("exp", 7)
    assert [each.ops.exp(each.factory.zeros(1)).item() for each in backends] == [7, 7]
    assert [call.device for call in mock_cuda.calls.find("exp")] == ["cuda:0", "cuda:1"]
    assert mock_cuda.backends == list(backends)


async def test_a_backend_follows_the_gpu_that_initialize_chose(mock_cuda):
    mock_cuda.device("cuda:0").script.fail("initialize", "unavailable")
    backend = registry.create("cuda")
    await backend.initialize("cuda:1")
    backend.calls.assert_called("initialize", device="cuda:1")
    mock_cuda.device("cuda:0").calls.assert_not_called("initialize")

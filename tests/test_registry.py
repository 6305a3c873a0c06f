import logging
import threading
from functools import partial

import pytest

import treadle
from treadle import BackendRequirements, BackendUnavailableError, registry
from treadle_testkit import MockBackend


@pytest.fixture(autouse=True)
def no_real_devices(isolated_registry):
    registry.register("cpu", partial(MockBackend, "cpu", name="cpu"), replace=True)
    registry.register("cuda", partial(MockBackend, name="cuda", unavailable="no driver"), True)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a distribution with these entry points on the path."""

    def install(name, *points):
        folder = tmp_path / f"{name}-1.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (folder / "entry_points.txt").write_text("\n".join(["[treadle.backends]", *points]))
        monkeypatch.syspath_prepend(tmp_path)
        registry._entry_points.cache_clear()

    yield install
    registry._entry_points.cache_clear()


def test_create_passes_options_and_touches_no_device():
    registry.register("Fake", MockBackend)
    backend = registry.create("FAKE", memory_limit="1MiB")
    assert backend.capabilities().total_memory == 2**20
    assert len(backend.calls) == 0


@pytest.mark.mock_options(device_count=3)
def test_a_device_may_follow_the_name(mock_cuda):
    assert registry.create("cuda:2").engine.device == "cuda:2"


@pytest.mark.mock_options(device_count=2)
def test_a_device_that_is_missing_is_not_available(mock_cuda):
    assert registry.is_available("cuda:1")
    assert registry.examine("cuda:2").reason.endswith("no such device. Use cuda:0, cuda:1")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(BackendUnavailableError, match=r"tpu: no such backend.*cpu, cuda"):
        registry.create("tpu")
    assert not registry.is_available("tpu")


def test_the_mock_is_never_offered_unasked():
    assert "mock" not in registry.names()


def test_a_name_is_never_replaced_silently():
    with pytest.raises(treadle.InvalidArgumentError, match="replace=True"):
        registry.register("CPU", MockBackend)


@pytest.mark.parametrize(("name", "factory"), [("", MockBackend), ("a:b", MockBackend), ("a", 3)])
def test_register_refuses_bad_arguments(name, factory):
    with pytest.raises(treadle.InvalidArgumentError):
        registry.register(name, factory)


def test_entry_points_are_imported_only_when_created(install):
    install("plug", "good = treadle_testkit:MockBackend", "bad = no_such_module:Backend")
    assert {"good", "bad"} <= set(registry.names())
    assert isinstance(registry.create("good"), MockBackend)
    with pytest.raises(BackendUnavailableError, match="importing no_such_module:Backend failed"):
        registry.create("bad")


def test_entry_points_cannot_take_a_name_that_is_in_use(install, caplog):
    install("one", "cpu = one:Backend", "twin = one:Backend")
    install("two", "twin = two:Backend")
    with caplog.at_level(logging.WARNING), pytest.raises(BackendUnavailableError, match="both"):
        registry.create("twin")
    assert "'cpu' is taken" in caplog.text


@pytest.mark.anyio
async def test_probe_gives_capabilities_or_the_reason():
    registry.register("crashing", lambda: 1 / 0)
    found = await registry.probe()
    assert found["cpu"].available
    assert found["cpu"].capabilities.supported_devices == ("cpu",)
    assert found["cuda"].reason == "cuda: no driver"
    assert found["crashing"].reason == "crashing: ZeroDivisionError: division by zero"


@pytest.mark.anyio
async def test_probe_does_not_wait_for_a_hung_driver():
    release = threading.Event()
    registry.register("hung", lambda: release.wait(30))
    found = await registry.probe(time_limit=0.05)
    release.set()
    assert found["hung"].reason == "hung: gave no answer within 0.05 s"


@pytest.mark.anyio
async def test_select_prefers_an_accelerator_that_fits():
    assert (await registry.select()).name == "cpu"
    registry.register("old", partial(MockBackend, gpu="t4", name="old"))
    chosen = await registry.select()
    assert (chosen.name, chosen.status().is_initialized) == ("old", False)
    assert (await registry.select(BackendRequirements(features=["bf16"]))).name == "cpu"
    assert (await registry.select(BackendRequirements(accelerated=False))).name == "cpu"


@pytest.mark.anyio
async def test_select_gives_the_device_that_was_asked_for():
    two = {"supported_devices": ["cuda:0", "cuda:1"]}
    registry.register("pair", partial(MockBackend, capabilities=two))
    async with await registry.select(BackendRequirements(device="cuda:1")) as backend:
        assert backend.factory.ones(1).device == "cuda:1"


@pytest.mark.anyio
async def test_select_explains_why_nothing_fits():
    with pytest.raises(BackendUnavailableError) as caught:
        await registry.select(BackendRequirements(accelerated=True, features=["custom_kernels"]))
    assert "cpu: needs an accelerator, has cpu; lacks feature custom_kernels" in str(caught.value)
    assert "cuda: no driver" in str(caught.value)


@pytest.mark.anyio
async def test_a_backend_asked_for_by_name_never_falls_back():
    with pytest.raises(BackendUnavailableError, match="no driver"):
        await registry.create("cuda").initialize()

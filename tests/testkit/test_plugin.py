"""The plugin as another project meets it: found on install, with no conftest."""

import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(pytester):
    def run(*options, ini=""):
        pytester.makeini(f"[pytest]\nasyncio_default_fixture_loop_scope = function\n{ini}")
        return pytester.runpytest_subprocess("-W", "error", "--strict-markers", "-rs", *options)

    return run


def test_a_project_that_does_not_use_it_is_not_disturbed(pytester, run):
    pytester.makepyfile("""
        import sys, pytest

        @pytest.mark.gpu
        def test_own_marker():
            assert "treadle_testkit.plugin" in sys.modules
            assert not {"numpy", "pydantic", "treadle"} & set(sys.modules)
    """)
    run(ini="markers = gpu: this project's own").assert_outcomes(passed=1)


def test_a_failing_test_marked_gpu_still_fails(pytester):
    pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
    pytester.makepyfile("""
        import pytest

        @pytest.mark.gpu
        def test_broken():
            raise AssertionError
    """)
    pytester.runpytest_subprocess().assert_outcomes(failed=1)


def test_mock_cuda_ends_with_its_test_whatever_a_project_calls_its_fixtures(pytester, run):
    pytester.makepyfile("""
        import pytest, treadle

        @pytest.fixture
        def isolated_registry():
            pass

        def test_with(mock_cuda):
            pass

        def test_without():
            assert type(treadle.registry.create("cuda")).__name__ == "CudaBackend"
    """)
    run().assert_outcomes(passed=2)


def test_the_service_example_passes_as_it_is(pytester, run):
    shutil.copytree(EXAMPLES / "service", pytester.path, dirs_exist_ok=True)
    result = run()
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] >= 18


@pytest.mark.integration
def test_the_failover_example_passes_as_it_is(pytester, run):
    shutil.copytree(EXAMPLES / "failover", pytester.path, dirs_exist_ok=True)
    run().assert_outcomes(passed=3)


@pytest.mark.parametrize("mode", ["strict", "auto"])
def test_fixtures_suit_pytest_asyncio(pytester, run, mode):
    pytester.makepyfile("""
        import pytest, treadle

        @pytest.mark.asyncio
        async def test_mock(mock_backend, leak_check):
            x = await mock_backend.run(mock_backend.factory.ones, 2)
            assert x.device == "cuda:0"

        @pytest.mark.asyncio
        async def test_select(mock_cuda):
            assert await treadle.registry.select() in mock_cuda.backends
    """)
    run(f"--asyncio-mode={mode}").assert_outcomes(passed=2)


def test_leaks_fail_and_missing_gpus_skip_with_the_reason(pytester, run):
    pytester.makepyfile("""
        import anyio, pytest, treadle
        from treadle_testkit import StandIn

        treadle.registry.register("cuda", StandIn("cuda", unavailable="no driver"), replace=True)
        kept = []

        def test_leaks(leak_check, mock_backend):
            kept.append(mock_backend.factory.ones(1024))

        def test_leaks_past_shutdown(mock_cuda, leak_check):
            backend = treadle.registry.create("cuda")
            anyio.run(backend.initialize)
            kept.append(backend.factory.ones(32))
            anyio.run(backend.shutdown)

        @pytest.mark.treadle_gpu
        def test_gpu():
            raise AssertionError

        def test_each(each_backend):
            assert each_backend.status().is_ready
    """)
    result = run()
    result.assert_outcomes(passed=4, errors=2, skipped=2)
    result.stdout.fnmatch_lines(
        ["*4096 bytes leaked*", "*128 bytes leaked*", "SKIP*cuda: no driver"]
    )

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import treadle
from treadle_testkit import (
    GPUS,
    MockBackend,
    MockTensor,
    MockTensorFactory,
    assert_close,
    no_leaks,
    random_quantized,
)


class TestTensorsWithNoBackend:
    def test_they_hold_real_values(self):
        x = MockTensor.from_f32([1, 2, 3, 4, 5, 6], (2, 3), device="cuda:1")
        assert isinstance(x, treadle.TensorLike)
        assert (x.narrow(1, 1, 2) + MockTensor.zeros(2, device="cuda:1")).tolist() == [
            [2, 3],
            [5, 6],
        ]
        assert MockTensor.from_u32([2**24 + 1, 2**32 - 1], 2).tolist() == [2**24 + 1, 2**32 - 1]

    def test_they_move_with_their_data(self, mock_backend):
        x = MockTensor.from_f32([1, 2], 2).to_device("cuda:3")
        moved = x.to_device("cuda:0"), x.to_cpu().to_device("cuda:2"), x.to_device("cpu")
        assert [each.device for each in (x, *moved)] == ["cuda:3", "cuda:0", "cuda:2", "cpu"]
        assert [each.tolist() for each in (*moved, x.to_device(mock_backend))] == [[1, 2]] * 4

    def test_they_keep_a_devices_rules(self, mock_backend):
        x = MockTensor.zeros(1, device="cuda:0")
        for misuse in np.asarray, MockTensor.zeros(1).__add__, mock_backend.ops.exp:
            with pytest.raises(treadle.DeviceError):
                misuse(x)

    def test_the_factory_serves_any_device(self):
        factory = MockTensorFactory("cuda:0")
        assert isinstance(factory, treadle.TensorFactory)
        assert (factory.ones(1).device, factory.ones(1, device="cpu").device) == ("cuda:0", "cpu")
        assert factory.kv_cache(2, 4, 1, 8, device="cuda:5").device == "cuda:5"
        assert factory.from_dlpack(factory.full(2, 3)).tolist() == [3, 3]

    def test_random_fills_differ_but_repeat_from_run_to_run(self):
        def fills(seed):
            factory = MockTensorFactory(seed=seed)
            return [factory.normal(8).tolist() for _ in range(2)]

        assert fills(1) == fills(1) != fills(2)
        assert len({*fills(1)[0], *fills(1)[1]}) == 16


class TestDevice:
    def test_empty_is_poisoned(self, mock_backend):
        for factory in mock_backend.factory, MockTensorFactory():
            factory.zeros(4)
            assert np.isnan(factory.empty(4, "bfloat16").tolist()).all()
            assert factory.empty(4, "int32").tolist() == [2**31 - 1] * 4

    def test_no_other_library_is_handed_a_pretend_gpu_pointer(self, mock_backend):
        with pytest.raises(treadle.DeviceError, match="to_numpy"):
            np.from_dlpack(mock_backend.factory.ones(1))

    def test_device_memory_cannot_be_read_after_shutdown(self, mock_backend):
        x = mock_backend.factory.ones(1)
        anyio.run(mock_backend.shutdown)
        with pytest.raises(treadle.NotInitializedError, match="shut down"):
            x.tolist()

    @pytest.mark.mock_options(gpu="T4")
    def test_a_preset_has_its_gpus_limits(self, mock_backend):
        assert mock_backend.device_name == "Tesla T4 (mock)"
        with pytest.raises(treadle.UnsupportedError, match="bfloat16"):
            mock_backend.factory.ones(1, "bfloat16")
        with pytest.raises(treadle.OutOfMemoryError, match="limit is 16 GiB"):
            mock_backend.factory.empty(17 << 30, "uint8")

    @pytest.mark.parametrize("gpu", GPUS)
    def test_whole_capabilities_may_be_given(self, gpu):
        can = MockBackend(gpu=gpu).capabilities()
        assert MockBackend(capabilities=can).capabilities() == can

    def test_mock_cuda_has_one_gpu_unless_told_otherwise(self, mock_cuda):
        with pytest.raises(treadle.BackendUnavailableError, match="no device cuda:1"):
            anyio.run(treadle.registry.create("cuda:1").initialize)

    def test_an_unavailable_backend_has_no_device(self):
        backend = MockBackend(unavailable="no driver")
        assert (backend.device_count(), backend.supports_device("cuda:0")) == (0, False)
        with pytest.raises(treadle.BackendUnavailableError, match="mock: no driver"):
            anyio.run(backend.initialize)

    @pytest.mark.parametrize(
        "options",
        [
            {"gpu": "z80"},
            {"memory_limit": -1},
            {"device_count": 0},
            {"capabilities": {"supports_fp4": True}},
        ],
    )
    def test_a_bad_option_is_refused(self, options):
        with pytest.raises(treadle.InvalidArgumentError):
            MockBackend(**options)


class TestCallLog:
    @pytest.fixture
    def calls(self, mock_backend):
        data, _ = random_quantized("q4_0", (3, 32))
        weight = mock_backend.weights.put_quantized("up", data, "q4_0", (3, 32))
        x = mock_backend.factory.ones((2, 32), "float16")
        mock_backend.ops.linear(x, weight)
        mock_backend.ops.linear(x[0], weight, precise=True).tolist()
        return mock_backend.calls

    def test_records_describe_ops_and_transfers(self, calls):
        assert calls.counts() == {"upload": 1, "full": 1, "linear": 2, "download": 1}
        last = calls.last("linear")
        assert (last.shapes, last.weight) == (((32,), (3, 32)), "up")
        assert last.dtypes == (treadle.DataType.FLOAT16, treadle.QuantType.Q4_0)
        assert calls.count(weight="up") == 3
        assert calls.find("linear", precise=False) == calls.find(shapes=[[2, 32], [3, 32]]) != []
        calls.assert_order("upload", "linear", "linear", "download")
        calls.clear()
        assert calls.last() is None

    def test_a_failed_assertion_shows_the_calls(self, calls):
        with pytest.raises(AssertionError) as caught:
            calls.assert_called("linear", weight="down")
        assert str(caught.value).splitlines() == [
            "expected at least 1 of linear, weight='down'; found 0.",
            "The calls were:",
            "  1. upload(Q4_0[3, 32]) with 'up'",
            "  2. full(shape=(2, 32), value=1.0, dtype=float16)",
            "  3. linear(float16[2, 32], Q4_0[3, 32], precise=False) with 'up'",
            "  4. linear(float16[32], Q4_0[3, 32], precise=True) with 'up'",
            "  5. download(float16[3])",
        ]
        with pytest.raises(AssertionError, match="expected 0 of linear; found 2"):
            calls.assert_not_called("linear")
        with pytest.raises(AssertionError, match="expected linear after download; found none"):
            calls.assert_order("download", "linear")

    def test_a_misspelling_cannot_make_an_assertion_pass(self, calls):
        with pytest.raises(treadle.InvalidArgumentError, match="'lineal'"):
            calls.assert_not_called("lineal")
        with pytest.raises(treadle.InvalidArgumentError, match="'wieght'"):
            calls.assert_not_called("linear", wieght="up")

    def test_no_call_is_lost_between_threads(self, mock_backend):
        x = mock_backend.factory.ones(1)
        mock_backend.script.returns("exp", 0, nth=333)
        with ThreadPoolExecutor(4) as threads:
            results = list(threads.map(lambda _: mock_backend.ops.exp(x).tolist(), range(500)))
        assert (mock_backend.calls.count("exp"), results.count([0])) == (500, 1)

    @pytest.mark.anyio
    async def test_a_graphs_ops_are_logged_when_replayed(self, mock_backend):
        graph = await mock_backend.capture(mock_backend.ops.exp, x := mock_backend.factory.ones(1))
        mock_backend.calls.assert_not_called("exp")
        await mock_backend.run(graph, x)
        mock_backend.calls.assert_order("replay", "exp", "synchronize")
        mock_backend.calls.assert_called("exp", times=1, thread="treadle-mock")


class TestScript:
    def test_a_fixed_result_takes_the_ops_shape_and_dtype(self, mock_backend):
        x = mock_backend.factory.ones((2, 3))
        mock_backend.script.returns("top_k", 0.5, [2, 0])
        values, indices = mock_backend.ops.top_k(x, 2)
        assert (values.tolist(), indices.tolist()) == ([[0.5, 0.5]] * 2, [[2, 0]] * 2)
        with pytest.raises(treadle.ShapeError, match="scripted results"):
            mock_backend.ops.top_k(x, 3)
        with pytest.raises(treadle.ShapeError, match="k must be"):
            mock_backend.ops.top_k(x, 4)

    @pytest.mark.parametrize(
        ("error", "kind"),
        [
            ("out_of_memory", treadle.OutOfMemoryError),
            ("kernel_error", treadle.KernelError),
            (OSError("mine"), OSError),
        ],
    )
    def test_only_the_nth_call_fails(self, mock_backend, leak_check, error, kind):
        x = mock_backend.factory.ones(1)
        mock_backend.script.fail("add", error, nth=2)
        x + x * 2
        with pytest.raises(kind):
            x + 1
        assert (x + 1).tolist() == [2]

    def test_every_op_fails_until_the_script_is_cleared(self, mock_backend):
        x = mock_backend.factory.from_numpy([0.0])
        mock_backend.script.fail()
        for op in mock_backend.ops.exp, mock_backend.ops.sum:
            with pytest.raises(treadle.KernelError):
                op(x)
        assert x.tolist() == [0]
        mock_backend.script.clear()
        assert mock_backend.ops.exp(x).tolist() == [1]

    @pytest.mark.anyio
    async def test_latency_holds_a_job_until_it_is_cancelled(self, mock_backend):
        mock_backend.script.delay("full", 0.001, nth=1)
        assert mock_backend.factory.ones(1).tolist() == [1]
        arrival = mock_backend.script.gate("full")
        arrival.release()
        mock_backend.script.delay("full", 600)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(mock_backend.run, lambda: mock_backend.factory.ones(1).tolist())
            await arrival.reached()
            tasks.cancel_scope.cancel()
        mock_backend.calls.assert_called("download", times=1)

    def test_a_gate_fails_where_it_would_hang(self, mock_backend):
        gate = mock_backend.script.gate("full", patience=0.01)
        with pytest.raises(AssertionError, match="did not reach"):
            gate.wait_reached()
        with pytest.raises(AssertionError, match="nobody released"):
            mock_backend.factory.ones(1)

    @pytest.mark.parametrize(
        "cue",
        [
            lambda script: script.fail("transpose"),
            lambda script: script.fail("add", "oom"),
            lambda script: script.fail("add", nth=0),
            lambda script: script.returns("download", 1),
            lambda script: script.delay("add", -1),
        ],
    )
    def test_a_cue_that_could_never_act_is_refused(self, mock_backend, cue):
        with pytest.raises(treadle.InvalidArgumentError):
            cue(mock_backend.script)


class TestCustomKernels:
    SOURCE = 'extern "C" __global__ void scale(float *x, float by, int n) {}'
    CONFIG = treadle.LaunchConfig.for_n_elements(2)

    @pytest.mark.anyio
    async def test_a_stand_in_runs_eagerly_and_in_graphs(self, mock_backend):
        def doubled(x):
            y = x + 1
            mock_backend.kernels.run("scale", self.CONFIG, y, 2.0, 2)
            return y

        mock_backend.kernels.implement("scale", lambda x, by, n: np.multiply(x, by, out=x))
        mock_backend.kernels.load("scale", self.SOURCE)
        x = mock_backend.factory.from_numpy([1.0, 2.0])
        graph = await mock_backend.capture(doubled, x)
        assert doubled(x).tolist() == graph(x).tolist() == [4, 6]
        mock_backend.calls.assert_called("kernel", times=2, name="scale", config=self.CONFIG)

    def test_mistakes_that_a_gpu_refuses_are_refused(self, mock_backend):
        kernels, x = mock_backend.kernels, mock_backend.factory.ones(4)
        with pytest.raises(treadle.KernelError, match="no __global__ function 'cale'"):
            kernels.load("cale", self.SOURCE)
        kernels.load("scale", self.SOURCE)
        with pytest.raises(treadle.KernelError, match="implement"):
            kernels.run("scale", self.CONFIG, x)
        kernels.implement("scale", print)
        with pytest.raises(treadle.ShapeError, match="strided"):
            kernels.run("scale", self.CONFIG, x[::2])
        with pytest.raises(treadle.InvalidArgumentError, match="2048 threads"):
            kernels.run("scale", treadle.LaunchConfig.for_n_elements(1, 2048), x)
        with pytest.raises(treadle.InvalidArgumentError, match="the most is 166912"):
            kernels.run("scale", treadle.LaunchConfig((1, 1, 1), (1, 1, 1), 1 << 20), x)
        with pytest.raises(treadle.InvalidArgumentError, match="does not fit an int"):
            kernels.run("scale", self.CONFIG, x, 2**40)
        kernels.unload("scale")
        with pytest.raises(treadle.InvalidArgumentError, match="not among"):
            kernels.run("scale", self.CONFIG, x)


def test_attention_never_holds_all_the_scores_in_host_memory(mock_backend):
    x = mock_backend.factory.ones((1, 1, 4096, 4))
    tracemalloc.start()
    try:
        mock_backend.ops.attention(x, x, x)
        assert tracemalloc.get_traced_memory()[1] < 4 * 4096**2 / 4
    finally:
        tracemalloc.stop()


class TestHelpers:
    def test_assert_close_allows_what_the_dtype_rounds(self):
        assert_close(MockTensor.from_f32([1 / 3, np.nan], 2).to_dtype("bfloat16"), [1 / 3, np.nan])
        with pytest.raises(AssertionError, match=r"1 of 2 float32 .* at \(1,\), is 0.333"):
            assert_close(MockTensor.from_f32([1, 0.333], 2), [1, 1 / 3])

    @pytest.mark.parametrize(
        ("actual", "expected"),
        [([1.0], [[1.0]]), ([np.nan], [1]), ([np.inf], [-np.inf]), ([2**60], [2**60 + 1])],
    )
    def test_assert_close_is_strict_about_the_rest(self, actual, expected):
        with pytest.raises(AssertionError):
            assert_close(actual, expected)

    @pytest.mark.parametrize("qtype", treadle.QuantType, ids=str)
    def test_random_weights_are_modest_and_follow_their_seed(self, qtype):
        data, values = random_quantized(qtype, (4, 256))
        assert 0.25 < values.std() < 1.2
        assert data == random_quantized(qtype, (4, 256)).data
        assert data != random_quantized(qtype, (4, 256), seed=1).data

    def test_no_leaks_counts_tensors_but_not_weights(self, mock_backend):
        with no_leaks(mock_backend):
            mock_backend.weights.put("w", np.ones(100))
        with pytest.raises(AssertionError, match="64 bytes leaked"), no_leaks(mock_backend):
            kept = mock_backend.factory.ones(1)
        assert kept.tolist() == [1]

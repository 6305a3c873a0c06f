"""Capture and replay."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pytest

from treadle.registry import BackendFactory
from treadle_interfaces import (
    ComputeBackend,
    DTypeError,
    GraphError,
    OutOfRangeError,
    ShapeError,
    TensorLike,
)
from treadle_testkit.conformance.base import Suite, needs, on_each_loop
from treadle_testkit.conformance.placing import place
from treadle_testkit.conformance.programs import TABLE_ROWS, RandomFunction
from treadle_testkit.conformance.record import OpRecord
from treadle_testkit.conformance.values import check_results, each_op
from treadle_testkit.helpers import assert_close, no_leaks, wait_for


def _with_graphs(backend_factory: BackendFactory) -> ComputeBackend:
    backend = backend_factory()
    needs(backend, features=["graphs"])
    return backend


def check_random_graph(backend: ComputeBackend, seed: int, rows: int) -> None:
    """Calls in a row, one of which faults, give the same results eagerly and as a graph."""
    exact = bool(backend.capabilities().extra.get("batch_invariant"))
    fn = RandomFunction(backend, seed, rows, exact)
    outcomes = []
    for call in fn, backend.compile(fn):
        fn.new_cache()
        results = [*call(*fn.arguments(0)), *call(*fn.arguments(1))]
        with pytest.raises(OutOfRangeError):
            call(*fn.arguments(2, last_id=TABLE_ROWS))[0].to_numpy()
        # A device that runs ahead finishes a replay that faults, so its cache then differs.
        results += call(*fn.arguments(3)) if exact else []
        outcomes.append([result.to_numpy() for result in results])
    for expected, replayed in zip(*outcomes, strict=True):
        try:
            tolerance = 0 if exact else 1e-3 * np.abs(expected).max(initial=1)
            assert_close(replayed, expected, rtol=0, atol=tolerance)
        except AssertionError as error:
            error.add_note(f"With seed {seed} and {rows} rows:\n{call}")
            raise


class GraphTests(Suite):
    def test_a_random_graph_gives_what_eager_calls_give(self, backend: ComputeBackend) -> None:
        needs(backend, features=["graphs"], ops=["embedding", "linear", "gelu", "layer_norm"])
        for case in range(self.examples):
            check_random_graph(backend, 1000 * self.seed + case, rows=(5, 1, 19)[case % 3])

    def test_large_arguments_and_results_need_no_room_in_a_graph(
        self, backend: ComputeBackend
    ) -> None:
        needs(backend, features=["graphs"])
        values = np.arange(1 << 16, dtype=np.float32).reshape(256, 256)
        x = backend.factory.from_numpy(values)
        used = backend.memory.info().used
        graph = wait_for(partial(backend.capture, lambda x: (y := x + 1, x[1], y, y[::2]), x))
        assert backend.memory.info().used == used
        for argument, array in (x, values), (x[::-1], values[::-1]):
            expected = array + 1, array[1], array + 1, array[::2] + 1
            for result, wanted in zip(graph(argument), expected, strict=True):
                assert_close(result, wanted, rtol=0, atol=0)

    def test_a_graph_never_serves_a_replaced_weight(self, backend: ComputeBackend) -> None:
        needs(backend, features=["graphs"], ops=["linear"])
        weights, x = backend.weights, backend.factory.ones((1, 1))
        weights.put("h", [[1.0]])

        def fn(x: TensorLike) -> TensorLike:
            return backend.ops.linear(x, weights["h"])

        graph, compiled = wait_for(partial(backend.capture, fn, x)), backend.compile(fn)
        weights.put("another", [[5.0]])
        assert (graph(x).item(), compiled(x).item()) == (1, 1)
        weights.put("h", [[2.0]], replace=True)
        with pytest.raises(GraphError, match="'h' has been replaced"):
            graph(x)
        assert compiled(x).item() == 2
        weights.clear()
        weights.put("h", [[3.0]])
        assert compiled(x).item() == 3

    def test_capture_refuses_ops_on_another_thread(self, backend: ComputeBackend) -> None:
        needs(backend, features=["graphs"])
        x = backend.factory.ones(2)
        with ThreadPoolExecutor(1) as thread:
            for fn in (
                lambda x: thread.submit(backend.ops.add, x, 1).result(),
                lambda x: thread.submit((x + 1).__mul__, 2).result(),
                lambda x: thread.submit(backend.factory.from_tensor, x[:1]).result(),
                lambda x: thread.submit(x.tolist).result(),
            ):
                with pytest.raises(GraphError, match="another thread"):
                    wait_for(partial(backend.capture, fn, x))

    def test_capture_refuses_to_make_a_cache(self, backend: ComputeBackend) -> None:
        needs(backend, features=["graphs", "paged_attention"])
        with pytest.raises(GraphError, match="before the capture"):
            wait_for(partial(backend.capture, lambda: backend.factory.kv_cache(1, 4, 1, 8).pages))

    @each_op
    def test_op_replays_on_new_arguments(self, backend: ComputeBackend, record: OpRecord) -> None:
        needs(backend, ops=[record.name], features=["graphs"])
        args = record.example(self.seed)
        tensors = place(backend, args)
        names = [name for name, value in args.items() if isinstance(value, np.ndarray)]

        def fn(*given: TensorLike) -> Any:
            return record.run(backend, **tensors | dict(zip(names, given, strict=True)))

        blanks = [backend.factory.zeros_like(tensors[name]) for name in names]
        graph = wait_for(partial(backend.capture, fn, *blanks))
        results = graph(*(tensors[name] for name in names))
        check_results(record, args, results, record.usual_dtype)

    @on_each_loop
    async def test_a_replay_runs_no_python_and_gives_results_to_keep(
        self, backend_factory: BackendFactory
    ) -> None:
        calls = []

        def fn(x: TensorLike) -> dict[str, TensorLike]:
            calls.append(x.shape)
            return {"y": (x + 1) * 2 + x, "x": x}

        async with _with_graphs(backend_factory) as backend:
            graph = await backend.capture(fn, backend.factory.zeros(2))
            first = await backend.run(graph, backend.factory.from_numpy([1.0, 2.0]))
            second = await backend.run(graph, backend.factory.from_numpy([3.0, 0.0, 4.0])[::-2])
            assert (first["y"].tolist(), first["x"].tolist()) == ([5, 8], [1, 2])
            assert second["y"].tolist() == [14, 11]
            assert calls == [(2,)]

    @on_each_loop
    async def test_a_replay_outlives_its_inputs_and_harms_nothing(
        self, backend_factory: BackendFactory
    ) -> None:
        async with _with_graphs(backend_factory) as backend:
            factory, held = backend.factory, [backend.factory.full(8, 3)]
            backend.weights.put("w", np.full(8, 5.0))
            graph = await backend.capture(
                lambda x: (x + held[0]) * backend.weights["w"] + 1, factory.zeros(8)
            )
            held.clear()
            backend.weights.remove("w")
            bystanders = [factory.full(8, -1) for _ in range(12)]
            assert graph(factory.ones(8)).tolist() == [21] * 8
            assert [each.tolist() for each in bystanders] == [[-1] * 8] * 12

    @on_each_loop
    async def test_capture_executes_nothing(self, backend_factory: BackendFactory) -> None:
        async with _with_graphs(backend_factory) as backend:
            x = backend.factory.ones(2)
            with pytest.raises(GraphError, match="capture"):
                await backend.capture(lambda x: (x + 1).tolist(), x)
            needs(backend, features=["paged_attention"])
            cache, v = backend.factory.kv_cache(1, 4, 1, 8), backend.factory.ones((1, 1, 8))
            paging = place(backend, [np.array(each, np.int32) for each in ([[0]], [0], [0])])
            graph = await backend.capture(partial(backend.ops.write_kv, cache), v, v, *paging)
            assert backend.ops.paged_attention(v, cache, *paging).tolist() == [[[0] * 8]]
            graph(v, v, *paging)
            assert backend.ops.paged_attention(v, cache, *paging).tolist() == [[[1] * 8]]

    @on_each_loop
    async def test_a_graph_takes_only_what_it_captured_until_closed(
        self, backend_factory: BackendFactory
    ) -> None:
        async with _with_graphs(backend_factory) as backend:
            x, longer = backend.factory.ones(2), backend.factory.ones(3)
            integers = backend.factory.ones(2, "int32")
            with no_leaks(backend):
                graph = await backend.capture(lambda x: x * 2, x)
                with pytest.raises(ShapeError):
                    graph(longer)
                with pytest.raises(DTypeError):
                    graph(integers)
                graph.close()
            with pytest.raises(GraphError, match="closed"):
                graph(x)

"""Capture and replay."""

from functools import partial
from typing import Any

import numpy as np
import pytest

from treadle.registry import BackendFactory
from treadle_interfaces import (
    ComputeBackend,
    DataType,
    DTypeError,
    GraphError,
    ShapeError,
    TensorLike,
)
from treadle_testkit.conformance.base import Suite, needs, on_each_loop
from treadle_testkit.conformance.placing import place
from treadle_testkit.conformance.records import OpRecord
from treadle_testkit.conformance.samples import Draw
from treadle_testkit.conformance.values import check_results, each_op
from treadle_testkit.helpers import no_leaks, wait_for


def _with_graphs(backend_factory: BackendFactory) -> ComputeBackend:
    backend = backend_factory()
    needs(backend, features=["graphs"])
    return backend


class GraphTests(Suite):
    @each_op
    def test_op_replays_on_new_arguments(self, backend: ComputeBackend, record: OpRecord) -> None:
        needs(backend, ops=[record.name], features=["graphs"])
        args = record.sample(Draw([self.seed], 0, DataType.FLOAT32, ()))
        tensors = place(backend, args)
        names = [name for name, value in args.items() if isinstance(value, np.ndarray)]

        def fn(*given: TensorLike) -> Any:
            return record.run(backend, **tensors | dict(zip(names, given, strict=True)))

        blanks = [backend.factory.zeros_like(tensors[name]) for name in names]
        graph = wait_for(partial(backend.capture, fn, *blanks))
        results = graph(*(tensors[name] for name in names))
        check_results(record, args, results, DataType.FLOAT32)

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

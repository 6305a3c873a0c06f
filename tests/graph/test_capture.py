from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import treadle_tiny

import treadle
from treadle_testkit import MockBackend, assert_close

pytestmark = pytest.mark.anyio


async def test_a_long_chain_reuses_its_own_memory(mock_backend):
    def chain(x):
        for _ in range(50):
            x = x + 1
        return x

    x = mock_backend.factory.zeros(1024)
    graph = await mock_backend.capture(chain, x)
    assert mock_backend.memory.info().used == 3 * x.nbytes  # x, and two that take turns.
    assert graph(x).tolist() == [50] * 1024


async def test_a_view_keeps_its_base_from_being_reused(mock_backend):
    def fn(x):
        tail = (x + 1)[2:]
        return (x * 10)[:2] + (x * 100)[:2] + tail

    x = mock_backend.factory.from_numpy([1.0, 2, 3, 4])
    assert (await mock_backend.capture(fn, x))(x).tolist() == [114, 225]


async def test_results_keep_their_structure(mock_backend):
    pair = namedtuple("pair", "first second")
    x = mock_backend.factory.ones(())
    graph = await mock_backend.capture(lambda x: {"a": [pair(x + 1, None), "text", 3]}, x)
    (made, text, number) = graph(x)["a"]
    assert (made.first.tolist(), made.second, text, number) == (2, None, "text", 3)
    with pytest.raises(treadle.GraphError, match="not set"):
        await mock_backend.capture(set)


async def test_scalars_and_uploads_are_frozen(mock_backend):
    factory, state = mock_backend.factory, {"scale": 2.0}
    graph = await mock_backend.capture(
        lambda x: x * state["scale"] + factory.from_numpy([state["scale"]]), factory.ones(1)
    )
    state["scale"] = 100.0
    assert graph(factory.ones(1)).tolist() == [4]


async def test_capture_refuses_what_a_replay_could_not_repeat(mock_backend):
    x = mock_backend.factory.ones(1)
    inner = await mock_backend.capture(lambda x: x + 1, x)
    async with MockBackend() as other:
        for fn, reason in (
            (lambda x: mock_backend.factory.normal(1), "Give a seed"),
            (inner, "cannot replay during a capture"),
            (lambda x: other.factory.ones(1), "another backend"),
        ):
            with pytest.raises(treadle.GraphError, match=reason):
                await mock_backend.capture(fn, x)
    with pytest.raises(treadle.DTypeError, match="argument 0 is int"):
        await mock_backend.capture(lambda n: n, 3)
    with pytest.raises(treadle.ShapeError, match="takes 1 arguments, got 2"):
        inner(x, x)


async def test_a_tensor_smuggled_out_of_a_capture_has_no_values(mock_backend):
    kept, x = [], mock_backend.factory.ones(1)
    await mock_backend.capture(lambda x: kept.append(x + 1), x)
    for use in kept[0].tolist, lambda: kept[0] + 1, lambda: x + kept[0]:
        with pytest.raises(treadle.GraphError, match="made during a capture"):
            use()


@pytest.mark.mock_options(memory_limit="64KiB")
async def test_a_capture_that_runs_out_frees_everything(mock_backend):
    x = mock_backend.factory.ones(2048)
    with pytest.raises(treadle.OutOfMemoryError) as caught:
        await mock_backend.capture(lambda x: [x + n for n in range(9)], x)
    assert caught.value.requested == 10 * x.nbytes
    assert "Raised in a job" in caught.value.__notes__[0]
    assert mock_backend.memory.info().used == x.nbytes
    assert (await mock_backend.run(lambda: x + 1)).tolist() == [2] * 2048


async def test_cancelling_stops_a_replay_at_its_next_op(mock_backend):
    x = mock_backend.factory.ones(1)
    graph = await mock_backend.capture(lambda x: (x + 1) * 2, x)
    gate = mock_backend.script.gate("add", nth=1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(mock_backend.run, graph, x)
        await gate.reached()
        tasks.cancel_scope.cancel()
    mock_backend.calls.assert_not_called("mul")
    assert graph(x).tolist() == [4]


async def test_closing_during_a_replay_lets_it_finish(mock_backend):
    x = mock_backend.factory.ones(1)
    graph = await mock_backend.capture(lambda x: (x + 1) * 2, x)
    with ThreadPoolExecutor(1) as thread, mock_backend.script.gate("mul") as gate:
        result = thread.submit(graph, x)
        await gate.reached()
        graph.close()
        bystanders = [mock_backend.factory.zeros(1) for _ in range(4)]
    assert result.result().tolist() == [4]
    assert [each.tolist() for each in bystanders] == [[0]] * 4


async def test_threads_may_share_a_graph(mock_backend):
    full = mock_backend.factory.full
    graph = await mock_backend.capture(lambda x: (x + 1) * x, full(50_000, 0))
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda n: set(graph(full(50_000, n)).tolist()), range(40))
    assert list(results) == [{n * (n + 1)} for n in range(40)]


async def test_shutdown_closes_graphs(mock_backend):
    graph = await mock_backend.capture(lambda: mock_backend.factory.ones(9))
    await mock_backend.shutdown()
    assert mock_backend.memory.info().used == 0
    await mock_backend.initialize()
    with pytest.raises(treadle.GraphError, match="closed"):
        graph()


async def test_composed_ops_take_host_tensors_eagerly_and_in_graphs():
    async with treadle_tiny.create() as backend:
        x = backend.factory.from_numpy([[3.0, -4.0]]).to_cpu()

        def fn():
            return backend.ops.rms_norm(x, x[0], 0), backend.ops.softmax(x), backend.ops.silu(x)

        for results in fn(), (await backend.capture(fn))():
            expected = [[2.545584, 4.525483]], [[0.999089, 0.000911]], [[2.857722, -0.071945]]
            for result, values in zip(results, expected, strict=True):
                assert_close(result, values)


async def test_an_op_that_is_declined_and_has_no_composition_is_refused(mock_backend, monkeypatch):
    x = mock_backend.factory.ones(2)
    monkeypatch.setattr(mock_backend.engine, "prepare", lambda call: None)
    with pytest.raises(treadle.UnsupportedError, match=r"exp: .* this op on \[float32\[2\]\]"):
        mock_backend.ops.exp(x)

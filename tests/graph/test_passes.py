import gc

import numpy as np
import pytest
import treadle_tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle.graph.arena import Arena
from treadle_testkit import assert_close
from treadle_testkit.conformance.graphs import check_random_graph
from treadle_testkit.helpers import initialized

KERNEL = 'extern "C" __global__ void bump(float* x) {}'
ONE_THREAD = treadle.LaunchConfig((1, 1, 1), (1, 1, 1))


@pytest.fixture
def cpu():
    with initialized(backend := treadle.registry.create("cpu")):
        yield backend


def steps(backend, fn, *args):
    """The lines of its graph between the heading and the return."""
    compiled = backend.compile(fn)
    compiled(*args)
    return [line.strip() for line in str(compiled).splitlines()[1:-1]]


def test_a_transformer_block_is_two_steps(cpu):
    ops, rows = cpu.ops, np.ones((32, 32))
    gate, up, down = (cpu.weights.put(name, rows, "q8_0") for name in ("gate", "up", "down"))
    norm = cpu.weights.put("norm", rows[0])

    def block(x, attended):
        h = x + attended
        normed = ops.rms_norm(h, norm)
        return h + ops.linear(ops.silu(ops.linear(normed, gate)) * ops.linear(normed, up), down)

    x = cpu.factory.ones((2, 32))
    compiled = cpu.compile(block)
    compiled(x, cpu.factory.ones(x.shape))
    assert str(compiled).splitlines() == [
        "graph(%0: float32[2, 32], %1: float32[2, 32]):",
        "  %2: float32[2, 32] = add(%0, %1); %3: float32[2, 32] = rms_norm(%2, 'norm'); "
        "%4: float32[2, 32] = mul(silu(linear(%3, 'gate')), linear(%3, 'up'))",
        "  %5: float32[2, 32] = add(%2, linear(%4, 'down'))",
        "  return %5",
    ]


def test_a_tree_of_elementwise_ops_and_casts_is_one_step_that_rounds_as_eager_does(cpu):
    def fn(x):
        half = (x * 3).to_dtype("float16")
        return (half + half * half).to_dtype("int8").to_dtype("float32") - x

    x = cpu.factory.from_numpy([0.1, 2.2003, -5.0, np.nan])
    assert len(steps(cpu, fn, x)) == 1
    assert_close(cpu.compile(fn)(x), [-0.1, 50 - 2.2003, 132, np.nan])


def test_dead_and_repeated_calls_go(mock_backend):
    ops, x = mock_backend.ops, mock_backend.factory.ones(2)
    compiled = mock_backend.compile(lambda x: (ops.exp(x), ops.sum(x) + ops.sum(x))[1])
    assert compiled(x).item() == 4
    assert (mock_backend.calls.count("exp"), mock_backend.calls.count("sum")) == (0, 1)


def test_a_dead_call_that_can_fault_stays(mock_backend):
    make = mock_backend.factory
    compiled = mock_backend.compile(lambda t, ids: mock_backend.ops.embedding(t, ids).size)
    with pytest.raises(treadle.OutOfRangeError):
        compiled(make.ones((2, 2)), make.from_numpy([2]))


def test_calls_on_constants_run_once(mock_backend):
    make = mock_backend.factory
    compiled = mock_backend.compile(lambda x: x * mock_backend.ops.sqrt(make.from_numpy([9.0])))
    assert [compiled(make.full(1, n)).item() for n in (1, 2)] == [3, 6]
    mock_backend.calls.assert_called("sqrt", times=1)


def test_a_closed_over_tensor_is_no_constant(host_backend):
    array = np.ones(1, np.float32)
    shared = host_backend.factory.from_dlpack(array)
    compiled = host_backend.compile(lambda: shared * 2)
    assert compiled().item() == 2
    array[0] = 5
    assert compiled().item() == 10


def test_a_users_kernel_may_write_to_anything_that_it_is_given(mock_backend):
    make, kernels = mock_backend.factory, mock_backend.kernels
    kernels.load("bump", KERNEL)
    kernels.implement("bump", lambda x: np.add(x, 1, out=x))

    def fn(x):
        counters = make.zeros(1), make.zeros(1), make.from_numpy([0.0])
        before = x * 2
        for tensor in counters[0], counters[2], x:
            kernels.run("bump", ONE_THREAD, tensor)
        return mock_backend.ops.concat([*counters, before + x * 2])

    compiled, x = mock_backend.compile(fn), make.ones(1)
    assert [compiled(x).tolist() for _ in range(2)] == [[1, 0, 1, 6]] * 2
    assert x.item() == 1


def test_the_mock_logs_and_scripts_fused_ops_as_they_were_called(mock_backend):
    ops, weight = mock_backend.ops, mock_backend.weights.put("w", np.eye(2))

    def fn(x):
        first, doubled = ops.linear(x, weight), x * 2
        return ops.relu(ops.linear(x, weight, x[0]) + 1) * doubled, first

    x = mock_backend.factory.ones((1, 2))
    assert len(steps(mock_backend, fn, x)) < 6
    mock_backend.script.returns("add", 10)
    compiled = mock_backend.compile(fn)
    mock_backend.calls.clear()
    assert compiled(x)[0].tolist() == [[20, 20]]
    logged = [record.op for record in mock_backend.calls if record.op not in ("copy", "download")]
    assert logged == ["replay", "linear", "mul", "linear", "add", "relu", "mul"]


def test_an_engine_with_no_fusion_code_is_never_offered_a_fused_call():
    with initialized(backend := treadle_tiny.create()):
        x = backend.factory.ones(2)
        assert len(steps(backend, lambda x: (x + 1) * 2, x)) == 2


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 20))))
def test_parts_of_an_arena_never_overlap_and_their_room_is_used_again(requests):
    arena, taken = Arena(), {}
    for nbytes, which in requests:
        if which < len(taken):
            arena.give_back(start := list(taken)[which])
            del taken[start]
        start = arena.take(nbytes)
        assert all(start >= end or start + nbytes <= other for other, end in taken.items())
        assert start % 64 == 0
        taken[start] = start + max(nbytes, 1)
    size = arena.nbytes
    assert size >= max(taken.values(), default=0)
    for start in taken:
        arena.give_back(start)
    assert arena.take(size) == 0


def tracked_objects():
    gc.collect()
    return len(gc.get_objects())


def test_shapes_that_never_repeat_leave_the_collector_few_objects(cpu):
    compiled = cpu.compile(lambda x: cpu.ops.softmax(x * 2 + 1))
    x, before, counts = cpu.factory.ones((1, 3000)), tracked_objects(), []
    for length in range(1, 3000):
        cpu.ops.softmax(x[:, :length] + 1)
        if length % 5 == 0:
            compiled(x[:, :length])
        if length > 2048 and length % 300 == 0:  # Every cache is full by then.
            counts.append(tracked_objects() - before)
    assert max(counts) < 6_000
    assert max(counts) < 1.1 * min(counts)  # Neither growing, nor dropped all at once.


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(100, 140))
def test_a_random_graph_has_the_bits_of_eager_calls_at_any_size(cpu, seed):
    for rows in 2, 67, 1100:
        check_random_graph(cpu, seed, rows)

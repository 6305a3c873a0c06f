import inspect
import pydoc
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle
from treadle.cpu import library
from treadle_testkit import assert_close, no_leaks
from treadle_testkit.helpers import initialized, wait_for


def test_each_new_shape_dtype_or_plain_argument_is_captured_once(mock_backend):
    captured, ones = [], mock_backend.factory.ones

    def scale(x, by=1):
        captured.append(x.shape)
        return x * by

    step = mock_backend.compile(scale)
    for _ in range(2):
        assert step(ones(2)).tolist() == [1, 1]
        assert step(ones(3)).tolist() == [1, 1, 1]
        assert step(ones(2, "int32"), 2).tolist() == [2, 2]
        assert step(ones(2), by=3).tolist() == [3, 3]
        assert [np.signbit(step(ones(1), zero).item()) for zero in (0.0, -0.0)] == [False, True]
    assert len(captured) == step.variants == 6


def test_arguments_and_results_may_be_nested(mock_backend):
    pair, make = namedtuple("pair", "left right"), mock_backend.factory
    step = mock_backend.compile(lambda d: OrderedDict(out=d["p"].left - d["p"].right[0]))
    for left, right in (5, 1), (1, 5):
        given = {"p": pair(make.full((), left), [make.full((), right), None])}
        assert step(given)["out"].item() == left - right
    assert step.variants == 1


def test_each_cache_or_quantized_weight_has_its_own_variant(mock_backend):
    stack = mock_backend.weights.put("w", np.ones((2, 1, 32)) * [[[1]], [[2]]], "q4_0")
    step, x = mock_backend.compile(mock_backend.ops.linear), mock_backend.factory.ones(32)
    assert [step(x, stack[at]).item() for at in (0, 1, 0)] == [32, 64, 32]
    assert step.variants == 2


@pytest.mark.parametrize(
    ("argument", "cure"),
    [(np.ones(2), "from_numpy"), (object(), "Close over"), ({1}, "Close over")],
)
def test_an_argument_that_could_change_unseen_is_refused(mock_backend, argument, cure):
    with pytest.raises(treadle.DTypeError, match=cure):
        mock_backend.compile(lambda value: None)([argument])


def test_a_tensor_that_is_passed_twice_is_one_tensor(mock_backend):
    step = mock_backend.compile(lambda q, k: q * 2 if q is k else q - k)
    x, y = mock_backend.factory.full((), 5), mock_backend.factory.full((), 1)
    assert [step(*pair).item() for pair in ((x, x), (x, y), (y, x), (y, y))] == [10, 4, -4, 2]


def test_plain_arguments_that_are_equal_but_differ_get_their_own_graphs(mock_backend):
    step = mock_backend.compile(lambda value: repr(value))
    for value in range(5, 5), range(7, 7), 1, True, 1.0, np.float32(1), ..., slice(1), slice(2):
        assert step(value) == repr(value)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, state: state.update(h=[state["h"][0] + x]),
        lambda x, state: state["h"].append(x),
        lambda x, state: state["h"].reverse(),
    ],
)
def test_a_change_to_a_list_or_dict_argument_is_refused(mock_backend, change):
    x, y, z = (mock_backend.factory.ones(1) for _ in range(3))
    with pytest.raises(treadle.GraphError, match="changed a list or dict"):
        mock_backend.compile(change)(x, {"h": [y, z]})


@pytest.mark.parametrize(
    "look",
    [
        lambda weights: weights["b"].size if "b" in weights else 0,
        lambda weights: getattr(weights.get("b"), "size", 0),
        lambda weights: sum(weight.size for weight in weights.values()),
    ],
)
def test_a_weight_that_comes_changes_or_goes_is_seen(mock_backend, look):
    weights = mock_backend.weights
    step = mock_backend.compile(lambda: look(weights))
    assert step() == 0
    for size in 2, 3:
        weights.put("b", np.ones(size), replace=True)
        assert step() == size
    weights.remove("b")
    assert step() == 0


def test_a_removed_weight_is_freed_and_other_graphs_stay(mock_backend):
    weights, x = mock_backend.weights, mock_backend.factory.ones(())
    step = mock_backend.compile(lambda name: mock_backend.ops.sum(weights[name]) + x)
    for name in "ab":
        weights.put(name, np.ones(4096))
        assert step(name).item() == 4097
    used = mock_backend.memory.info().used
    weights.remove("a")
    assert (used - mock_backend.memory.info().used, step.variants) == (4 * 4096, 1)


@pytest.mark.mock_options(memory_limit="64KiB")
def test_variants_give_way_before_memory_runs_out(mock_backend):
    make = mock_backend.factory
    step = mock_backend.compile(lambda n: mock_backend.ops.sum(make.from_numpy(np.ones(n)) * x))
    x = make.ones(())
    for length in range(2000, 2020):
        assert step(length).item() == length
    assert make.empty(60 << 10, "uint8").size


def test_printing_tells_views_apart(mock_backend):
    step = mock_backend.compile(lambda x: x[2:] - x[::2])
    step(mock_backend.factory.ones(4))
    assert "sub(%0 as [2] from 2, %0 as [2] by [2])" in str(step)


def test_variants_are_bounded_and_share_their_memory(mock_backend):
    ops, x = mock_backend.ops, mock_backend.factory.ones(1024)
    with no_leaks(mock_backend), mock_backend.compile(ops.softmax, max_variants=3) as step:
        for length in 256, 1024, 512, 256, 768, 256:
            assert_close(step(x[:length]), np.full(length, 1 / length))
        assert step.variants == 3
        assert mock_backend.memory.info().used == 3 * x.nbytes  # x, and the largest's in and out.
    with pytest.raises(treadle.GraphError, match="closed"):
        step(x)


@pytest.mark.mock_options(memory_limit="16KiB")
def test_a_variant_that_does_not_fit_harms_no_other(mock_backend):
    step, x = mock_backend.compile(mock_backend.ops.softmax), mock_backend.factory.ones(2048)
    assert step(x[:2]).tolist() == [0.5] * 2
    with pytest.raises(treadle.OutOfMemoryError):
        step(x)
    assert step(x[:2]).tolist() == [0.5] * 2


def test_a_compiled_function_joins_the_graph_that_calls_it(mock_backend):
    inner = mock_backend.compile(lambda x: x + 1)
    outer = mock_backend.compile(lambda x: inner(x) * 2)
    assert outer(mock_backend.factory.ones(())).item() == 4
    assert "mul(add(%0, 1.0), 2.0)" in str(outer)
    assert inner.variants == 0


def test_shutdown_frees_the_variants_and_they_come_back(mock_backend):
    step = mock_backend.compile(lambda: mock_backend.factory.ones(9) * 2)
    step()
    wait_for(mock_backend.shutdown)
    assert mock_backend.memory.info().used == 0
    wait_for(mock_backend.initialize)
    assert step().tolist() == [2] * 9


def test_threads_may_share_a_compiled_function(mock_backend):
    step = mock_backend.compile(lambda x: mock_backend.ops.sum(x + x), max_variants=4)
    with ThreadPoolExecutor(4) as threads:
        sums = threads.map(lambda n: step(mock_backend.factory.ones(n % 9 * 50)).item(), range(90))
    assert list(sums) == [n % 9 * 100 for n in range(90)]


def test_a_new_shape_compiles_no_formula(monkeypatch):
    with initialized(cpu := treadle.registry.create("cpu")):
        step = cpu.compile(lambda x, column: cpu.ops.tanh(x * column + 0.5) * x)
        step(cpu.factory.ones((3, 5)), cpu.factory.ones((3, 1)))
        shapes = (1, 1), (1, 100), (100, 1), (7, 64), (2048, 2048)
        inputs = [(cpu.factory.ones((n, m)), cpu.factory.ones((n, 1))) for n, m in shapes]
        monkeypatch.delattr(library, "_object_code")
        for x, column in inputs:
            assert_close(step(x, column), np.full(x.shape, np.tanh(1.5)))


def test_help_shows_each_ops_docstring_and_signature(mock_backend):
    ops = vars(mock_backend.ops)
    assert not [name for name, op in ops.items() if not inspect.getdoc(op)]
    shown = pydoc.render_doc(ops["linear"])
    assert "`x @ weight.T + bias`" in shown
    assert "precise: bool = False" in shown

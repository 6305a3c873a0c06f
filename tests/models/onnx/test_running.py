"""A model's interface, its graphs and its control flow."""

import anyio
import numpy as np
import pytest

from models.onnx.small_models import build, check, normal, ops_in, save
from treadle import (
    DTypeError,
    InvalidArgumentError,
    JobCancelledError,
    NotInitializedError,
    OutOfMemoryError,
    OutOfRangeError,
    ShapeError,
)
from treadle.models import OnnxModel
from treadle.models.onnx.ir import Graph, Node, Value
from treadle.models.onnx.weights import Weights
from treadle.serving import Scheduler
from treadle_testkit import MockBackend

pytestmark = pytest.mark.anyio

LOOKUP = "g(int64[batch, 2] ids) => (float[batch, 2, 8] y) { y = Gather(table, ids) }"
ENDLESS = """g(float[1] x) => (float[1] y) {{ y = Loop("", yes, {start})
    <body = b(int64 i, bool c, float[1] h) => (bool c, float[1] next) {{ next = Neg(h) }}> }}"""


async def under_way(backend):
    while backend.status().operations_completed < 20:
        await anyio.lowlevel.checkpoint()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def lookup(mock_backend, tmp_path):
    path = save(build(LOOKUP, table=normal(10, 8)), tmp_path)
    async with OnnxModel(mock_backend, path, warm=False) as model:
        yield model


async def test_it_describes_its_inputs_and_outputs(lookup):
    assert lookup.inputs == {"ids": ("int64", ("batch", 2))}
    assert str(lookup.outputs["y"]) == "float32[batch, 2, 8]"


@pytest.mark.parametrize(
    ("inputs", "error", "words"),
    [
        ({"id": [[1, 2]]}, InvalidArgumentError, "'id' is not an input, and 'ids' is missing"),
        ({"ids": np.ones((1, 2), np.int32)}, DTypeError, r"but is int32\[1, 2\]"),
        ({"ids": [[1.5, 2]]}, DTypeError, "but is float64"),
        ({"ids": [[1, 2], [3]]}, DTypeError, "must be an array"),
        ({"ids": [[1, 2, 3]]}, ShapeError, r"but is int64\[1, 3\]"),
        ({"ids": [1, 2]}, ShapeError, r"but is int64\[2\]"),
        (np.ones((1, 2), np.int64), DTypeError, "give a dict"),
    ],
)
async def test_a_wrong_input_shows_what_was_expected(lookup, inputs, error, words):
    with pytest.raises(error, match=words) as raised:
        await lookup.run(inputs)
    assert "int64[batch, 2]" in str(raised.value)


async def test_a_failed_run_names_an_axis_that_has_two_sizes(mock_backend, tmp_path):
    text = "g(float[tokens] a, float[tokens] b) => (float[tokens] y) { y = Add(a, b) }"
    async with OnnxModel(mock_backend, save(build(text), tmp_path)) as model:
        with pytest.raises(ShapeError, match=r"'tokens' is 2 in 'a', but 3 in 'b'\. Add: "):
            await model.run({"a": [1, 2], "b": [1, 2, 3]})
        assert (await model.run({"a": [1, 2], "b": [1]}))["y"].tolist() == [2, 3]


async def test_a_job_calls_the_model_directly(lookup, mock_backend):
    async with Scheduler([mock_backend]) as scheduler:
        outputs = await scheduler.run(lambda _: lookup({"ids": [[1, 9]]}))
        with pytest.raises(ShapeError, match="must be int64"):
            await scheduler.run(lambda _: lookup({"ids": [1, 9]}))
    assert (outputs["y"] == normal(10, 8)[[1, 9]]).all()


@pytest.mark.parametrize(
    ("shape", "captured"),
    [("3, 2", "float32[3, 2]"), ("N, 2", "float32[1, 2]"), ("N, M", "no graph")],
)
async def test_entering_compiles_for_shapes_that_it_knows(mock_backend, tmp_path, shape, captured):
    text = f"g(float[{shape}] x) => (float[{shape}] y) {{ y = Relu(x) }}"
    async with OnnxModel(mock_backend, save(build(text), tmp_path)) as model:
        assert captured in model.graph


async def test_a_model_that_fails_on_zeros_still_loads(mock_backend, tmp_path):
    text = "g(int64[1] i) => (float[1] y) { j = Sub(i, offset)  y = Gather(table, j) }"
    path = save(build(text, offset=100, table=[5.0, 6.0]), tmp_path)
    async with OnnxModel(mock_backend, path) as model:
        assert (await model.run({"i": [101]}))["y"].tolist() == [6]


@pytest.mark.parametrize("step", ["put", "pack"])
async def test_a_weight_stored_after_a_cancelled_load_is_freed(mock_backend, monkeypatch, step):
    weights, store = Weights(mock_backend), mock_backend.weights

    def late(name, *_):
        weights.close()
        return put(name, normal(99))

    put = store.put
    monkeypatch.setattr(store, step, late)
    x, y = Value("x"), Value("y")
    node = Node("treadle.Linear", [x, Value.of("w", normal(10, 10)), None], [y])
    with pytest.raises(JobCancelledError):
        weights.store(Graph([x], [node], [y]))
    assert not len(store)


async def test_an_index_out_of_range_fails_that_run_alone(lookup):
    for _ in range(3):
        with pytest.raises(OutOfRangeError):
            await lookup.run({"ids": [[1, 10]]})
    assert ((await lookup.run({"ids": [[1, 9]]}))["y"] == normal(10, 8)[[1, 9]]).all()


async def test_leaving_frees_everything(mock_backend, tmp_path):
    path = save(build(LOOKUP, table=normal(10, 8)), tmp_path)
    async with OnnxModel(mock_backend, path) as model, OnnxModel(mock_backend, path):
        for _ in range(2):
            await model.run({"ids": [[1, 2]]})
    assert (len(mock_backend.weights), mock_backend.memory.info().used) == (0, 0)
    with pytest.raises(NotInitializedError, match="async with"):
        await model.run({"ids": [[1, 2]]})


async def test_leaving_ends_a_run_that_is_under_way(mock_backend, tmp_path):
    async def endless(model):
        with pytest.raises(NotInitializedError, match="closed during this run"):
            await model.run({"x": [1.0]})

    path = save(build(ENDLESS.format(start="x"), yes=True), tmp_path)
    async with anyio.create_task_group() as tasks, OnnxModel(mock_backend, path) as model:
        tasks.start_soon(endless, model)
        await under_way(mock_backend)


async def test_outputs_are_the_callers_to_change(mock_backend, tmp_path):
    text = "g(float[2] x) => (float[2] small, float[99] large, float[2] x) {}"
    path = save(build(text, small=[1.0, 2.0], large=normal(99)), tmp_path)
    async with OnnxModel(mock_backend, path) as model:
        for _ in range(2):
            outputs = await model.run({"x": [3.0, 4.0]})
            assert [value[0] for value in outputs.values()] == [1, normal(99)[0], 3]
            for value in outputs.values():
                value[:] = 0


async def test_shapes_get_a_graph_when_they_come_again(lookup):
    await lookup.run({"ids": [[1, 2]]})
    assert ops_in(lookup.graph) == []
    await lookup.run({"ids": [[3, 4]]})
    assert ops_in(lookup.graph) == ["take"]


async def test_shape_arithmetic_stays_on_the_host(mock_backend, tmp_path):
    text = """g(float[A, B] x) => (float[?, 2] y, int64[2] sizes) {
        shape = Shape(x)  count = ReduceProd(shape)  rows = Div(count, two)
        sizes = Concat<axis=0>(rows, two)  pairs = Reshape(x, sizes)  y = Relu(pairs) }"""
    feeds = {"x": normal(3, 4)}, {"x": normal(2, 5)}
    graph = await check(mock_backend, save(build(text, two=[2]), tmp_path), *feeds)
    assert ops_in(graph) == ["relu"]


async def test_a_shape_that_depends_on_data_is_read_at_every_run(mock_backend, tmp_path):
    text = """g(float[6] x, int64 n) => (float[?] y, int64[?] line, int64[1] before) {
        before = Shape(x)  twice = Add(x, x)  positive = Greater(twice, zero)
        found = NonZero(positive)  at = Squeeze(found, first)  kept = Gather(twice, at)
        y = Exp(kept)  end = Add(n, n)  line = Range(n, end, one) }"""
    path = save(build(text, zero=0.0, one=1, first=[0]), tmp_path)
    xs = normal(6), -normal(6), -abs(normal(6)), normal(6, seed=1)
    feeds = [{"x": x, "n": np.array(n)} for x, n in zip(xs, (2, 100, 0, 3), strict=True)]
    await check(mock_backend, path, *feeds)


async def test_random_nodes_are_neither_folded_merged_nor_replayed(mock_backend, tmp_path):
    text = (
        """g() => (float[4] a, float[4] b) { a = RandomNormalLike(w)  b = RandomNormalLike(w) }"""
    )
    async with OnnxModel(mock_backend, save(build(text, w=normal(4)), tmp_path)) as model:
        draws = [x[0] for _ in range(3) for x in (await model.run({})).values()]
    assert len(set(draws)) == 6


async def test_a_backend_without_graphs_runs_it_eagerly(tmp_path):
    async with MockBackend(capabilities={"supports_graphs": False}) as backend:
        path = save(build(LOOKUP, table=normal(10, 8)), tmp_path)
        await check(backend, path, {"ids": np.array([[1, 2]])})


async def test_local_functions(mock_backend, tmp_path):
    text = """g(float[N] x) => (float[N] y) { a = local.Twice<slope=0.5>(x)  y = local.Leak(a) }
        <domain: "local", opset_import: ["": 20]>
        Leak <alpha: float = 0.1> (x, most) => (y) {
            a = LeakyRelu<alpha: float = @alpha>(x)  y = Clip(a, "", most) }
        <domain: "local", opset_import: ["": 20, "local": 1]>
        Twice <slope> (x) => (y) {
            one = Constant<value_float=1.0>()
            a = local.Leak<alpha: float = @slope>(x, one)  y = Add(a, a) }"""
    await check(mock_backend, save(build(text), tmp_path), {"x": normal(20)})


@pytest.mark.parametrize(
    "condition",
    ["n = Size(x)  flag = Greater(n, four)", "s = ReduceSum<keepdims=0>(x)  flag = Less(s, zero)"],
)
async def test_if(mock_backend, tmp_path, condition):
    text = f"""g(float[N] x) => (float[?] y) {{ {condition}  outer = Neg(x)
        y = If(flag) <
            then_branch = a() => (float[?] z) {{ p = Less(x, zero)  z = Compress(outer, p) }},
            else_branch = b() => (float[?] z) {{ z = Add(outer, w) }}> }}"""
    xs = abs(normal(3)), -abs(normal(3)), normal(9), abs(normal(9))
    path = save(build(text, four=4, zero=0.0, w=[2.0]), tmp_path)
    await check(mock_backend, path, *({"x": x} for x in xs))


async def test_loop(mock_backend, tmp_path):
    text = """g(float[9] x, int64 trips) => (float[9] last, float[?, 9] all) {
        last, all = Loop(trips, yes, x) <body = b(int64 i, bool c, float[9] h)
            => (bool go, float[9] next, float[9] seen) {
            p = MatMul(h, w)  step = Gather(x, i)  next = Add(p, step)  seen = Tanh(next)
            most = ReduceMax<keepdims=0>(next)  go = Less(most, limit) }> }"""
    path = save(build(text, yes=True, w=normal(9, 9), limit=50.0), tmp_path)
    await check(mock_backend, path, *({"x": normal(9), "trips": np.array(n)} for n in (0, 2, 9)))


async def test_scan(mock_backend, tmp_path):
    text = """g(float[2] start, float[2, N] x) => (float[2] last, float[2, N] all) {
        last, all = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[-1],
            scan_input_directions=[1], scan_output_axes=[1], scan_output_directions=[1],
            body = b(float[2] h, float[2] item) => (float[2] next, float[2] seen) {
                half = Mul(h, start)  next = Add(half, item)  seen = Neg(next) }> }"""
    await check(mock_backend, save(build(text), tmp_path), {"start": normal(2), "x": normal(2, 5)})


@pytest.mark.parametrize("start", ["x", "constant"], ids=["on the device", "on the host"])
async def test_an_endless_loop_can_be_cancelled(mock_backend, tmp_path, start):
    path = save(build(ENDLESS.format(start=start), yes=True, constant=[1.0]), tmp_path)
    async with OnnxModel(mock_backend, path) as model:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(model.run, {"x": [1.0]})
            await under_way(mock_backend)
            tasks.cancel_scope.cancel()
        assert await mock_backend.run(str, "free again") == "free again"


@pytest.mark.parametrize(
    "body", ["y = ConstantOfShape(huge)", "y = Expand(x, huge)", "y = Expand(one, huge)"]
)
async def test_a_huge_result_meets_the_memory_limit(tmp_path, body):
    model = build(f"g(float[1] x) => (float[?, ?] y) {{ {body} }}", huge=[2**20] * 2, one=1.0)
    backend = MockBackend(memory_limit=1 << 20)
    async with backend, OnnxModel(backend, save(model, tmp_path)) as loaded:
        for _ in range(2):
            with pytest.raises(OutOfMemoryError):
                await loaded.run({"x": [1.0]})

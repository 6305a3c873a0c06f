"""Axes so long that their work is cut into stages, and reductions wide enough to fill registers."""

import numpy as np
import pytest

from treadle import DataType
from treadle.core.layout import dense
from treadle.cpu.kernels import lower
from treadle.ops import PUBLIC


@pytest.fixture
def random():
    return np.random.default_rng(0)


def run(cpu, op, *args, **named):
    placed = (cpu.factory.from_numpy(x) if isinstance(x, np.ndarray) else x for x in args)
    return getattr(cpu.ops, op)(*placed, **named).to_numpy()


@pytest.mark.parametrize("length", [64, 65, 700, 32768, 32769, 100_003])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_sorting_is_stable_at_every_length(cpu, random, length, dtype):
    values = random.integers(-(2**40), 2**40, length // 3).astype(dtype)
    if dtype == "float32":
        values[:6] = np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf
    x = random.choice(values, (2, length))
    rising = x.argsort(stable=True)
    falling = length - 1 - x[:, ::-1].argsort(stable=True)[:, ::-1]
    for descending, order in (False, rising), (True, falling):
        assert np.array_equal(run(cpu, "argsort", x, descending=descending), order)
        expected = np.take_along_axis(x, order, 1)
        assert run(cpu, "sort", x, descending=descending).tobytes() == expected.tobytes()


@pytest.mark.parametrize("shape", [(2, 1_100_000, 1), (2, 1100, 1030), (1, 400_000, 3)])
def test_a_cumulative_sum_carries_on_from_stage_to_stage(cpu, random, shape):
    x = random.integers(-9, 10, shape).astype(np.float32)
    assert np.array_equal(run(cpu, "cumulative_sum", x, 1, True)[:, 1:], x.cumsum(1))


@pytest.mark.parametrize("shape", [(600_000, 1), (1500, 300)])
def test_the_last_index_wins_across_stages(cpu, random, shape):
    index = random.integers(50, size=shape)
    positions = np.indices(shape, np.int32)[0]
    expected = np.zeros((50, shape[1]), np.int32)
    np.maximum.at(expected, (index, np.arange(shape[1])), positions)
    assert np.array_equal(run(cpu, "scatter", 0 * expected, 0, index, positions), expected)


@pytest.mark.parametrize("op", ["min", "max", "argmin", "argmax", "sum"])
@pytest.mark.parametrize("axis", [0, 1])
def test_wide_reductions_agree_with_numpy(cpu, random, op, axis):
    x = random.integers(-99, 100, (75, 1100)).astype(np.float32)
    x[random.integers(75, size=20), random.integers(1100, size=20)] = np.nan
    assert np.array_equal(run(cpu, op, x, axis), getattr(x, op)(axis), equal_nan=True)


@pytest.mark.parametrize("op", ["sum", "mean", "prod", "min", "max", "var"])
def test_axes_that_lie_apart_reduce_as_one(cpu, random, op):
    x = random.uniform(0.9, 1.1, (3, 4, 2, 5, 7, 6)).astype(np.float32)
    expected = getattr(x.astype(np.float64), op)((0, 2, 4, 5))
    np.testing.assert_allclose(run(cpu, op, x, (0, 2, 4, 5)), expected, rtol=1e-6)


@pytest.mark.parametrize("op", ["sort", "argsort"])
def test_a_long_sort_is_cut_into_chunks_between_which_a_cancel_is_seen(op):
    call = PUBLIC[op].check(dense((1 << 24,), DataType.FLOAT32), -1, False, True)
    steps = [step for stage in lower(call, threads=2).stages for step in stage]
    assert max(step.nanoseconds / len(step.chunks) for step in steps) < 1e6

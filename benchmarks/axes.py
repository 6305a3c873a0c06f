"""Ops along axes, and ops that place elements, against NumPy and PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import OURS, Row, Setting, check, race
from benchmarks.peers import as_array, cpu_backend, pytorch
from treadle import ComputeBackend

NUMPY, PYTORCH = "numpy", "pytorch"


def _cases(backend: ComputeBackend, torch: Any) -> dict[str, tuple[str, Any, Any, Any]]:
    """For each job: its inputs' names, our op, NumPy's and PyTorch's."""
    ops, pad = backend.ops, torch.nn.functional.pad

    def alike(inputs: str, op: str, theirs: str, *args: Any) -> tuple[str, Any, Any, Any]:
        functions = getattr(ops, op), getattr(np, op), getattr(torch, theirs)
        return inputs, *(lambda x, fn=fn: fn(x, *args) for fn in functions)

    def scatter(x: Any, index: Any, src: Any) -> Any:
        np.put_along_axis(result := x.copy(), index, src, 1)
        return result

    return {
        "min": alike("x", "min", "amin", -1),
        "min of columns": alike("x", "min", "amin", 0),
        "argmin": alike("x", "argmin", "argmin", -1),
        "prod": alike("near_one", "prod", "prod", -1),
        "any": alike("falses", "any", "any", -1),
        "any of columns": alike("falses", "any", "any", 0),
        "all of floats": alike("x", "all", "all", -1),
        "sum of two axes": alike("cube", "sum", "sum", (0, 2)),
        "var": ("x", partial(ops.var, axis=1), partial(np.var, axis=1), lambda x: x.var(1, False)),
        "log_softmax": ("x", ops.log_softmax, None, lambda x: x.log_softmax(-1)),
        "cumulative_sum": (
            "x",
            partial(ops.cumulative_sum, axis=1),
            partial(np.cumsum, axis=1),
            lambda x: x.cumsum(1),
        ),
        "cumulative_sum of columns": (
            "x",
            partial(ops.cumulative_sum, axis=0),
            partial(np.cumsum, axis=0),
            lambda x: x.cumsum(0),
        ),
        "sort": ("x", ops.sort, partial(np.sort, stable=True), lambda x: x.sort(stable=True)[0]),
        "sort, against unstable ones": ("x", ops.sort, np.sort, lambda x: x.sort()[0]),
        "argsort": (
            "x",
            ops.argsort,
            partial(np.argsort, stable=True),
            partial(torch.argsort, stable=True),
        ),
        "take rows": (
            "x rows",
            partial(ops.take, axis=0),
            partial(np.take, axis=0),
            lambda x, at: x.index_select(0, at),
        ),
        "take columns": (
            "x columns",
            partial(ops.take, axis=1),
            partial(np.take, axis=1),
            lambda x, at: x.index_select(1, at),
        ),
        "take_along_axis": (
            "x order",
            ops.take_along_axis,
            partial(np.take_along_axis, axis=1),
            lambda x, at: x.gather(1, at),
        ),
        "scatter": (
            "x order x",
            lambda x, at, src: ops.scatter(x, 1, at, src),
            scatter,
            lambda x, at, src: x.scatter(1, at, src),
        ),
        "pad": (
            "x",
            lambda x: ops.pad(x, (2,) * 4),
            lambda x: np.pad(x, 2),
            lambda x: pad(x, (2,) * 4),
        ),
        "pad by reflecting": (
            "cube",
            lambda x: ops.pad(x, (1,) * 4, "reflect"),
            lambda x: np.pad(x, [(0, 0), (1, 1), (1, 1)], "reflect"),
            lambda x: pad(x, (1,) * 4, "reflect"),
        ),
        "tile": alike("x", "tile", "tile", (2, 2)),
        "repeat rows": alike("x", "repeat", "repeat_interleave", 2, 0),
        "repeat elements": alike("x", "repeat", "repeat_interleave", 2, 1),
        "tril": alike("x", "tril", "tril"),
        "arange": ("size", backend.factory.arange, np.arange, torch.arange),
    }


def _inputs(generator: np.random.Generator, rows: int, width: int) -> dict[str, Any]:
    x = generator.standard_normal((rows, width), np.float32)
    return {
        "x": x,
        "near_one": 1 + x / 100,
        "falses": np.full(x.shape, False),
        "cube": x.reshape(rows // 4, 4, width),
        "rows": generator.integers(rows, size=rows),
        "columns": generator.integers(width, size=width),
        "order": x.argsort(1),
        "size": x.size,
    }


def _rows(setting: Setting, rows: int, width: int, target: str) -> Iterator[Row]:
    torch, inputs = pytorch(setting.threads), _inputs(setting.generator, rows, width)
    with cpu_backend(setting.threads) as backend:
        placers = {OURS: backend.factory.from_numpy, NUMPY: np.asarray, PYTORCH: torch.from_numpy}
        for job, (names, *functions) in _cases(backend, torch).items():
            given = [inputs[name] for name in names.split()]
            contenders: dict[str, Callable[[], Any]] = {
                name: partial(fn, *(x if isinstance(x, int) else place(x) for x in given))
                for (name, place), fn in zip(placers.items(), functions, strict=True)
                if fn is not None
            }
            check(job, as_array(contenders[OURS]()), as_array(contenders[PYTORCH]()), 1e-4)
            seconds = race(contenders, min(setting.rounds, 5), least=0.01)
            yield Row(f"{job} {rows} x {width}", seconds, target=target)


def large(setting: Setting) -> Iterator[Row]:
    rows, width = map(int, setting.generator.integers((200, 2000), (300, 3000)))
    return _rows(setting, 4 * rows, width, "0.8x")


def small(setting: Setting) -> Iterator[Row]:
    return _rows(setting, 4, int(setting.generator.integers(8, 33)), "5 us")

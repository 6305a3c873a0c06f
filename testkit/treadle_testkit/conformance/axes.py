"""What samples are too small to show about sorts, scans and scatters, and `arange`."""

from typing import Any

import numpy as np
import pytest

from treadle_interfaces import (
    ComputeBackend,
    DTypeError,
    InvalidArgumentError,
    OutOfRangeError,
    ShapeError,
)
from treadle_testkit.conformance.base import Suite, needs
from treadle_testkit.conformance.placing import place
from treadle_testkit.conformance.records import RECORDS
from treadle_testkit.conformance.samples import Arguments
from treadle_testkit.conformance.values import check_results
from treadle_testkit.helpers import assert_close


def _check(backend: ComputeBackend, op: str, **args: Any) -> None:
    needs(backend, ops=[op], dtypes=[args["x"].dtype])
    tensors: Arguments = place(backend, args)
    check_results(RECORDS[op], args, RECORDS[op].run(backend, **tensors), tensors["x"].dtype)


class AxisTests(Suite):
    @pytest.mark.parametrize("descending", [False, True])
    def test_a_long_sort_is_stable(self, backend: ComputeBackend, descending: bool) -> None:
        random = np.random.default_rng(self.seed)
        values = [np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, *random.normal(size=60)]
        x = random.choice(values, 1100).astype(np.float32)
        _check(backend, "argsort", x=x, descending=descending)

    @pytest.mark.parametrize("axis", [0, 1])
    def test_the_last_of_many_equal_indices_wins(self, backend: ComputeBackend, axis: int) -> None:
        random = np.random.default_rng(self.seed)
        x, src = np.zeros((3, 3), np.float32), random.normal(size=(700, 3)).astype(np.float32)
        index = random.integers(-3, 3, src.shape, np.int32)
        index, src = (index.T, src.T) if axis else (index, src)
        _check(backend, "scatter", x=x, axis=axis, index=index, src=src)

    @pytest.mark.parametrize(
        "op",
        ["flip", "broadcast_to", "take", "scatter", "pad", "tril", "var", "cumulative_sum", "sort"],
    )
    def test_a_graph_gives_what_the_op_gives(self, backend: ComputeBackend, op: str) -> None:
        needs(backend, ops=[op], features=["graphs"])
        record = RECORDS[op]
        args = record.example(self.seed)
        others = place(backend, args)
        x = others.pop("x")
        compiled = backend.compile(lambda x: record.run(backend, x=x * 1, **others))
        for _ in range(2):
            check_results(record, args, compiled(x), record.usual_dtype)

    def test_a_cumulative_sum_does_not_drift(self, backend: ComputeBackend) -> None:
        needs(backend, ops=["cumulative_sum"])
        x = np.ones(5000, np.float32)
        x[0] = 2**24  # Adding 1 to this changes nothing in float32.
        assert backend.ops.cumulative_sum(place(backend, x))[4998].item() == 2**24 + 4998

    @pytest.mark.parametrize("op", ["take", "take_along_axis", "scatter"])
    def test_no_index_fits_an_empty_axis(self, backend: ComputeBackend, op: str) -> None:
        needs(backend, ops=[op])
        x, index = backend.factory.ones(0), backend.factory.zeros(2, "int32")
        args = (x, 0, index, 1.0) if op == "scatter" else (x, index, 0)
        with pytest.raises(OutOfRangeError, match=f"^{op}: "):
            RECORDS[op].run(backend, *args).to_numpy()

    @pytest.mark.parametrize(
        ("args", "dtype", "expected"),
        [
            ((3,), "int64", [0, 1, 2]),
            ((5, 0, -2), "int64", [5, 3, 1]),
            ((5, 0), "int64", []),
            ((2**62, 2**62 + 2), "int64", [2**62, 2**62 + 1]),
            ((-(2**63), 2**63 - 1, 2**62), "int64", [-(2**63), -(2**62), 0, 2**62]),
            ((-1, 0, 0.25), "float32", [-1, -0.75, -0.5, -0.25]),
            ((2.0,), "float32", [0, 1]),
            ((0, 3, 1, "float16"), "float16", [0, 1, 2]),
            ((255, -1, -255, "uint8"), "uint8", [255, 0]),
            ((7, 210007, 3, "int32"), "int32", range(7, 210007, 3)),
        ],
    )
    def test_arange_counts_up_to_its_stop(
        self, backend: ComputeBackend, args: Any, dtype: str, expected: Any
    ) -> None:
        needs(backend, dtypes=[dtype])
        result = backend.factory.arange(*args)
        assert (result.dtype, result.tolist()) == (dtype, list(expected))

    def test_arange_does_not_add_up_rounding_errors(self, backend: ComputeBackend) -> None:
        expected = (np.arange(70000) * 0.1).astype(np.float32)
        assert_close(backend.factory.arange(0, 7000, 0.1), expected, rtol=0, atol=0)

    @pytest.mark.parametrize(
        ("error", "args"),
        [
            (InvalidArgumentError, (0, 5, 0)),
            (InvalidArgumentError, (np.inf,)),
            (InvalidArgumentError, (0, 257, 1, "uint8")),
            (DTypeError, (0, 2, 0.5, "int32")),
            (DTypeError, (0, 2, 1, "bool")),
            (DTypeError, ("3",)),
            (ShapeError, (0, 1e300, 1e-300)),
        ],
    )
    def test_arange_refuses_bad_arguments(
        self, backend: ComputeBackend, error: type[Exception], args: Any
    ) -> None:
        with pytest.raises(error, match=r"^arange: "):
            backend.factory.arange(*args)

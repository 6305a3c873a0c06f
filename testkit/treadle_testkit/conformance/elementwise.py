"""Elementwise functions at their edges and over their whole domains, and type promotion."""

from typing import Any

import numpy as np
import pytest

from treadle_interfaces import ComputeBackend, DataType
from treadle_testkit.conformance.base import Suite, needs
from treadle_testkit.conformance.functions import FunctionRecord, edges
from treadle_testkit.conformance.placing import place
from treadle_testkit.conformance.records import RECORDS
from treadle_testkit.conformance.samples import Arguments, Array
from treadle_testkit.conformance.values import check_results, expected_of

_FUNCTIONS = [record for record in RECORDS.values() if isinstance(record, FunctionRecord)]
_PROMOTIONS = [
    ("float16", "bfloat16", "float32"),
    ("float32", "float16", "float32"),
    ("int8", "uint8", "int32"),
    ("uint8", "uint32", "uint32"),
    ("int32", "uint32", "int64"),
    ("int64", "int8", "int64"),
]


def _check(backend: ComputeBackend, record: FunctionRecord, *operands: Array) -> None:
    args: Arguments = dict(zip(record.parameters, operands, strict=True))
    result = record.run(backend, **place(backend, args))
    check_results(record, args, result, DataType.parse(operands[0].dtype))
    if result.dtype.is_float:
        (expected,) = expected_of(record, args)
        zeros = result.to_numpy().astype(np.float32)[expected == 0]
        assert (np.signbit(zeros) == np.signbit(expected[expected == 0])).all(), "a zero's sign"


class ElementwiseTests(Suite):
    @pytest.mark.parametrize(
        ("record", "dtype"),
        [
            pytest.param(record, dtype, id=f"{record.name}-{dtype}")
            for record in _FUNCTIONS
            for dtype in record.dtypes
        ],
    )
    def test_function_is_right_at_the_edges(
        self, backend: ComputeBackend, record: FunctionRecord, dtype: DataType
    ) -> None:
        needs(backend, ops=[record.name], dtypes=[dtype])
        _check(backend, record, *np.meshgrid(*[edges(dtype)] * len(record.parameters)))

    @pytest.mark.parametrize(
        "record", [x for x in _FUNCTIONS if DataType.FLOAT32 in x.dtypes], ids=lambda x: x.name
    )
    def test_function_is_accurate_for_floats_of_every_size(
        self, backend: ComputeBackend, record: FunctionRecord
    ) -> None:
        needs(backend, ops=[record.name])
        random, shape = np.random.default_rng(self.seed), (len(record.parameters), 512)
        anything = 2 ** random.uniform(-149, 127.9, shape) * random.choice([-1, 1], shape)
        near_one = 1 + random.normal(0, 1e-3, shape)
        parts = anything, near_one, random.normal(0, 1, shape), random.uniform(-100, 100, shape)
        _check(backend, record, *random.permuted(np.hstack(parts).astype(np.float32), axis=1))

    @pytest.mark.parametrize("dtype", [DataType.FLOAT16, DataType.BFLOAT16])
    def test_nextafter_steps_in_the_tensors_own_dtype(
        self, backend: ComputeBackend, dtype: DataType
    ) -> None:
        needs(backend, ops=["nextafter"], dtypes=[dtype])
        infinity = np.array(np.inf, dtype.numpy).view(np.uint16)
        bits = np.r_[:300, infinity - 300 : infinity].astype(np.uint16)
        lower, upper = (place(backend, x.view(dtype.numpy)) for x in (bits, bits + 1))
        assert backend.ops.nextafter(lower, np.inf).tolist() == upper.tolist()
        assert backend.ops.nextafter(upper, -np.inf).tolist() == lower.tolist()

    @pytest.mark.parametrize(("first", "second", "wide"), _PROMOTIONS)
    def test_operands_of_one_kind_promote(
        self, backend: ComputeBackend, first: str, second: str, wide: str
    ) -> None:
        needs(backend, ops=["add", "where", "concat", "stack"], dtypes=[first, second, wide])
        ops, a, b = backend.ops, edges(DataType(first))[-4:], edges(DataType(second))[-4:]
        mask = np.array([True, False, False, True])

        def mixed(mask: Any, a: Any, b: Any) -> list[Any]:
            return [ops.add(a, b), ops.where(mask, a, b), ops.concat([a, b]), ops.stack([a, b])]

        x, y = a.astype(wide), b.astype(wide)
        expected = x + y, np.where(mask, x, y), np.concatenate([x, y]), np.stack([x, y])
        runs: list[Any] = [mixed]
        if backend.capabilities().supports_graphs:
            runs.append(backend.compile(mixed))
        for run in runs:
            for result, right in zip(run(*place(backend, [mask, a, b])), expected, strict=True):
                np.testing.assert_array_equal(result.to_numpy(), right, strict=True)

"""Every op's values and refusals."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytest

from treadle_interfaces import (
    ComputeBackend,
    DataType,
    InvalidArgumentError,
    OutOfRangeError,
    UnsupportedError,
)
from treadle_testkit.conformance.base import Suite, needs
from treadle_testkit.conformance.placing import is_float, place, widened
from treadle_testkit.conformance.record import Known, OpRecord
from treadle_testkit.conformance.records import RECORDS
from treadle_testkit.conformance.samples import Arguments, Draw
from treadle_testkit.helpers import assert_close, wait_for

_INDEXING = "take", "take_along_axis", "scatter"

each_op = pytest.mark.parametrize("record", RECORDS.values(), ids=list(RECORDS))
each_known_value = pytest.mark.parametrize(
    ("record", "known"),
    [
        pytest.param(record, known, id=f"{name}-{known.about}")
        for name, record in RECORDS.items()
        for known in record.known
    ],
)


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def expected_of(record: OpRecord, args: Arguments) -> list[Any]:
    with np.errstate(all="ignore"):
        results = record.reference(**{name: widened(value) for name, value in args.items()})
    return [np.asarray(result) for result in as_tuple(results)]


def check_results(record: OpRecord, args: Arguments, results: Any, dtype: DataType) -> None:
    for result, expected in zip(as_tuple(results), expected_of(record, args), strict=True):
        kind = dtype if is_float(expected) else expected.dtype.name
        assert result.dtype == kind, f"the dtype is {result.dtype}, but {kind} was expected"
        if is_float(expected):
            with np.errstate(over="ignore"):
                narrow = expected.astype(dtype.numpy).astype(np.float64)
            expected = np.where(np.isinf(narrow), narrow, expected)
        rtol, atol = record.tolerance(kind)
        assert_close(result, expected, rtol=rtol, atol=atol)


def _faults(
    backend: ComputeBackend, op: str, empty: bool = False
) -> tuple[Callable[..., Any], list[Any], list[Any]]:
    """A function of index tensors, arguments that are fine, and arguments that are out of range."""
    ops, factory = backend.ops, backend.factory
    if op == "embedding":
        wrong = [[[0, id]] for id in (-1, 3, 999999, -(2**31))]
        return partial(ops.embedding, factory.ones((3, 0 if empty else 8))), [[0, 2]], wrong
    if op in _INDEXING:
        x, outside = factory.ones((0 if empty else 1, 3)), [[[[0, at]]] for at in (3, -4, -(2**31))]
        if op == "scatter":
            return lambda index: ops.scatter(x, 1, index, 2.0), [[[0, -3]]], outside
        return partial(getattr(ops, op), x, axis=1), [[[0, -3]]], outside
    if op == "sample":
        draw = partial(ops.sample, factory.ones((1, 3)), 0, 0, 0.0, 0, 1.0, 2.0)
        return draw, [[[0, -1]]], [[[[0, id]]] for id in (3, -2, 999999)]
    cache, x = factory.kv_cache(2, 4, 1, 8), factory.ones((1, 0 if empty else 1, 8))
    fn = (
        partial(ops.write_kv, cache, x, x)
        if op == "write_kv"
        else partial(ops.paged_attention, x, cache)
    )
    pages = [[[[0, page]], [0], [5]] for page in (-1, 2, 999999)]
    sequences = [[[[0, 1]], [sequence], [5]] for sequence in (-2, 1, 999999)]
    positions = [[[[0, 1]], [0], [position]] for position in (-1, 8, 999999)]
    return fn, [[[0, 1]], [0], [5]], pages + sequences + positions


class ValueTests(Suite):
    def _check_samples(
        self, backend: ComputeBackend, record: OpRecord, dtype: DataType, mixed: Sequence[DataType]
    ) -> None:
        needs(backend, ops=[record.name], dtypes=[dtype])
        seed = self.seed, zlib.crc32(f"{record.name} {dtype} {len(mixed)}".encode())
        # Mixed dtypes take turns, and the first three cases would give some only an empty one.
        for case in range(3, 8) if mixed else range(record.example_count(self.examples)):
            draw = Draw(seed, case, dtype, mixed)
            args = record.sample(draw)
            tensors = place(backend, args, None if case % 4 == 3 else draw.random)
            try:
                check_results(record, args, record.run(backend, **tensors), dtype)
            except Exception as error:
                shown = {name: getattr(each, "layout", each) for name, each in tensors.items()}
                error.add_note(f"In case {case} of seed {self.seed}: {record.name} of {shown}")
                raise

    @pytest.mark.parametrize(
        ("record", "dtype"),
        [
            pytest.param(record, dtype, id=f"{name}-{dtype}")
            for name, record in RECORDS.items()
            for dtype in record.dtypes
        ],
    )
    def test_op_agrees_with_its_reference(
        self, backend: ComputeBackend, record: OpRecord, dtype: DataType
    ) -> None:
        self._check_samples(backend, record, dtype, ())

    @pytest.mark.parametrize("op", [name for name, record in RECORDS.items() if record.mixes])
    def test_weights_and_indices_may_have_any_dtype(self, backend: ComputeBackend, op: str) -> None:
        claimed = sorted(backend.capabilities().supported_dtypes)
        self._check_samples(backend, RECORDS[op], DataType.FLOAT32, claimed)

    @each_known_value
    def test_op_gives_known_values(
        self, backend: ComputeBackend, record: OpRecord, known: Known
    ) -> None:
        dtypes = [each.dtype for each in known.args.values() if isinstance(each, np.ndarray)]
        needs(backend, ops=[record.name], dtypes=dtypes)
        results = record.run(backend, **place(backend, known.args))
        for result, expected in zip(as_tuple(results), as_tuple(known.expected), strict=True):
            within = known.within if result.dtype.is_float else 0
            assert_close(result, expected, rtol=within and 1e-6, atol=within)

    @each_op
    def test_op_refuses_bad_arguments(self, backend: ComputeBackend, record: OpRecord) -> None:
        needs(backend, ops=[record.name])
        for error, args in record.bad:
            tensors = place(backend, args)
            with pytest.raises(error, match=f"^{record.name}: "):
                record.run(backend, *tensors)

    @each_op
    def test_op_leaves_its_inputs_alone(self, backend: ComputeBackend, record: OpRecord) -> None:
        needs(backend, ops=[record.name])
        args = record.example(self.seed)
        tensors = place(backend, args)
        record.run(backend, **tensors)
        for name, value in args.items():
            if isinstance(value, np.ndarray):
                assert_close(tensors[name], value, rtol=0, atol=0)

    def test_unclaimed_ops_are_refused(self, backend: ComputeBackend) -> None:
        for name in RECORDS.keys() - backend.capabilities().supported_ops:
            args = RECORDS[name].example(self.seed)
            with pytest.raises(UnsupportedError):
                RECORDS[name].run(backend, **place(backend, args))

    @pytest.mark.parametrize("mode", ["eager", "replay"])
    @pytest.mark.parametrize(
        "op", ["embedding", "write_kv", "paged_attention", "sample", *_INDEXING]
    )
    def test_an_index_out_of_range_fails_that_call_alone(
        self, backend: ComputeBackend, op: str, mode: str
    ) -> None:
        needs(backend, ops=[op], features=["graphs"] if mode == "replay" else [])
        fn, fine, wrong = _faults(backend, op)

        def tensors(lists: list[Any]) -> list[Any]:
            return [backend.factory.from_numpy(each, "int32") for each in lists]

        def run(lists: list[Any]) -> Any:
            result = wait_for(partial(backend.run, fn, *tensors(lists)))
            return None if result is None else result.tolist()

        expected = run(fine)
        if mode == "replay":
            fn = wait_for(partial(backend.capture, fn, *tensors(fine)))
        for lists in wrong:
            with pytest.raises(OutOfRangeError):
                run(lists)
            assert run(fine) == expected
        assert backend.status().is_ready

    @pytest.mark.parametrize("op", ["embedding", "paged_attention", "take", "take_along_axis"])
    def test_indices_are_checked_even_where_the_result_is_empty(
        self, backend: ComputeBackend, op: str
    ) -> None:
        needs(backend, ops=[op])
        fn, fine, wrong = _faults(backend, op, empty=True)
        calls = [fn]
        if backend.capabilities().supports_graphs:
            calls.append(backend.compile(fn))
        for call in calls:
            assert call(*(backend.factory.from_numpy(x, "int32") for x in fine)).size == 0
            for lists in wrong:
                with pytest.raises(OutOfRangeError):
                    call(*(backend.factory.from_numpy(x, "int32") for x in lists)).to_numpy()

    def test_a_number_is_rounded_once(self, backend: ComputeBackend) -> None:
        needs(backend, ops=["compare"], dtypes=["float16"])
        just_past_a_tie = 1 + 2**-11 + 2**-30
        x = backend.factory.full((), just_past_a_tie, "float16")
        assert (x.item(), (x == just_past_a_tie).item()) == (1 + 2**-10, True)

    def test_an_id_past_32_bits_does_not_wrap(self, backend: ComputeBackend) -> None:
        needs(backend, ops=["embedding"], dtypes=["int64"])
        ids = backend.factory.from_numpy([2**32], "int64")
        with pytest.raises(OutOfRangeError):
            backend.ops.embedding(backend.factory.ones((3, 8)), ids).to_numpy()

    @pytest.mark.parametrize(("name", "value"), [("temperature", -1), ("top_p", np.nan)])
    def test_a_bad_setting_in_one_row_is_refused(
        self, backend: ComputeBackend, name: str, value: float
    ) -> None:
        needs(backend, ops=["sample"])
        setting: Any = {name: backend.factory.from_numpy([1.0, value])}
        with pytest.raises(InvalidArgumentError, match=name):
            backend.ops.sample(backend.factory.ones((2, 5)), 0, 0, **setting).to_numpy()

    @pytest.mark.parametrize("op", ["linear", "softmax", "rms_norm", "sum", "argmax", "add"])
    def test_op_is_right_on_inputs_large_enough_to_be_split(
        self, backend: ComputeBackend, op: str
    ) -> None:
        needs(backend, ops=[op])
        random = np.random.default_rng(self.seed)
        x, weight = (random.normal(0, 0.125, (n, 4099)).astype(np.float32) for n in (19, 37))
        choices: dict[str, Arguments] = {
            "linear": {"x": x, "weight": weight},
            "rms_norm": {"x": x, "weight": weight[0]},
            "sum": {"x": x, "axis": -1},
            "add": {"a": x, "b": weight[0]},
        }
        args = choices.get(op, {"x": x})
        result = RECORDS[op].run(backend, **place(backend, args))
        check_results(RECORDS[op], args, result, DataType.FLOAT32)

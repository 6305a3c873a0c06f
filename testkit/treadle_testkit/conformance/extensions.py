"""Each of the ops' extensions is right, or refused by name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from treadle.engine import EXTENSIONS
from treadle_interfaces import (
    ComputeBackend,
    DataType,
    InvalidArgumentError,
    OutOfRangeError,
    QuantType,
    TensorLike,
    UnsupportedError,
)
from treadle_testkit.conformance.base import Suite, needs
from treadle_testkit.conformance.extended_cases import EXTENDED
from treadle_testkit.conformance.placing import place, widened
from treadle_testkit.conformance.quantized import (
    MAX_ERROR,
    random_weight,
    relative_error,
    rounding_bound,
)
from treadle_testkit.conformance.record import Known, f32, float_ones, i32
from treadle_testkit.conformance.records import RECORDS
from treadle_testkit.conformance.samples import Arguments, Draw, Pages
from treadle_testkit.conformance.values import check_results, expected_of
from treadle_testkit.helpers import assert_close, wait_for

each_extended_op = pytest.mark.parametrize("op", EXTENDED)


@contextmanager
def unless_refused(backend: ComputeBackend, op: str) -> Iterator[None]:
    """Skip the test if the backend refuses an extension by name."""
    needs(backend, ops=[op])
    try:
        yield
    except UnsupportedError as error:
        for extension in EXTENSIONS:
            if re.match(r"{}: .*\b{}\b".format(*extension.split(".")), str(error)):
                pytest.skip(str(error))
        raise


def _check(backend: ComputeBackend, op: str, args: Arguments) -> None:
    result = RECORDS[op].run(backend, **place(backend, args))
    check_results(RECORDS[op], args, result, DataType.FLOAT32)


class ExtensionTests(Suite):
    @each_extended_op
    @pytest.mark.parametrize("dtype", [DataType.FLOAT32, DataType.BFLOAT16], ids=str)
    def test_extensions_agree_with_their_references(
        self, backend: ComputeBackend, op: str, dtype: DataType
    ) -> None:
        needs(backend, dtypes=[dtype])
        with unless_refused(backend, op):
            for case in range(self.examples):
                draw = Draw([self.seed, dtype.itemsize], case, dtype, ())
                args = EXTENDED[op].sample(draw)
                result = RECORDS[op].run(backend, **place(backend, args, draw.random))
                check_results(RECORDS[op], args, result, dtype)

    @pytest.mark.parametrize(
        ("op", "known"),
        [
            pytest.param(op, known, id=f"{op}-{known.about}")
            for op, cases in EXTENDED.items()
            for known in cases.known
        ],
    )
    def test_extensions_give_known_values(
        self, backend: ComputeBackend, op: str, known: Known
    ) -> None:
        with unless_refused(backend, op):
            result = RECORDS[op].run(backend, **place(backend, known.args))
        for each in result, *expected_of(RECORDS[op], known.args):
            assert_close(each, known.expected, rtol=0, atol=known.within)

    @each_extended_op
    def test_extensions_refuse_bad_arguments(self, backend: ComputeBackend, op: str) -> None:
        needs(backend, ops=[op])
        for error, changes in EXTENDED[op].bad:
            args = place(backend, EXTENDED[op].known[0].args | changes)
            with pytest.raises(error, match=f"^{op}: "):
                RECORDS[op].run(backend, **args)

    @pytest.mark.parametrize(("queries", "causal"), [(1, True), (40, True), (40, False)])
    def test_a_window_may_start_far_into_the_keys(
        self, backend: ComputeBackend, queries: int, causal: bool
    ) -> None:
        random = np.random.default_rng(self.seed)
        q, k, v = (random.standard_normal((1, 1, n, 8), np.float32) for n in (queries, 900, 900))
        k[:, :, :500] = v[:, :, :500] = np.nan
        with unless_refused(backend, "attention"):
            _check(backend, "attention", {"q": q, "k": k, "v": v, "causal": causal, "window": 300})

    @pytest.mark.parametrize("page_size", [5, 16])
    @pytest.mark.parametrize("positions", [[2399], [1500, 1501, 1502, 2399]], ids=len)
    def test_pages_before_the_window_may_be_given_away(
        self, backend: ComputeBackend, page_size: int, positions: list[int]
    ) -> None:
        random, pages, window = np.random.default_rng(self.seed), 3, 1100
        table = i32(random.integers(pages, size=2400 // page_size))  # Few pages, each many times.
        table[: (positions[0] + 1 - window) // page_size] = -1
        args = {
            "q": random.standard_normal((len(positions), 2, 8), np.float32),
            "cache": Pages(*random.standard_normal((2, pages, page_size, 1, 8), np.float32)),
            "block_table": table[None],
            "sequences": i32([0] * len(positions)),
            "positions": i32(positions),
        }
        with unless_refused(backend, "paged_attention"):
            _check(backend, "paged_attention", args | {"window": window})

    def test_quantized_experts_agree_with_their_values(
        self, backend: ComputeBackend, qtype: QuantType
    ) -> None:
        random = np.random.default_rng(self.seed)
        weight, values = random_weight(backend, qtype, 3, 37, 256)
        for shape in (1, 256), (9, 2, 256), (48, 2, 256):
            x = random.standard_normal(shape, np.float32)
            ids = i32(random.integers(3, size=(len(x), 2)))
            with unless_refused(backend, "linear"):
                result = backend.ops.linear(place(backend, x), weight, experts=place(backend, ids))
            expected = RECORDS["linear"].reference(widened(x), values, experts=ids)
            assert_close(result, expected, atol=rounding_bound(x, values))
        assert relative_error(result.to_numpy(), expected) < MAX_ERROR

    @pytest.mark.parametrize(("tokens", "outputs"), [(1, 2), (9, 2), (1, 0)])
    def test_an_expert_out_of_range_is_an_error(
        self, backend: ComputeBackend, tokens: int, outputs: int
    ) -> None:
        x, weight = place(backend, [float_ones(tokens, 4), float_ones(3, outputs, 4)])

        def run(last: int) -> None:
            ids = np.zeros((tokens, 2), np.int32)
            ids[-1, -1] = last
            backend.ops.linear(x, weight, experts=place(backend, ids))
            wait_for(backend.synchronize)

        with unless_refused(backend, "linear"):
            for wrong in -1, 3, 2**31 - 1:
                with pytest.raises(OutOfRangeError, match=f"^linear: expert {wrong} "):
                    run(wrong)
                run(2)

    def test_a_graph_routes_by_the_ids_of_each_replay(self, backend: ComputeBackend) -> None:
        needs(backend, features=["graphs"])
        args = EXTENDED["linear"].known[0].args
        x, weight, ids = place(backend, [args["x"], args["weight"], args["experts"]])

        def step(ids: TensorLike) -> TensorLike:
            return backend.ops.linear(x, weight, experts=ids) + 1

        with unless_refused(backend, "linear"):
            graph = wait_for(partial(backend.capture, step, ids))
        result = graph(place(backend, i32([[0, 2], [2, 2]])))
        assert_close(result, [[[2], [21]], [[41], [41]]], rtol=0, atol=0)

    @pytest.mark.parametrize(
        "wrong",
        [
            {"allowed": i32([[1], [0b10000]])},  # Only a bit past the vocabulary.
            {"min_p": f32([0, 2])},
            {"frequency_penalty": f32([0, np.inf])},
            {"presence_penalty": f32([0, np.nan])},
        ],
        ids=lambda wrong: next(iter(wrong)),
    )
    def test_a_row_that_cannot_be_drawn_from_is_an_error(
        self, backend: ComputeBackend, wrong: Arguments
    ) -> None:
        args = {"logits": float_ones(2, 4), "history": i32([[0], [0]]), **wrong}
        message = f"^sample: {next(iter(wrong))} .* row 1"
        with unless_refused(backend, "sample"), pytest.raises(InvalidArgumentError, match=message):
            backend.ops.sample(seeds=0, positions=0, **place(backend, args)).to_numpy()

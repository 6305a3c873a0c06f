"""What a query may not see has no effect on it, whatever is stored there."""

from typing import Any

import numpy as np
import pytest

from treadle_interfaces import ComputeBackend, DataType
from treadle_testkit.conformance.base import Suite, needs
from treadle_testkit.conformance.placing import place
from treadle_testkit.conformance.records import RECORDS
from treadle_testkit.conformance.samples import Arguments, Array, Pages
from treadle_testkit.conformance.values import check_results

_KEYS = 20
_NOT_FINITE = np.array([np.nan, np.inf, -np.inf], np.float32)

each_poisoned_input = pytest.mark.parametrize("poisoned", ["keys", "values"])


def _check(backend: ComputeBackend, op: str, args: Arguments, clean_args: Arguments) -> None:
    """`op` of `args` must give what the reference gives for `clean_args`."""
    needs(backend, ops=[op])
    result = RECORDS[op].run(backend, **place(backend, args))
    check_results(RECORDS[op], clean_args, result, DataType.FLOAT32)


class AttentionTests(Suite):
    def _gaussians(self, *shapes: tuple[int, ...]) -> list[Array]:
        random = np.random.default_rng(self.seed)
        return [random.standard_normal(shape, np.float32) for shape in shapes]

    @each_poisoned_input
    @pytest.mark.parametrize("hidden_by", ["mask", "bias"])
    def test_hidden_keys_and_values_need_not_be_finite(
        self, backend: ComputeBackend, hidden_by: str, poisoned: str
    ) -> None:
        q, k, v = self._gaussians((1, 4, 3, 8), (1, 2, _KEYS, 8), (1, 2, _KEYS, 8))
        hidden = [0, 9, _KEYS - 1]
        visible = np.ones((3, _KEYS), bool)
        visible[:, hidden] = False
        visible[2] = False  # A query that sees nothing still gives zeros.
        bias = np.where(visible, 0.5, -np.inf).astype(np.float32)
        clean: dict[str, Any] = {"q": q, "k": k, "v": v}
        clean[hidden_by] = visible if hidden_by == "mask" else bias

        name = "k" if poisoned == "keys" else "v"
        spoiled = clean[name].copy()
        spoiled[:, :, hidden, 5] = _NOT_FINITE
        _check(backend, "attention", clean | {name: spoiled}, clean)

    def test_a_value_that_is_not_finite_reaches_only_the_queries_that_see_it(
        self, backend: ComputeBackend
    ) -> None:
        q, k, v = self._gaussians((1, 2, 4, 8), (1, 1, _KEYS, 8), (1, 1, _KEYS, 8))
        v[0, 0, -2, :3] = _NOT_FINITE  # The last two queries see these.
        v[0, 0, -1, 2] = np.inf  # The last query also sees this, and inf - inf is NaN.
        needs(backend, ops=["attention"])
        tensors = place(backend, {"q": q, "k": k, "v": v})
        result = backend.ops.attention(**tensors, causal=True).to_numpy()

        unaffected = np.ones(q.shape, bool)
        unaffected[:, :, 2:, :3] = False
        assert (np.isfinite(result) == unaffected).all()
        assert np.isnan(result[:, :, 2:, 0]).all()
        assert np.isnan(result[:, :, 3, 2]).all()

    @each_poisoned_input
    def test_a_distance_bias_of_minus_infinity_hides_what_is_not_finite(
        self, backend: ComputeBackend, poisoned: str
    ) -> None:
        q, k, v = self._gaussians((2, 2, 8), (1, _KEYS, 1, 8), (1, _KEYS, 1, 8))
        sliding_window = np.array([[0, -1, -2, -np.inf]] * 2, np.float32)
        clean = {
            "q": q,
            "cache": Pages(k, v),
            "block_table": np.array([[0]], np.int32),
            "sequences": np.array([0, 0], np.int32),
            "positions": np.array([_KEYS - 2, _KEYS - 1], np.int32),
            "distance_bias": sliding_window,
        }

        spoiled = Pages(k.copy(), v.copy())
        getattr(spoiled, poisoned)[0, [0, 9, _KEYS - 5], 0, 5] = _NOT_FINITE
        _check(backend, "paged_attention", clean | {"cache": spoiled}, clean)

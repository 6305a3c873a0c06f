from contextlib import suppress
from itertools import product, starmap
from math import inf, nan

import numpy as np
import pytest

import treadle
from treadle.ops import PUBLIC
from treadle_testkit import random_quantized
from treadle_testkit.conformance.placing import place
from treadle_testkit.conformance.records import RECORDS

PLAIN = [
    *(None, True, -1, 0, 2**70, -(10**400), 0.5, nan, inf, 1j, "x", b"x", object(), float),
    *([], [[]], [None], (1, "a"), {}, range(2), np.ones(2), np.float16(1), np.complex64(1)),
    *(np.uint64(2**63), np.dtype("f8"), treadle.QuantType.Q8_0, treadle.Device("cpu")),
]


@pytest.mark.parametrize("op", RECORDS)
def test_any_one_argument_works_or_raises_a_treadle_error(mock_backend, op):
    factory, data = mock_backend.factory, random_quantized("q8_0", (2, 32)).data
    operands = [
        *starmap(factory.ones, product([(), (0,), (1, 1)], ["float32", "int32", "bool"])),
        factory.kv_cache(1, 1, 1, 1),
        mock_backend.weights.put_quantized("w", data, "q8_0", (2, 32)),
    ]
    sound = place(mock_backend, RECORDS[op].example(0))
    for name in PUBLIC[op].signature.parameters:
        for value in *PLAIN, *operands, operands[:2]:
            with suppress(treadle.TreadleError):
                getattr(mock_backend.ops, op)(**sound | {name: value})
    assert mock_backend.status().is_ready

import numpy as np
import pytest

from treadle.ops import PUBLIC
from treadle_testkit import assert_close
from treadle_testkit.conformance.records import RECORDS, choice
from treadle_testkit.conformance.values import as_tuple, each_known_value, expected_of


def test_every_op_has_a_record_and_a_known_value():
    assert RECORDS.keys() == PUBLIC.keys()
    assert all(record.known for record in RECORDS.values())


@each_known_value
def test_each_reference_gives_the_known_values(record, known):
    results = expected_of(record, known.args)
    for result, expected in zip(results, as_tuple(known.expected), strict=True):
        with np.errstate(over="ignore"):
            result = result.astype(np.float32) if result.dtype.kind == "f" else result
        assert_close(result, expected, atol=known.within)


def test_splitmix64_gives_its_usual_first_outputs():
    outputs = [choice.splitmix64(0, steps) for steps in (1, 2, 3)]
    assert outputs == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"top_k": 3}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_the_sampling_reference_draws_in_proportion(settings, shares):
    logits = np.tile(np.log([1, 4, 2, 3]), (3000, 1))
    tokens = choice.sample(logits, 1, np.arange(3000), **settings)
    assert_close(np.bincount(tokens) / 3000, shares, atol=0.03)

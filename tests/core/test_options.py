import pytest

import treadle
from treadle.core.options import Options


def test_options_come_from_arguments_and_then_the_environment(monkeypatch):
    monkeypatch.setenv("TREADLE_MEMORY_LIMIT", "2GiB")
    assert Options.read("cpu", memory_limit=None).memory_limit == 2**31
    assert Options.read("cpu", memory_limit="1MB").memory_limit == 10**6


@pytest.mark.parametrize("given", [{"memory_limit": 0}, {"memory_limit": "lots"}, {"thread": 2}])
def test_a_bad_option_is_named(given):
    with pytest.raises(treadle.InvalidArgumentError, match=f"cpu: bad option {next(iter(given))}="):
        Options.read("cpu", **given)

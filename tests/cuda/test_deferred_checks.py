"""Where a bad index raises, once its op has not waited for the device."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import treadle
from treadle_interfaces import OutOfRangeError

pytestmark = pytest.mark.anyio


@pytest.fixture
def look_up(backend):
    table = backend.factory.ones((2, 1))
    return lambda id: backend.ops.embedding(table, backend.factory.from_numpy([id]))


def bad_id():
    return pytest.raises(OutOfRangeError, match=r"^embedding: id 5 ")


async def test_a_bad_index_raises_once_at_the_next_read(look_up):
    with treadle.deferred_checks():
        result = look_up(5) + look_up(0)
        with bad_id():
            result.tolist()
        assert look_up(1).tolist() == [[1]]


async def test_of_several_faults_the_first_is_raised(backend, look_up):
    def take(index):
        return backend.ops.take(backend.factory.ones(2), backend.factory.from_numpy([index]), 0)

    with treadle.deferred_checks():
        result = take(0) + look_up(5) + look_up(6) + take(7)
        with bad_id():
            result.tolist()
        with pytest.raises(OutOfRangeError, match=r"^take: index 8 "):
            (take(8) + look_up(5)).tolist()


async def test_a_bad_index_that_is_never_read_raises_as_the_outermost_block_ends(look_up):
    passed = []

    @treadle.deferred_checks()
    def nested():
        with treadle.deferred_checks():
            look_up(5)
        passed.append("inner")

    with bad_id():
        nested()
    assert passed == ["inner"]
    assert look_up(1).tolist() == [[1]]


async def test_another_thread_is_neither_blocked_nor_given_the_fault(look_up):
    with ThreadPoolExecutor(1) as other, treadle.deferred_checks():
        result = look_up(5)
        assert other.submit(lambda: look_up(1).tolist()).result() == [[1]]
        with bad_id():
            result.tolist()


async def test_a_block_that_fails_leaves_no_fault_behind(look_up):
    @treadle.deferred_checks()
    def fail():
        look_up(5)
        raise KeyError

    with bad_id() as caught:
        fail()
    assert isinstance(caught.value.__context__, KeyError)
    assert look_up(1).tolist() == [[1]]

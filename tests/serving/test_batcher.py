import math

import anyio
import pytest

import treadle
from serving.jobs import Call, start
from treadle.serving import Batcher, OverloadedError, background, retry_in_halves
from treadle_testkit.conformance.lifecycle import within_patience

pytestmark = pytest.mark.anyio


class Roots:
    """Square roots, once `go` is set. It notes each batch, and each that was cancelled."""

    def __init__(self):
        self.batches, self.cancelled = [], []
        self.go, self.called = anyio.Event(), anyio.Semaphore(0)

    async def __call__(self, items):
        self.batches.append(items)
        self.called.release()
        try:
            await self.go.wait()
        except anyio.get_cancelled_exc_class():
            self.cancelled.append(items)
            raise
        return [math.sqrt(item) for item in items]


async def test_an_idle_batcher_adds_no_wait():
    (roots := Roots()).go.set()
    async with Batcher(roots, max_wait=math.inf) as batcher:
        with anyio.fail_after(30):
            assert [await batcher(4), await batcher(9)] == [2, 3]


async def test_awaits_gather_behind_a_running_batch_up_to_the_largest_size():
    roots = Roots()
    async with Batcher(roots, max_size=3, max_wait=math.inf) as batcher, background() as tasks:
        calls = [await start(tasks, batcher, n * n) for n in range(9)]
        assert roots.batches == [[0], [1, 4, 9]]
        roots.go.set()
        assert [await call.outcome() for call in calls] == list(range(9))
    assert roots.batches[2:] == [[16, 25, 36], [49, 64]]


async def test_a_part_batch_leaves_after_the_longest_wait():
    roots = Roots()
    async with Batcher(roots, max_wait=0.001) as batcher, background() as tasks:
        with anyio.fail_after(30):
            for item in 1, 4:
                Call(tasks, batcher, item)
                await roots.called.acquire()
        assert roots.batches == [[1], [4]]


async def test_a_bad_input_fails_only_its_own_caller():
    roots = Roots()
    async with Batcher(roots, concurrency=1) as batcher, background() as tasks:
        calls = [await start(tasks, batcher, item) for item in (0, 1, 4, -1, 9, 16)]
        roots.go.set()
        with pytest.raises(ValueError, match=r"math domain|nonnegative"):
            await calls.pop(3).outcome()
        assert [await call.outcome() for call in calls] == [0, 1, 2, 3, 4]
    assert roots.batches[1] == [1, 4, -1, 9, 16]


async def test_an_error_that_no_item_caused_is_not_retried():
    batches = []

    async def refuse(items):
        batches.append(items)
        raise OverloadedError("full")

    async with Batcher(refuse) as batcher:
        with pytest.raises(OverloadedError):
            await batcher.map([1, 2, 3])
    assert batches == [[1, 2, 3]]


async def test_a_cancelled_caller_leaves_the_others_alone():
    roots = Roots()
    async with Batcher(roots, max_size=2, max_wait=math.inf) as batcher, background() as tasks:
        calls = [await start(tasks, batcher, n * n) for n in range(5)]
        for running_or_queued in calls[1], calls[3]:
            running_or_queued.scope.cancel()
            await running_or_queued.outcome()
        roots.go.set()
        assert [await call.outcome() for call in calls[::2]] == [0, 2, 4]
    assert (roots.batches, roots.cancelled) == ([[0], [1, 4], [16]], [])


async def test_a_batch_stops_once_all_its_callers_have_left():
    roots = Roots()
    async with Batcher(roots) as batcher, background() as tasks:
        (await start(tasks, batcher.map, [1, 4])).scope.cancel()
        await anyio.wait_all_tasks_blocked()
        assert roots.cancelled == [[1, 4]]
        roots.go.set()
        assert await batcher(9) == 3


async def test_a_full_queue_takes_all_of_a_request_or_none():
    async with Batcher(Roots(), max_queued=2, concurrency=1) as batcher, background() as tasks:
        for item in 1, 4:
            await start(tasks, batcher, item)
        with pytest.raises(OverloadedError):
            await batcher.map([9, 16])
        with pytest.raises(treadle.InvalidArgumentError, match="at most 2"):
            await batcher.map([9, 16, 25])
        assert batcher.queued == 1


async def test_a_wrong_number_of_results_is_an_error():
    async def lose_one(items):
        return items[1:]

    with pytest.raises(RuntimeError, match="1 results for 2 items"):
        async with Batcher(lose_one) as batcher:
            await batcher.map([1, 2])


async def test_closing_answers_everyone_who_still_waits():
    async with background() as tasks:
        async with Batcher(Roots(), concurrency=1) as batcher:
            calls = [Call(tasks, batcher, item) for item in (1, 4)]
            await anyio.wait_all_tasks_blocked()
        for call in calls:
            with pytest.raises(treadle.JobCancelledError):
                await call.outcome()
    with pytest.raises(treadle.NotInitializedError, match="async with"):
        await batcher(1)


async def test_a_batchs_job_that_waits_for_the_batcher_is_refused(mock_backend):
    loop = anyio.lowlevel.current_token()

    def job(items):
        return anyio.from_thread.run(within_patience, batcher.map, items, token=loop)

    async with Batcher(lambda items: mock_backend.run(job, items), concurrency=1) as batcher:
        with pytest.raises(treadle.DeadlockError, match="Batcher: "):
            await batcher(1)


async def test_halving_serves_the_good_items_in_order_and_names_the_bad():
    served, failed = [], {}

    async def attempt(items):
        served.extend([12 // item for item in items])

    await retry_in_halves(attempt, [1, 0, 2, 3, None], failed.__setitem__)
    assert served == [12, 6, 4]
    assert {item: type(error) for item, error in failed.items()} == {
        0: ZeroDivisionError,
        None: TypeError,
    }

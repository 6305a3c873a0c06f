import sys

import anyio
import numpy as np
import pytest

import treadle
from serving.jobs import start, where
from treadle import BackendRequirements as Needs
from treadle.serving import NothingFitsError, OverloadedError, Scheduler, background, kept
from treadle_testkit import MockBackend
from treadle_testkit.conformance.lifecycle import block_on, within_patience

pytestmark = pytest.mark.anyio


async def hold(tasks, scheduler, backend, **options):
    """Keep a backend busy with a job, until the gate is released."""
    gate = backend.script.gate("relu", nth=1)
    call = await start(tasks, scheduler.run, where, **{"weights": backend.name} | options)
    await gate.reached()
    return gate, call


async def test_a_job_goes_to_the_backend_that_meets_its_requirements(gpu):
    scheduler = Scheduler([gpu("t4", gpu="t4"), gpu("h100", gpu="h100"), gpu("host", device="cpu")])
    assert await scheduler.run(where, requirements=Needs(features=["bf16"])) == "h100"
    assert await scheduler.run(where, requirements=Needs(accelerated=False)) == "host"


async def test_a_job_waits_for_the_backend_that_holds_its_weights(gpu):
    a, b = gpu("a"), gpu("b")
    scheduler = Scheduler([a, b])
    async with background() as tasks:
        gate, _ = await hold(tasks, scheduler, b)
        waiting = await start(tasks, scheduler.run, where, weights=["b"])
        assert await scheduler.run(where) == "a"
        assert scheduler.queued == 1
        gate.release()
        assert await waiting.outcome() == "b"


async def test_a_job_goes_where_the_memory_is_free(gpu):
    full, roomy = gpu("full", memory_limit="1MiB"), gpu("roomy", memory_limit="1MiB")
    full.weights.put("ballast", np.zeros(200_000, np.float32))
    assert await Scheduler([full, roomy]).run(where, requirements=Needs(memory="512KiB")) == "roomy"


async def test_memory_that_a_running_job_holds_is_waited_for(gpu):
    backend = gpu("a", memory_limit="1MiB")
    scheduler, gate = Scheduler([backend]), backend.script.gate("exp")
    async with background() as tasks:
        await start(tasks, scheduler.run, lambda b: b.ops.exp(b.factory.ones(100_000)).shape)
        await gate.reached()
        waiting = await start(tasks, scheduler.run, where, requirements=Needs(memory="512KiB"))
        gate.release()
        assert await waiting.outcome() == "a"


async def test_work_from_outside_the_scheduler_counts_as_busy(gpu):
    a, b = gpu("a"), gpu("b")
    gate = a.script.gate("relu")
    async with background() as tasks:
        await start(tasks, a.run, where, a)
        await gate.reached()
        assert await Scheduler([a, b]).run(where) == "b"


async def test_tensors_among_the_arguments_move_to_the_chosen_backend(gpu):
    a, b = gpu("a"), gpu("b")
    inputs = {"x": [a.factory.from_numpy([2.0, 3.0])]}
    total = await Scheduler([a, b]).run(
        lambda backend, given: (given["x"][0] + backend.weights["b"]).tolist(), inputs, weights="b"
    )
    assert total == [3, 4]


async def test_what_a_job_keeps_stays_with_its_own_backend(gpu):
    scheduler = Scheduler([gpu("a"), gpu("b")])
    await scheduler.run(lambda backend: kept(backend).update(seen=1), weights="b")
    assert [await scheduler.run(kept, weights=name) for name in "ab"] == [{}, {"seen": 1}]


async def test_nothing_fits_lists_every_shortfall_of_every_backend(gpu):
    workers = [gpu("t4", gpu="t4"), gpu("small", memory_limit="1MiB"), MockBackend(name="cold")]
    with pytest.raises(NothingFitsError) as refusal:
        await Scheduler(workers).run(
            where, requirements=Needs(features=["bf16"], memory="1MiB"), weights="small"
        )
    assert refusal.value.shortfalls == {
        "t4-0": ["lacks weight 'small'", "lacks feature bf16"],
        "small-1": ["needs 1 MiB of memory, has 1024 KiB free"],
        "cold-2": ["is not ready (it is not initialized)"],
    }
    assert "t4-0 on cuda:0: lacks weight 'small'; lacks feature bf16\n" in str(refusal.value)


async def test_a_full_queue_refuses_until_a_place_is_free(gpu):
    scheduler = Scheduler([backend := gpu("a")], max_queued=1)
    async with background() as tasks:
        gate, _ = await hold(tasks, scheduler, backend)
        cancelled = await start(tasks, scheduler.run, where)
        with pytest.raises(OverloadedError, match="1 jobs are waiting"):
            await scheduler.run(where)
        cancelled.scope.cancel()
        await cancelled.outcome()
        accepted = await start(tasks, scheduler.run, where)
        gate.release()
        assert await accepted.outcome() == "a"
    backend.calls.assert_called("relu", times=2)


async def order_of(backend, priorities):
    scheduler, order = Scheduler([backend]), []
    async with background() as tasks:
        gate, _ = await hold(tasks, scheduler, backend)
        for at, priority in enumerate(priorities):
            await start(tasks, scheduler.run, lambda _, at: order.append(at), at, priority=priority)
        gate.release()
        await scheduler.shutdown()
    return order


async def test_higher_priority_goes_first_and_equals_keep_their_order(gpu):
    assert await order_of(gpu("a"), [0, -1, 1, 0, 2, 1]) == [4, 2, 5, 0, 3, 1]


async def test_low_priority_is_passed_only_so_many_times(gpu):
    assert 0 < (await order_of(gpu("a"), [0] + [1] * 40)).index(0) <= 16


async def test_a_lost_device_fails_its_job_and_the_queue_moves_on(gpu):
    a, b = gpu("a"), gpu("b")
    scheduler = Scheduler([a, b])
    async with background() as tasks:
        (gate_a, doomed), (gate_b, _) = [await hold(tasks, scheduler, each) for each in (a, b)]
        movable = await start(tasks, scheduler.run, where)
        stranded = await start(tasks, scheduler.run, where, weights="a")
        a.script.fail("synchronize", "device_lost")
        gate_a.release()
        with pytest.raises(treadle.DeviceLostError):
            await doomed.outcome()
        with pytest.raises(NothingFitsError, match=r"a-0 on cuda:0: is not ready \(DeviceLost"):
            await stranded.outcome()
        gate_b.release()
        assert await movable.outcome() == await scheduler.run(where) == "b"


async def test_a_job_that_waits_inside_a_backend_moves_when_that_shuts_down(gpu):
    a, b = gpu("a"), gpu("b")
    scheduler, outside = Scheduler([a, b]), a.script.gate("relu")
    async with background() as tasks:
        await start(tasks, a.run, where, a)
        await outside.reached()
        gate, _ = await hold(tasks, scheduler, b)
        call = await start(tasks, scheduler.run, where)
        assert a.status().jobs_queued == 1
        await a.shutdown()
        gate.release()
        assert await call.outcome() == "b"


async def test_only_a_lost_worker_leads_to_a_retry(gpu):
    a, b = gpu("a"), gpu("b")
    scheduler = Scheduler([a, b])
    a.script.fail("relu", "kernel_error", nth=1)
    a.script.fail("relu", "device_lost", nth=2)
    with pytest.raises(treadle.KernelError):
        await scheduler.run(where, retries=1)
    assert await scheduler.run(where, retries=1) == "b"


async def test_cancelling_stops_the_job_and_frees_its_worker(gpu):
    scheduler = Scheduler([backend := gpu("a")])
    async with background() as tasks:
        _, call = await hold(tasks, scheduler, backend)
        call.scope.cancel()
        await call.outcome()
        assert backend.status().jobs_running == 0
        assert await scheduler.run(where) == "a"


async def test_shutdown_refuses_new_jobs_and_drains_the_rest(gpu):
    scheduler = Scheduler([backend := gpu("a")])
    async with background() as tasks:
        gate, running = await hold(tasks, scheduler, backend)
        queued = await start(tasks, scheduler.run, where)
        closing = await start(tasks, scheduler.shutdown)
        with pytest.raises(treadle.NotInitializedError, match="shut down"):
            await scheduler.run(where)
        assert not closing.done.is_set()
        gate.release()
        assert [await call.outcome() for call in (running, queued, closing)] == ["a", "a", None]


async def test_shutdown_cancels_what_outlasts_the_grace(gpu):
    scheduler = Scheduler([backend := gpu("a")])
    async with background() as tasks:
        _, running = await hold(tasks, scheduler, backend)
        queued = await start(tasks, scheduler.run, where)
        await scheduler.shutdown(grace=0)
        assert backend.status().jobs_running == 0
        for call in running, queued:
            with pytest.raises(treadle.JobCancelledError):
                await call.outcome()
    backend.calls.assert_called("relu", times=1)


async def test_misuse_is_named(gpu):
    with pytest.raises(treadle.InvalidArgumentError, match="workers must be 1 or more"):
        Scheduler([])
    scheduler = Scheduler([gpu("a")])
    with pytest.raises(treadle.InvalidArgumentError, match="got the async function"):
        await scheduler.run(anyio.sleep_forever)
    with pytest.raises(treadle.InvalidArgumentError, match="BackendRequirements"):
        await scheduler.run(where, requirements={"device": "cpu"})


@pytest.mark.parametrize("names", ["a", "ab"])
async def test_a_job_that_waits_for_its_own_scheduler_is_refused(gpu, names):
    scheduler, loop = Scheduler(map(gpu, names)), anyio.lowlevel.current_token()
    with pytest.raises(treadle.DeadlockError, match="run: "):
        await scheduler.run(
            lambda _: anyio.from_thread.run(within_patience, scheduler.run, where, token=loop)
        )
    with pytest.raises(treadle.DeadlockError, match="shutdown: "):
        await scheduler.run(lambda _: block_on(scheduler.shutdown))
    assert await scheduler.run(where) == "a"


async def test_a_plain_job_that_waits_behind_its_own_backends_queue_is_refused(gpu):
    backend, loop = gpu("a"), anyio.lowlevel.current_token()
    scheduler, gate = Scheduler([backend]), backend.script.gate("full", nth=1)

    def job():
        backend.factory.ones(1)
        with pytest.raises(treadle.DeadlockError):
            anyio.from_thread.run(within_patience, scheduler.run, where, token=loop)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(backend.run, job)
        await gate.reached()
        tasks.start_soon(scheduler.run, where)
        await anyio.wait_all_tasks_blocked()
        gate.release()


async def test_a_job_may_wait_for_another_scheduler_or_start_a_task_for_its_own(gpu):
    own, other = Scheduler([gpu("a")]), Scheduler([gpu("b")])
    assert await own.run(lambda _: block_on(other.run, where)) == "b"
    async with anyio.from_thread.BlockingPortal() as portal:
        later = await own.run(lambda _: portal.start_task_soon(own.run, where))
        assert await anyio.to_thread.run_sync(later.result, 60) == "a"


async def test_a_job_that_exits_fails_alone(gpu):
    scheduler = Scheduler([gpu("a")])
    with pytest.raises(treadle.JobAbortedError, match=r"SystemExit\(3\)"):
        await scheduler.run(lambda _: sys.exit(3))
    assert await scheduler.run(where) == "a"

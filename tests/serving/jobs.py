"""Jobs that workers in other processes can import, and a way to await them side by side."""

import os
import signal
from pathlib import Path

import anyio


class Call:
    """Runs `fn(*args, **options)` in a task group. `await call.outcome()` gives or raises it."""

    def __init__(self, tasks, fn, *args, **options):
        self.scope, self.done, self._result = anyio.CancelScope(), anyio.Event(), None

        async def run():
            with self.scope:
                try:
                    self._result = await fn(*args, **options)
                except Exception as error:
                    self._result = error
            self.done.set()

        tasks.start_soon(run)

    async def outcome(self):
        with anyio.fail_after(60):
            await self.done.wait()
        if isinstance(self._result, Exception):
            raise self._result
        return self._result


async def start(tasks, fn, *args, **options):
    """A `Call` that has gone as far as it can."""
    call = Call(tasks, fn, *args, **options)
    await anyio.wait_all_tasks_blocked()
    return call


def where(backend):
    """One `relu`, which a test can hold at a gate."""
    backend.ops.relu(backend.factory.ones(1))
    return backend.name


def pid(backend):
    return os.getpid()


def die(backend):
    os.kill(os.getpid(), signal.SIGKILL)


def doubled(backend, number, log, fatal=False):
    """Notes each execution in `log`. A fatal job kills its worker the first time that it runs."""
    first = str(number) not in Path(log).read_text().split()
    with open(log, "a") as file:
        print(number, file=file)
    if fatal and first:
        die(backend)
    return (backend.weights["two"] * number).tolist()[0]


def multiply_for_ever(backend, pipe):
    x = backend.factory.ones((256, 256))
    Path(pipe).write_text("started")
    while True:
        x @ x


async def load_two(backend):
    backend.weights.put("two", [2.0])
    backend.weights.put(backend.name, [1.0])

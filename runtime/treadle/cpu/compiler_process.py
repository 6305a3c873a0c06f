"""Compiles kernels in a child process, so that this one's event loop keeps its pace.

Numba is Python. In a thread it would hold the GIL for seconds, in slices of 5 ms, and leave so many
objects behind that each full garbage collection stops every thread for over 100 ms.

The process starts with the first kernel that is not in the cache. It ends when its standard input
does, which is when it has been idle for a while or its parent has gone.
"""

from __future__ import annotations

import gc
import logging
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from treadle.core.jobs import current
from treadle.cpu import kernel_cache
from treadle.cpu.vector import compiler

_log = logging.getLogger("treadle.cpu")
_IDLE_SECONDS = 10.0
_CANCEL_POLL_SECONDS = 0.01
_READY = b"treadle's compiler is ready\n"
# Unlike `multiprocessing`, this does not run the user's main module again.
_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as me; me.serve(sys.argv[1])"


class CompilerProcess:
    """The parent's side. A thread talks to the process, so that a caller is free to leave."""

    def __init__(self) -> None:
        self._can_start = True
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=lambda: self._changed.acquire(),
                after_in_parent=lambda: self._changed.release(),
                after_in_child=self._after_fork,
            )

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[tuple[bytes, Future[bytes | None]]] = []
        self._results: dict[str, Future[bytes | None]] = {}
        """By symbol, until a caller takes the result."""
        self._process: subprocess.Popen[bytes] | None = None
        self._thread: threading.Thread | None = None

    def _after_fork(self) -> None:
        """Let go of the parent's process, which would otherwise live as long as this child."""
        if self._process is not None:
            self._process.returncode = 0  # It is not this child's to wait for.
            pipes: tuple[Any, ...] = self._process.stdin, self._process.stdout
            for pipe in pipes:
                if not pipe.closed:
                    pipe.raw.close()  # The buffer's lock may be held by a thread that is gone.
        self._reset()

    def compile(self, symbol: str, pickled_kernel: bytes) -> bytes | None:
        """The object code for a pickled `(kernel, kinds)`, or None if the process failed at it.

        A cancel ends the wait but not the work, whose result goes to the next caller. Otherwise a
        kernel that takes longer than each request's deadline would never be compiled.
        """
        with self._changed:
            result = self._results.get(symbol) or self._submit(symbol, pickled_kernel)
        while True:
            current.job.checkpoint()
            with suppress(TimeoutError):
                code = result.result(_CANCEL_POLL_SECONDS)
                self._results.pop(symbol, None)
                return code

    def _submit(self, symbol: str, pickled_kernel: bytes) -> Future[bytes | None]:
        if self._thread is None:
            thread = threading.Thread(target=self._attend, name="treadle-compiler", daemon=True)
            thread.start()
            self._thread = thread
        result = Future[bytes | None]()
        self._queue.append((pickle.dumps((symbol, pickled_kernel)), result))
        self._changed.notify()
        self._results[symbol] = result
        return result

    def _attend(self) -> None:
        """The thread's whole life: pass requests on in turn, until none has come for a while."""
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                    self._stop()
                    self._thread = None
                    return
                request, result = self._queue.pop(0)
            code = None
            try:
                code = self._ask(request) if self._can_start else None
            except Exception as error:
                _log.warning(
                    "The process that compiles kernels failed (%r). Compiling in this process "
                    "instead, which can delay its event loop. `treadle warm` compiles ahead.",
                    error,
                )
                self._stop()
            result.set_result(code)

    def _ask(self, request: bytes) -> bytes | None:
        if self._process is not None and self._process.poll() is not None:
            self._stop()  # Something ended it while it was idle.
        try:
            process = self._process or self._start()
        except OSError:
            self._can_start = False
            raise
        assert process.stdin
        assert process.stdout
        process.stdin.write(request)
        process.stdin.flush()
        code: bytes | None = pickle.load(process.stdout)
        return code

    def _start(self) -> subprocess.Popen[bytes]:
        if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name.lower():
            raise OSError(f"{sys.executable} is not a Python interpreter")
        with self._changed:  # A fork must not copy pipes that `_after_fork` cannot find.
            self._process = process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, kernel_cache.DIGEST, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                # Ctrl-C must reach only the parent. With `start_new_session`, Linux would also
                # give the compiler as much processor time as all of the parent's threads together.
                process_group=0,
            )
        assert process.stdout
        # Anything before this line was printed by Python's start-up hooks.
        if not any(line.endswith(_READY) for line in process.stdout):
            raise OSError("it could not import the same Treadle as this process")
        return process

    def _stop(self) -> None:
        with self._changed:
            process, self._process = self._process, None
            if process is not None:
                with suppress(BrokenPipeError), process:  # This closes its pipes, and waits.
                    process.kill()


def serve(parent_digest: str) -> None:
    """The child's side."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Nothing that is printed may mix with the replies.
    gc.set_threshold(100_000)  # Numba makes many objects and little garbage.
    # All the source is read now, so that it cannot change after the comparison.
    from treadle.cpu import kernels  # noqa: F401
    from treadle.cpu.vector import frontend  # noqa: F401

    if parent_digest != kernel_cache.DIGEST or kernel_cache.source_has_changed():
        return
    replies.write(_READY)
    replies.flush()
    # This thread only reads, so it sees at once that the parent has gone.
    worker = ThreadPoolExecutor(1)
    try:
        while True:
            worker.submit(_reply, replies, *pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _reply(replies: IO[bytes], symbol: str, pickled_kernel: bytes) -> None:
    try:
        kernel, kinds = pickle.loads(pickled_kernel)
        code = compiler.object_code(kernel, kinds, symbol)
    except Exception:
        code = None  # The parent then tries for itself, and gets the error with its traceback.
    pickle.dump(code, replies)
    replies.flush()

"""The devices behind the stand-in: their memory, their streams, and what they refuse."""

import bisect
import ctypes
import gc
import threading
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from cuda.stand_in import interpreter
from treadle.cuda.compiler import Binary, Parameter, leaves

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_HANDLE, NOT_FOUND = 1, 2, 100, 400, 500
ILLEGAL_ADDRESS, MISALIGNED_ADDRESS, CAPTURE_UNSUPPORTED = 700, 716, 900
HOST = -1

_POISONED = 32 << 20
"""Fresh memory up to this size is filled with 0xFF, which is NaN as a float and -1 as an int."""


class CUDARuntimeError(RuntimeError):
    def __init__(self, status, why=""):
        super().__init__(f"cudaError {status}: {why}")
        self.status = status


@dataclass
class Allocation:
    start: int
    end: int
    device: int
    memory: np.ndarray


@dataclass
class Kernel:
    name: str
    parameters: list[str]
    """Each as a kind and a width, such as "i32", "f32" or "i64"."""
    run: object
    threads: int | None = None
    shared_memory: int = 0


def parameter_of(value):
    assert isinstance(value, np.generic), f"CuPy would widen {value!r} to 64 bits"
    return f"{'f' if value.dtype.kind == 'f' else 'i'}{8 * value.itemsize}"


def declared_parameters(variant):
    """What the compile tests require of every kernel's PTX."""
    types = [leaf.type for _, leaf in leaves(variant.arguments) if isinstance(leaf, Parameter)]
    own = ["i64" if t[0] == "*" else t.replace("fp", "f").replace("u", "i") for t in types]
    return [*own, "i64", "i64"]


class _Thread(threading.local):
    device = 0
    has_context = False
    stream = None


class Machine:
    """Work runs as late as it may, when something waits for it, so a missing wait shows."""

    def __init__(self, capabilities=(90,), memory=1 << 30, processors=4, assembler=None):
        self.capabilities, self.memory, self.processors = capabilities, memory, processors
        self.assembler = assembler
        """With one, launches are checked against the parameters of really compiled code."""
        self.driver_version = self.runtime_version = 13000
        self.thread = _Thread()
        self.contexts = set()
        self.failure = None
        self.launched = []
        self.sources = {}
        """For each text of CUDA source, the kernels that stand for it."""
        self.binaries = []
        self.modules = self.graphs = 0
        """How many are loaded now."""
        self.unloaded_on = set()
        """The devices that were current as modules were unloaded."""
        self.streams = {}
        self._starts, self._allocations = [], {}
        self._lock = threading.RLock()

    def enter(self, device=None):
        """Begin a call that needs a live context, on `device` if it is given."""
        if self.failure is not None:
            raise CUDARuntimeError(*self.failure)
        if device not in (None, self.thread.device):
            raise CUDARuntimeError(INVALID_HANDLE, f"device {device} is not the current one")
        self.thread.has_context = True
        self.contexts.add(self.thread.device)

    def used(self, device):
        found = list(self._allocations.values())
        return sum(each.end - each.start for each in found if each.device == device)

    def allocate(self, nbytes, device):
        self.enter()
        if device != HOST and self.used(device) + nbytes > self.memory:
            raise CUDARuntimeError(OUT_OF_MEMORY, "out of memory")
        memory = np.empty(nbytes + 256, np.uint8)
        memory[:_POISONED] = 0xFF
        start = memory.ctypes.data + -memory.ctypes.data % 256
        with self._lock:
            self._allocations[start] = Allocation(start, start + nbytes, device, memory)
            bisect.insort(self._starts, start)
        return start

    def free(self, address):
        self.enter()
        for stream in list(self.streams.values()):
            stream.drain()
        with self._lock:
            self._starts.remove(address)
            del self._allocations[address]

    def find(self, first, end):
        with self._lock:
            at = bisect.bisect_right(self._starts, first)
            found = self._allocations[self._starts[at - 1]] if at else None
        if found is None or end > found.end:
            raise CUDARuntimeError(ILLEGAL_ADDRESS, f"{first:#x} to {end:#x} is not allocated")
        return found

    def copy(self, target, source, nbytes, queue):
        ends = {self.find(at, at + nbytes).device for at in (target, source)}
        assert ends == {HOST, queue.device}, "a copy is between pinned memory and this device"
        queue.add(lambda: ctypes.memmove(target, source, nbytes), capturable=False)

    def build(self, variant, gpu):
        """Takes the place of `treadle.cuda.compiler.build`."""
        parameters, shared_memory = declared_parameters(variant), 0
        if self.assembler is not None:
            report = self.assembler.assemble(variant, gpu, disassemble=False)
            parameters, shared_memory = report.parameters, report.shared_memory

        def check_access(addresses, itemsize):
            if (addresses % np.uint64(itemsize)).any():
                raise CUDARuntimeError(MISALIGNED_ADDRESS, f"in {name}")
            found = self.find(int(addresses.min()), int(addresses.max()) + itemsize)
            if found.device not in (HOST, gpu.ordinal):
                raise CUDARuntimeError(ILLEGAL_ADDRESS, f"{name} reached another device")

        def run(grid, block, values):
            for value, aligned in zip(values, variant.aligned, strict=False):
                if aligned and int(value) % 16:
                    raise CUDARuntimeError(MISALIGNED_ADDRESS, f"{name} was promised alignment")
            interpreter.run(variant, grid, values, check_access)

        name = variant.kernel.__name__
        with self._lock:
            self.binaries.append(Kernel(name, parameters, run, 32 * variant.warps, shared_memory))
            return Binary(name, b"%d" % (len(self.binaries) - 1), "", shared_memory)


_busy = threading.RLock()


@contextmanager
def _device_busy():
    """The interpreter runs one kernel at a time, and a finalizer must not call back into it."""
    with _busy:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


class Queue:
    """A stream's work that has not run yet."""

    def __init__(self, machine):
        self.machine, self.device = machine, machine.thread.device
        self.captured = None
        self.added = self._done = 0
        self._pending = deque()
        self._adding = threading.RLock()

    @property
    def pending(self):
        return len(self._pending)

    def add(self, work, capturable=True):
        self.machine.enter(self.device)
        if self.captured is None:
            with self._adding:
                self._pending.append(work)
                self.added += 1
        elif capturable:
            self.captured.append(work)
        else:
            raise CUDARuntimeError(CAPTURE_UNSUPPORTED, "the stream is being captured")

    def drain(self, until=None):
        until = self.added if until is None else until
        if self._done >= until:
            return
        with _device_busy():
            while self._done < until:
                try:
                    work = self._pending.popleft()
                    if self.machine.failure is None:
                        work()
                except CUDARuntimeError as error:
                    self.machine.failure = error.status, str(error)
                finally:
                    self._done += 1

    def wait(self, until=None):
        if self.captured is not None:
            raise CUDARuntimeError(CAPTURE_UNSUPPORTED, "the stream is being captured")
        self.drain(until)
        self.machine.enter()

"""The part of CuPy 14 that the driver module calls, with CuPy's signatures and refusals."""

import ctypes
import math
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from cuda.stand_in import machine as m
from cuda.stand_in.machine import CUDARuntimeError, Queue

SHARED_MEMORY = {80: 166912, 90: 232448}
_LEGACY_STREAM, _MEMCPY_DEFAULT, _HOST_ALLOC_MAPPED, _MAX_DYNAMIC_SHARED = 1, 4, 2, 8


class CompileException(Exception):
    pass


class CUDADriverError(CUDARuntimeError):
    pass


def module(machine):
    stream, event = _streams(machine)
    loadable, raw_kernel = _kernels(machine)
    ndarray, from_dlpack = _arrays(machine)

    def set_attribute(function, attribute, value):
        assert attribute == _MAX_DYNAMIC_SHARED
        function.allowed_shared_memory = value

    cuda = SimpleNamespace(
        runtime=_runtime(machine),
        driver=SimpleNamespace(
            CUDADriverError=CUDADriverError,
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=_MAX_DYNAMIC_SHARED,
            ctxGetCurrent=lambda: int(machine.thread.has_context),
            funcSetAttribute=set_attribute,
        ),
        compiler=SimpleNamespace(CompileException=CompileException),
        Stream=stream,
        Event=event,
        Module=loadable,
        UnownedMemory=lambda ptr, size, owner, device_id: SimpleNamespace(
            ptr=ptr, owner=owner, device_id=device_id
        ),
        MemoryPointer=lambda mem, offset: SimpleNamespace(mem=mem, ptr=mem.ptr + offset),
    )
    return SimpleNamespace(
        __version__="14.3.0",
        cuda=cuda,
        RawKernel=raw_kernel,
        ndarray=ndarray,
        from_dlpack=from_dlpack,
    )


def _runtime(machine):
    def count():
        if not machine.capabilities:
            raise CUDARuntimeError(m.NO_DEVICE, "no CUDA-capable device is detected")
        return len(machine.capabilities)

    def properties(device):
        capability = machine.capabilities[device]
        return {
            "name": b"Stand-in %d" % device,
            "major": capability // 10,
            "minor": capability % 10,
            "totalGlobalMem": machine.memory,
            "multiProcessorCount": machine.processors,
            "sharedMemPerBlockOptin": SHARED_MEMORY.get(capability, 101376),
        }

    def set_device(device):
        assert 0 <= device < count()
        machine.thread.device, machine.thread.has_context = device, True
        machine.contexts.add(device)

    def memory_info():
        machine.enter()
        return machine.memory - machine.used(machine.thread.device), machine.memory

    def copy(dst, src, size, kind, stream):
        assert kind == _MEMCPY_DEFAULT
        machine.copy(dst, src, size, machine.streams[stream])

    return SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        is_hip=False,
        memcpyDefault=_MEMCPY_DEFAULT,
        hostAllocMapped=_HOST_ALLOC_MAPPED,
        driverGetVersion=lambda: machine.driver_version,
        runtimeGetVersion=lambda: machine.runtime_version,
        getDeviceCount=count,
        getDeviceProperties=properties,
        getDevice=lambda: machine.thread.device,
        setDevice=set_device,
        memGetInfo=memory_info,
        malloc=lambda size: machine.allocate(size, machine.thread.device),
        hostAlloc=lambda size, flags: machine.allocate(size, m.HOST),
        free=machine.free,
        freeHost=machine.free,
        memcpyAsync=copy,
    )


def _streams(machine):
    class Event:
        def __init__(self, block=False, disable_timing=False):
            machine.enter()

        def synchronize(self):
            self.queue.wait(self.position)

    class Graph:
        def __init__(self, work, device):
            self._work, self._device = work, device
            machine.graphs += 1

        def __del__(self):
            machine.graphs -= 1

        def upload(self, stream):
            machine.enter(self._device)

        def launch(self, stream):
            machine.enter(self._device)
            machine.launched.append("graph")
            for work in self._work:
                stream.queue.add(work)

    class Stream:
        def __init__(self, non_blocking=False):
            assert non_blocking, "a blocking stream would wait for every other library"
            machine.enter()
            self.queue = Queue(machine)
            self.ptr = id(self.queue)
            machine.streams[self.ptr] = self.queue

        def __enter__(self):
            machine.enter(self.queue.device)
            machine.thread.stream = self

        def __exit__(self, *exception):
            machine.thread.stream = None

        def synchronize(self):
            self.queue.wait()

        def record(self, event):
            machine.enter(self.queue.device)
            event.queue, event.position = self.queue, self.queue.added
            return event

        def begin_capture(self):
            self.queue.captured = []

        def end_capture(self):
            work, self.queue.captured = self.queue.captured, None
            return Graph(work, self.queue.device)

    return Stream, Event


def _kernels(machine):
    class Function:
        def __init__(self, kernel, module=None):
            machine.enter()
            self.module = module
            self._kernel, self._device = kernel, machine.thread.device
            self.ptr = SimpleNamespace(allowed_shared_memory=48 << 10)

        def __call__(self, grid, block, args, shared_mem=0, stream=None):
            kernel, args = self._kernel, list(args)
            machine.enter(self._device)
            assert type(grid) is type(block) is tuple
            assert min(grid) > 0, "CuPy would round an empty grid up to one program"
            given = list(map(m.parameter_of, args))
            assert given == kernel.parameters, f"{kernel.name} takes {kernel.parameters}: {given}"
            assert shared_mem >= kernel.shared_memory
            if shared_mem > self.ptr.allowed_shared_memory or kernel.threads not in (
                None,
                math.prod(block),
            ):
                raise CUDADriverError(m.INVALID_VALUE, f"a bad launch of {kernel.name}")
            machine.launched.append(kernel.name)
            module = self.module and weakref.ref(self.module)  # Queued work keeps nothing loaded.

            def run():
                if module and module() is None:
                    raise CUDARuntimeError(m.ILLEGAL_ADDRESS, f"{kernel.name} has been unloaded")
                kernel.run((*grid, 1, 1)[:3], block, args)

            stream.queue.add(run)

    class Module:
        def load(self, cubin):
            self._kernel = machine.binaries[int(cubin)]
            machine.modules += 1

        def __del__(self):
            machine.modules -= 1
            machine.unloaded_on.add(machine.thread.device)

        def get_function(self, name):
            assert name == self._kernel.name
            return Function(self._kernel, self)

    class RawKernel:
        def __init__(self, code, name):
            self._code, self._name = code, name

        @property
        def kernel(self):
            if self._code not in machine.sources:
                raise CompileException(f"error: cannot compile {self._code}")
            if (kernel := machine.sources[self._code]).name != self._name:
                raise CUDADriverError(m.NOT_FOUND, "named symbol not found")
            return Function(kernel)

    return Module, RawKernel


def _capsule_function(name, result):
    kinds = [ctypes.py_object] + [ctypes.c_char_p] * (name == "PyCapsule_GetPointer")
    return ctypes.PYFUNCTYPE(result, *kinds)((name, ctypes.pythonapi))


_name = _capsule_function("PyCapsule_GetName", ctypes.c_char_p)
_contents = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)
_DL_CPU, _DL_CUDA, _DL_UINT, _DL_BFLOAT = 1, 2, 1, 4


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


def _described(capsule):
    name = _name(capsule)
    return _DLTensor.from_address(_contents(capsule, name) + 32 * name.endswith(b"versioned"))


def _arrays(machine):
    """The capsules are NumPy's, relabelled, so their lifetimes are real."""

    class Array:
        def __init__(self, shape, dtype, memptr, strides):
            self.shape, self.dtype, self.data, self.strides = shape, dtype, memptr, strides

        @property
        def __array_interface__(self):
            kind = "u2" if self.dtype == ml_dtypes.bfloat16 else self.dtype.str
            about = {"shape": self.shape, "strides": self.strides, "typestr": kind}
            return about | {"version": 3, "data": (self.data.ptr, False)}

        def __dlpack_device__(self):
            return _DL_CUDA, self.data.mem.device_id

        def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
            if copy or dl_device not in (None, self.__dlpack_device__()):
                raise BufferError("unsupported device requested.")
            own = machine.thread.stream.queue
            if stream in machine.streams and machine.streams[stream] is not own:
                position = own.added
                machine.streams[stream].add(lambda: own.drain(position))
            elif stream in (None, _LEGACY_STREAM):
                own.drain()
            capsule = np.asarray(self).__dlpack__(max_version=max_version)
            described = _described(capsule)
            described.device_type, described.device_id = self.__dlpack_device__()
            if self.dtype == ml_dtypes.bfloat16:
                described.code = _DL_BFLOAT
            return capsule

    def from_dlpack(capsule):
        described = _described(capsule)
        assert described.device_type == _DL_CUDA
        device, bfloat = described.device_id, described.code == _DL_BFLOAT
        described.device_type, described.device_id = _DL_CPU, 0
        described.code = _DL_UINT if bfloat else described.code
        array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
        dtype = np.dtype(ml_dtypes.bfloat16) if bfloat else array.dtype
        memory = SimpleNamespace(owner=array, device_id=device)
        pointer = SimpleNamespace(mem=memory, ptr=array.ctypes.data)
        return Array(array.shape, dtype, pointer, array.strides)

    return Array, from_dlpack

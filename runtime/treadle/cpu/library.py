"""Kernels as native functions: read from the cache or compiled, and linked on first use."""

import dataclasses
import hashlib
import io
import logging
import os
import pickle
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from types import FunctionType
from typing import Any, TypeAlias

import llvmlite.binding as llvm

from treadle.core.jobs import current
from treadle.cpu import kernel_cache
from treadle.cpu.compiler_process import CompilerProcess
from treadle.cpu.vector import compiler

Variant: TypeAlias = tuple[Callable[..., Any], compiler.Kinds]
"""A kernel, and the kinds of arguments that it is compiled for."""

_CANCEL_POLL_SECONDS = 0.01
_log = logging.getLogger("treadle.cpu")
_addresses: dict[tuple[Any, ...], int] = {}
_compiler_process = CompilerProcess()
_linking = threading.Lock()

if hasattr(os, "register_at_fork"):  # A child must not inherit a linker that is half way.
    os.register_at_fork(
        before=_linking.acquire, after_in_parent=_linking.release, after_in_child=_linking.release
    )


def address_of(kernel: Callable[..., Any], kinds: compiler.Kinds) -> int:
    """The native entry point of `kernel` for arguments of these kinds."""
    key = kernel, kinds
    address = _addresses.get(key)
    if address is None:
        current.job.checkpoint()
        symbol, code = _object_code(kernel, kinds)
        address = _addresses[key] = _link(symbol, code)
    return address


def fill_cache(variants: Iterable[Variant], processes: int) -> None:
    """Compile those that the cache lacks, in several processes side by side."""
    own = threading.local()

    def fill(variant: Variant) -> None:
        if not hasattr(own, "process"):
            own.process = CompilerProcess()
        _object_code(*variant, own.process)

    pool = ThreadPoolExecutor(processes, "treadle-warm")
    try:
        for filled in [pool.submit(fill, variant) for variant in variants]:
            while wait([filled], _CANCEL_POLL_SECONDS).not_done:
                current.job.checkpoint()
            filled.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _object_code(
    kernel: Callable[..., Any], kinds: compiler.Kinds, process: CompilerProcess | None = None
) -> tuple[str, bytes]:
    """A symbol that stands for this code alone, and the code that defines it."""
    pickled = _pickled_by_name((kernel, kinds))
    if pickled is None:  # No name tells what it does, so nothing else may share its code.
        symbol = f"kernel_{uuid.uuid4().hex}"
        return symbol, compiler.object_code(kernel, kinds, symbol)

    digest = hashlib.sha256(_name((kernel, kinds)).encode()).hexdigest()
    symbol = f"{kernel.__name__}_{digest[:24]}"
    code = kernel_cache.read(symbol)
    if code is None:
        start = time.perf_counter()
        code = (process or _compiler_process).compile(symbol, pickled)
        if code is not None:
            kernel_cache.write(symbol, code)
        else:
            code = compiler.object_code(kernel, kinds, symbol)
            if not kernel_cache.source_has_changed():  # The compiler may be newer than the kernel.
                kernel_cache.write(symbol, code)
        _log.info("Compiled the %s kernel in %.1f s", kernel.__name__, time.perf_counter() - start)
    return symbol, code


class _OwnCodePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type):
            package = str(value.__module__).partition(".")[0]
            if package not in {"treadle", "treadle_interfaces", *sys.stdlib_module_names}:
                raise pickle.PicklingError(f"{value} is not part of Treadle")
        return NotImplemented


def _pickled_by_name(value: Any) -> bytes | None:
    """`value` pickled, or None unless a name fixes the content of each function and class in it.

    That is so for what Treadle defines at the top of a module, since the cache is kept apart for
    each version of the source. It is not so for a closure, a lambda, or anyone else's code.
    """
    stream = io.BytesIO()
    try:
        _OwnCodePickler(stream).dump(value)
    except (pickle.PicklingError, AttributeError):  # A closure can give either.
        return None
    return stream.getvalue()


def _name(value: Any) -> str:
    """The same text in every process. A pickle's bytes also vary with which objects are shared."""
    if isinstance(value, tuple):
        return f"{_name(type(value))}({', '.join(map(_name, value))})"
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return _name(type(value)) + _name(fields)
    return repr(value)


@cache
def _linker() -> llvm.ExecutionEngine:
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), compiler.machine())
    linker.close = lambda: None  # Other threads may still be in its code when the process exits.
    return linker


def _link(symbol: str, code: bytes) -> int:
    with _linking:
        linker = _linker()
        if not linker.get_function_address(symbol):  # Another thread may have come first.
            linker.add_object_file(llvm.ObjectFileRef.from_data(code))
            linker.finalize_object()
        return int(linker.get_function_address(symbol))

"""Kernels as native functions: compiled on first use, and kept on disk as object code.

Numba's own cache loads the wrong kernel after concurrent writes, and misses edits to imported
modules. Here each kernel is one checksummed file, written atomically, whose name is a hash of
everything that it depends on.
"""

import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
import platformdirs
from numba.core.compiler_lock import global_compiler_lock

from treadle.core.jobs import current
from treadle.cpu.target import TARGET
from treadle.cpu.vector import compiler

_log = logging.getLogger("treadle.cpu")
_PACKAGE = Path(__file__).parent.parent
_SOURCES = "cpu/**/*.py", "quant/form.py", "ops/choice.py", "ops/rows.py"
_CHECKSUM = hashlib.sha256().digest_size

_addresses: dict[tuple[Any, ...], int] = {}

if hasattr(os, "register_at_fork"):  # A child must not inherit half a compilation.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@cache
def _folder() -> Path:
    digest = hashlib.sha256(repr((TARGET, numba.__version__, llvmlite.__version__)).encode())
    for pattern in _SOURCES:
        for path in sorted(_PACKAGE.glob(pattern)):
            digest.update(path.read_bytes())
    root = os.environ.get("TREADLE_CACHE_DIR") or platformdirs.user_cache_dir("treadle")
    return Path(root, f"cpu-{TARGET.isa}-{digest.hexdigest()[:16]}")


@cache
def _linker() -> llvm.ExecutionEngine:
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), compiler.machine())
    linker.close = lambda: None  # Other threads may still be in its code when the process exits.
    return linker


def _name(kind: Any) -> str:
    if isinstance(kind, tuple):
        return f"({', '.join(map(_name, kind))})"
    return f"{kind.__module__}.{kind.__qualname__}" if callable(kind) else str(kind)


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM:]).digest() == stored[:_CHECKSUM]:
            return stored[_CHECKSUM:]
    return None


def _write(path: Path, code: bytes) -> None:
    draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)
    except OSError as error:
        _warn_unwritable(str(error.strerror))


@cache
def _warn_unwritable(reason: str) -> None:
    _log.warning(
        "Kernels will be compiled again on every start, because %s cannot be written (%s). "
        "Set TREADLE_CACHE_DIR to a writable folder.",
        _folder(),
        reason,
    )


def address_of(kernel: Callable[..., Any], kinds: compiler.Kinds) -> int:
    """The native entry point of `kernel` for arguments of these kinds."""
    key = kernel, kinds
    if key not in _addresses:
        current.job.checkpoint()
        with global_compiler_lock:
            if key not in _addresses:
                _addresses[key] = _load(kernel, kinds)
    return _addresses[key]


def _load(kernel: Callable[..., Any], kinds: compiler.Kinds) -> int:
    symbol = f"{kernel.__name__}_{hashlib.sha256(_name((kernel, kinds)).encode()).hexdigest()[:24]}"
    path = _folder() / f"{symbol}.o"
    code = _read(path)
    if code is None:
        start = time.perf_counter()
        code = compiler.machine().emit_object(compiler.optimized(kernel, kinds, symbol))
        _write(path, code)
        _log.info("Compiled the %s kernel in %.1f s", kernel.__name__, time.perf_counter() - start)
    linker = _linker()
    linker.add_object_file(llvm.ObjectFileRef.from_data(code))
    linker.finalize_object()
    return int(linker.get_function_address(symbol))

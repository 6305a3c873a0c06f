"""Compiled kernels on disk.

Numba's own cache loads the wrong kernel after concurrent writes, and misses edits to imported
modules. Here the folder is named by a hash of all the source that kernels are made from, and each
kernel is one checksummed file in it, written atomically.
"""

import hashlib
import importlib.metadata
import logging
import os
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import platformdirs

from treadle.cpu.target import TARGET

_log = logging.getLogger("treadle.cpu")
_PACKAGE = Path(__file__).parent.parent
_SOURCES = "cpu/**/*.py", "ops/**/*.py", "quant/form.py", "core/sizes.py"
"""Every file whose functions or constants can end up in a kernel."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def source_files() -> list[Path]:
    return [path for pattern in _SOURCES for path in sorted(_PACKAGE.glob(pattern))]


def _digest_on_disk() -> str:
    versions = importlib.metadata.version("numba"), llvmlite.__version__
    digest = hashlib.sha256(repr((TARGET, versions)).encode())
    for path in source_files():
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


DIGEST = _digest_on_disk()
"""Stands for the source that this process imported, the processor and the compiler."""


def source_has_changed() -> bool:
    """Whether Treadle or Numba was edited or upgraded under this process."""
    try:
        return _digest_on_disk() != DIGEST
    except (OSError, importlib.metadata.PackageNotFoundError):
        return True


@cache
def _folder() -> Path:
    root = os.environ.get("TREADLE_CACHE_DIR") or platformdirs.user_cache_dir("treadle")
    return Path(root, f"cpu-{TARGET.isa}-{DIGEST}")


def _checksum(symbol: str, code: bytes) -> bytes:
    """It covers the entry's name and folder, so that a copy in another's place fails it."""
    return hashlib.sha256(f"{DIGEST} {symbol} ".encode() + code).digest()


def read(symbol: str) -> bytes | None:
    """The object code that defines `symbol`, unless it is missing or damaged."""
    try:
        stored = (_folder() / f"{symbol}.o").read_bytes()
    except OSError:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(symbol, code) else None


def write(symbol: str, code: bytes) -> None:
    draft = _folder() / f"{symbol}.{uuid.uuid4().hex}.draft"
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(symbol, code) + code)
        draft.replace(_folder() / f"{symbol}.o")
    except OSError as error:
        _warn_unwritable(str(error.strerror))
    finally:
        with suppress(OSError):
            draft.unlink()


@cache
def _warn_unwritable(reason: str) -> None:
    _log.warning(
        "Kernels will be compiled again on every start, because %s cannot be written (%s). "
        "Set TREADLE_CACHE_DIR to a writable folder.",
        _folder(),
        reason,
    )

"""The process that Treadle lives in: its share of the machine, forks and exit."""

import atexit
import ctypes
import math
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_V1_CPU_QUOTA = "cpu.cfs_quota_us", "cpu.cfs_period_us"
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Resident:
    """An object whose threads or locks need care when the process forks or exits."""

    def __init__(self) -> None:
        _residents.add(self)

    def after_fork(self) -> None:
        """Runs in the child, which has only the forking thread."""

    def at_exit(self) -> None:
        """Runs while the interpreter is still whole."""


_residents: weakref.WeakSet[Resident] = weakref.WeakSet()


@atexit.register
def _at_exit() -> None:
    for resident in list(_residents):
        resident.at_exit()


def _after_fork() -> None:
    for resident in list(_residents):
        resident.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folder of each cgroup from this process's own up to the root. Version 2's has no name."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            for level in Path(group), *Path(group).parents:
                yield root / "sys/fs/cgroup" / controller / level.relative_to("/")


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in these files. There are none if a file is missing, or says "max"."""
    with suppress(OSError, ValueError):
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    return []


def cpu_quota(root: Path = Path("/")) -> int:
    """How many cores this process can keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = (
        *(_numbers(group, "cpu.max") for group in _cgroups(root, "")),
        *(_numbers(group, *_V1_CPU_QUOTA) for group in _cgroups(root, "cpu")),
    )
    shares = (math.ceil(time / period) for time, period in filter(None, quotas) if time > 0)
    return min([cores or 1, *shares])


class _MemoryFiles(NamedTuple):
    """Where one version of cgroups keeps a group's figures. Each includes the groups below."""

    controller: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]
    """The keys in `memory.stat` of what the kernel can drop. That leaves out shared memory."""


_MEMORY_FILES = (
    # Past `memory.high` the kernel throttles the process, so it is a limit in all but name.
    _MemoryFiles(
        controller="",
        limits=("memory.max", "memory.high"),
        usage="memory.current",
        page_cache=("active_file", "inactive_file"),
    ),
    _MemoryFiles(
        controller="memory",
        limits=("memory.limit_in_bytes",),
        usage="memory.usage_in_bytes",
        page_cache=("total_active_file", "total_inactive_file"),
    ),
)


def _memory_in_use(group: Path, files: _MemoryFiles) -> int:
    used = sum(_numbers(group, files.usage))
    with suppress(OSError):
        for line in (group / "memory.stat").read_text().splitlines():
            key, _, amount = line.partition(" ")
            if key in files.page_cache:
                used -= int(amount)
    return max(0, used)


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """The total and available bytes, within the limits of the container and of all above it."""
    import psutil

    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for files in _MEMORY_FILES:
        for group in _cgroups(root, files.controller):
            limits = [limit for name in files.limits for limit in _numbers(group, name)]
            if limits and (limit := min(limits)) < machine.total:
                total = min(total, limit)
                available = min(available, limit - _memory_in_use(group, files))
    return total, max(0, available)


def trim_heap() -> None:
    """Return the C heap's free pages to the system. glibc would keep most of them for good."""
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))

"""The process that Treadle lives in: its share of the machine, forks and exit."""

import atexit
import math
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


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


def _cgroup_values(root: Path, controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each cgroup from this process's own up to the root."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            for level in Path(group), *Path(group).parents:
                folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
                with suppress(OSError, ValueError):  # No such file, or "max".
                    yield [int(n) for name in names for n in (folder / name).read_text().split()]


def cpu_quota(root: Path = Path("/")) -> int:
    """How many cores this process can keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = (
        *_cgroup_values(root, "", "cpu.max"),
        *_cgroup_values(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    return min([cores or 1, *(math.ceil(time / period) for time, period in quotas if time > 0)])


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """The total and available bytes, each at most the container's limit."""
    import psutil

    machine = psutil.virtual_memory()
    limits = (
        *_cgroup_values(root, "", "memory.max"),
        *_cgroup_values(root, "memory", "memory.limit_in_bytes"),
    )
    total = min([machine.total, *(limit for (limit,) in limits)])
    return total, min(total, machine.available)

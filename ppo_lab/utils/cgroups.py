"""The limits that a container or a scheduler such as Slurm puts on this process. Imports neither torch nor SB3."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each controller, the files that hold two numbers: in version 2 of cgroups, and in version 1.
_FILES = {
    "cpu": (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
    "memory": (["memory.max", "memory.current"], ["memory.limit_in_bytes", "memory.usage_in_bytes"]),
}


def usable_cores() -> int:
    """The number of cores that this process may use, given its affinity and its cgroups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(math.ceil(quota / period) for _, quota, period in _limits("cpu") if quota > 0)])


def usable_memory() -> int:
    """The bytes that this process may still allocate. Page cache counts as free, since the system gives it up."""
    bounds = [psutil.virtual_memory().available]
    for folder, limit, used in _limits("memory"):
        with suppress(OSError, ValueError):
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            # In version 1, only the entries that start with total_ include the groups below this one.
            cache = (stats.get(f"total_{name}", stats.get(name, 0)) for name in ("active_file", "inactive_file"))
            bounds.append(limit - used + sum(map(int, cache)))
    return min(bounds)


def _limits(controller: str) -> Iterator[tuple[Path, int, int]]:
    """The folder and the two numbers of this process's cgroup, and of each one above it, where they are set."""
    lines: list[str] = []
    with suppress(OSError):
        lines = _MEMBERSHIP.read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        # Version 1 has a tree for each controller. Version 2 has a single tree, and lists no controllers here.
        tree, own = _ROOT / (controller if controllers else ""), Path(group.lstrip("/"))
        for folder, names in product([tree / each for each in (own, *own.parents)], _FILES[controller]):
            with suppress(OSError, ValueError):  # version 2 writes "max" for no limit
                first, second = (int(word) for name in names for word in (folder / name).read_text().split())
                yield folder, first, second

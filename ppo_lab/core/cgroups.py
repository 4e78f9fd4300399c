"""The limits that a container or a scheduler such as Slurm puts on this process. Imports neither torch nor SB3."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def folders(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, each of which may hold a limit.

    Version 2 has one tree. Version 1 has a tree for each controller.
    """
    lines: list[str] = []
    with suppress(OSError):
        lines = _MEMBERSHIP.read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            yield from (_ROOT / (controller if controllers else "") / each for each in (own, *own.parents))


def usable_cores() -> int:
    """The cores that this process may use: its affinity, and its cgroups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no limit is "max" in version 2, and -1 in version 1
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores

"""How much memory there is to use."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ppo_lab.core import cgroups

# The files of a cgroup's limit and use, in version 2 and version 1.
_CGROUPS = (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes"))


def available_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    bounds = [psutil.virtual_memory().available]
    for folder in cgroups.folders("memory"):
        for names in _CGROUPS:
            with suppress(OSError, ValueError):  # no limit is "max"
                limit, used = (folder / name for name in names)
                bounds.append(int(limit.read_text()) - int(used.read_text()) + _page_cache(limit.parent))
    return min(bounds)


def resident_bytes(device: torch.device) -> int:
    """The most that this process has held on a device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "linux":
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes, on macOS


def _page_cache(folder: Path) -> int:
    """It counts as used, but the system gives it up on demand. In version 1, `total_` includes the groups below."""
    stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return sum(int(stats.get(f"total_{name}", stats.get(name, 0))) for name in ("active_file", "inactive_file"))

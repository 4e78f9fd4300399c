"""How much memory is free and in use on a device, and copying to a GPU without waiting for it."""

import os
import sys
from pathlib import Path

import psutil
import torch
from torch import Tensor

from ppo_lab.utils.cgroups import usable_memory


def available_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return usable_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def resident_bytes(device: torch.device) -> int:
    """The peak memory that this process has used on a device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "linux":
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes, on macOS


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. A small one goes through pinned memory, since a copy from pageable memory blocks."""
    if tensor.device.type == "cpu" and device.type == "cuda" and tensor.nbytes <= 2**24:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def keep_jax_from_preallocating() -> None:
    """At its first use, JAX would take three quarters of a GPU's memory, which torch and other runs need too."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

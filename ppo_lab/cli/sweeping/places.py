"""Decides how many of a sweep's runs this machine takes at once, and on which GPU each one trains."""

import os
from collections import Counter
from typing import Any, NamedTuple

from ppo_lab.cli.sweeping.jobs import SweepJob
from ppo_lab.engines.table import ENGINES

VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible_gpus() -> list[str]:
    """Their names in `VISIBLE`. Counting them does not start CUDA."""
    import torch

    count = torch.cuda.device_count()
    names = (
        [name.strip() for name in os.environ[VISIBLE].split(",")] if VISIBLE in os.environ else map(str, range(count))
    )
    return list(names)[:count]


class Place(NamedTuple):
    threads: int
    gpu: str | None
    """The only one that the run will see. None leaves it all."""


class Places:
    """By default there is one run for each core, of which one for each GPU may train on a GPU.

    Under `--device auto`, only a run itself finds out whether its arm needs a GPU. Until one has, it counts as if so.
    """

    def __init__(self, cores: int, gpus: list[str], at_once: int | None, jobs: int) -> None:
        self._cores, self._gpus, self._jobs = cores, gpus, jobs
        self._most, self._most_on_a_gpu = at_once or cores, at_once or 1
        self._taken: dict[SweepJob, str | None] = {}
        self._needs_gpu: dict[Any, bool] = {}  # by the arm's folder

    def take(self, job: SweepJob) -> Place | None:
        """None if the job has to wait."""
        if len(self._taken) >= self._most:
            return None
        device, engine = str(job.given.get("device", "auto")), ENGINES.get(job.given.get("engine", ""))
        arm, gpu, pinned = job.folder.parent, None, device.partition("cuda:")[2]
        if not self._gpus or device == "cpu" or (engine and engine.device == "cpu"):
            self._needs_gpu[arm] = False
        elif device != "auto" or (engine and engine.device == "cuda"):
            self._needs_gpu[arm] = True
        if self._needs_gpu.get(arm, True):
            loads = Counter(
                each for other, each in self._taken.items() if self._needs_gpu.get(other.folder.parent, True)
            )
            gpu = (
                self._gpus[int(pinned) % len(self._gpus)]
                if pinned.isdigit()
                else min(self._gpus, key=loads.__getitem__)
            )
            if loads[gpu] >= self._most_on_a_gpu:
                return None
        self._taken[job] = gpu
        sharing = min(
            self._most, self._jobs, len(self._gpus) * self._most_on_a_gpu if self._needs_gpu.get(arm) else self._most
        )
        return Place(max(1, self._cores // sharing), None if pinned else gpu)

    def note_device(self, job: SweepJob, is_on_gpu: bool) -> None:
        self._needs_gpu.setdefault(job.folder.parent, is_on_gpu)

    def give_back(self, job: SweepJob) -> None:
        del self._taken[job]

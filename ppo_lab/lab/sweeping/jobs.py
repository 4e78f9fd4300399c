"""One run of a sweep, in the form that another process can carry out."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ppo_lab.core.errors import TrainingError, UsageError, describe
from ppo_lab.lab.plan import Plan, make_plan
from ppo_lab.lab.progress import repeating
from ppo_lab.lab.train import options_for
from ppo_lab.storage.config import FolderInUse, FolderTaken, is_unused
from ppo_lab.storage.sources import Sources

BUSY = "Another process is training it."
_REPORT_SECONDS = 0.5


@dataclass(frozen=True, eq=False)
class Job:
    given: dict[str, Any]
    """The text of its flags, with the name and the seed."""
    variant: str
    folder: Path
    total: int
    picked_seed: bool
    """Whether the sweep chose the seed, and not the user."""
    sources: Sources
    """The variant's code when the sweep began."""

    def plan(self) -> Plan:
        return replace(make_plan(self.given, self.variant, options_for(self.variant)), picked_seed=self.picked_seed)


class News(NamedTuple):
    job: Job
    steps: int | None
    """None once it has ended."""
    error: str | None = None


class Runner(Protocol):
    def __call__(self, jobs: list[Job]) -> Iterator[News]:
        """Carry all of them out. Closing the iterator stops those that are running."""


def carry_out(job: Job, threads: int, report: Callable[[int], None]) -> str | None:
    """Train or resume, and return what went wrong. That is `BUSY` if another process is training the same run."""
    import torch

    from ppo_lab.lab.running import resume, train

    def reporting(model: Any, _: int) -> AbstractContextManager[None]:
        return repeating(_REPORT_SECONDS, lambda: report(model.num_timesteps))

    torch.set_num_threads(min(threads, torch.get_num_threads()))  # which follows OMP_NUM_THREADS
    try:
        plan = job.plan()
        if changed := job.sources.changed_files(plan.sources):
            return f"{', '.join(changed)} changed after the sweep began, so this run would belong to another arm."
        if is_unused(job.folder):
            train(plan, reporting)
        elif not plan.is_finished_in(job.folder):
            resume(job.folder, reporting, variant=job.variant)
    except (FolderInUse, FolderTaken):
        return BUSY
    except (UsageError, TrainingError, OSError) as error:
        return str(error)
    except Exception as error:
        traceback.print_exc()
        return describe(error)
    return None

"""One run of a sweep, in a form that can be sent to another process."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ppo_lab.cli.commands.train import options_for
from ppo_lab.cli.progress import repeating
from ppo_lab.cli.run_spec import RunSpec, make_run_spec
from ppo_lab.errors import TrainingError, UsageError, describe
from ppo_lab.runs.config import FolderInUse, FolderTaken, is_unused
from ppo_lab.runs.sources import RunCode

BUSY = "Another process is training it."
_REPORT_SECONDS = 0.5


@dataclass(frozen=True, eq=False)
class SweepJob:
    """One seed of one arm."""

    given: dict[str, Any]
    """The text of its flags, with the name and the seed."""
    variant: str
    folder: Path
    total: int
    picked_seed: bool
    """Whether the sweep chose the seed, and not the user."""
    sources: RunCode
    """The user's code when the sweep began. The job is refused if that has changed by the time it starts."""
    provenance: dict[str, Any] | None = None

    def spec(self) -> RunSpec:
        spec = make_run_spec(self.given, self.variant, options_for(self.variant))
        return replace(spec, picked_seed=self.picked_seed, provenance=self.provenance)


class JobStatus(NamedTuple):
    """A runner's report on a job: its progress, or its end."""

    job: SweepJob
    steps: int | None
    """The steps that it has taken so far, or None once it has ended."""
    error: str | None = None


class Runner(Protocol):
    """Runs a sweep's jobs. `local.py` and `cluster.py` each have one."""

    def __call__(self, jobs: list[SweepJob]) -> Iterator[JobStatus]:
        """Run all jobs, and yield their statuses. Closing the iterator stops those that are running."""


def run_job(
    job: SweepJob, threads: int, report: Callable[[int], None], report_gpu: Callable[[bool], object] = bool
) -> str | None:
    """Train or resume a job's run. `report` is told its steps, and `report_gpu` whether it uses a GPU.

    Returns the error message if it failed, which is `BUSY` if another process has it.
    """
    import torch

    from ppo_lab.cli.running import resume, train

    def reporting(model: Any, _: int) -> AbstractContextManager[None]:
        report_gpu(model.device.type == "cuda" or torch.cuda.is_initialized())  # a simulator may use one by itself
        return repeating(_REPORT_SECONDS, lambda: report(model.num_timesteps))

    torch.set_num_threads(min(threads, torch.get_num_threads()))  # which follows OMP_NUM_THREADS
    try:
        spec = job.spec()
        if changed := job.sources.changed_files(spec.sources):
            return f"{', '.join(changed)} changed after the sweep began, so this run would belong to another arm."
        if is_unused(job.folder):
            train(spec, reporting)
        elif not spec.is_finished_in(job.folder):
            resume(job.folder, reporting, variant=job.variant)
    except (FolderInUse, FolderTaken):
        return BUSY
    except (UsageError, TrainingError, OSError) as error:
        return str(error)
    except Exception as error:
        traceback.print_exc()
        return describe(error)
    return None

"""One run of a sweep, in a form that can be sent to another process."""

import shlex
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ppo_lab.cli.commands.train import options_for
from ppo_lab.cli.file_values import as_flag_text
from ppo_lab.cli.progress import Meter, recent_return, repeating
from ppo_lab.cli.run_spec import RunSpec, make_run_spec
from ppo_lab.errors import TrainingError, UsageError, describe
from ppo_lab.runs.config import FolderInUse, FolderTaken, is_unused
from ppo_lab.runs.sources import RunCode
from ppo_lab.settings.readers import name_with_keywords
from ppo_lab.settings.schema import SETTINGS

BUSY = "Another process is training it."
_REPORT_SECONDS, _LOG_SECONDS = 0.5, 30.0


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

    @property
    def title(self) -> str:
        return f"seed {self.given['seed']} of {'/'.join(self.folder.parts[-3:-1])}"

    def command(self, repeated: Path | None) -> str:
        """A shell's line that does the same. `repeated` is the file of a run whose copies of modules are in use."""
        if not is_unused(self.folder):
            track = ["--track", str(self.given["track"]).lower()] if "track" in self.given else []
            return shlex.join(["ppo-lab", "resume", str(self.folder), *track])
        spec, words = self.spec(), ["ppo-lab", "train", *(["--config", str(repeated)] if repeated else [])]
        seeds = {"env_seed": spec.env_seed(spec.settings["n_envs"])} if self.picked_seed else {}
        for name, value in ({"env": None, "variant": self.variant} | self.given | seeds).items():
            flag = (spec.options | SETTINGS)[name]
            texts = list(map(as_flag_text, value if flag.many and isinstance(value, list) else [value]))
            if flag.reader is name_with_keywords:
                texts = [each if isinstance(each, str) else repr(each) for each in flag.read(value)] or ["none"]
            words += (
                [f"{flag.flag}={texts[0]}"] if texts and texts[0].startswith("-") else [flag.flag, *texts] * bool(texts)
            )
        return shlex.join(words)


class JobStatus(NamedTuple):
    """A runner's report on a job: its progress, or its end."""

    job: SweepJob
    steps: int | None
    """The steps that it has taken so far, or None once it has ended."""
    error: str | None = None
    recent: str = ""
    """Its return over the last episodes, in words."""


class Runner(Protocol):
    """Runs a sweep's jobs. `local.py` and `cluster.py` each have one."""

    def __call__(self, jobs: list[SweepJob]) -> Iterator[JobStatus]:
        """Run all jobs, and yield their statuses. Closing the iterator stops those that are running."""


def run_job(
    job: SweepJob, threads: int, report: Callable[[int, str], None], report_gpu: Callable[[bool], object] = bool
) -> str | None:
    """Train or resume a job's run. `report` is told its steps and its return, and `report_gpu` whether it uses a GPU.

    Returns the error message if it failed, which is `BUSY` if another process has it.
    """
    import torch

    from ppo_lab.cli.running import resume, train

    @contextmanager
    def reporting(model: Any, total: int) -> Iterator[None]:
        report_gpu(model.device.type == "cuda" or torch.cuda.is_initialized())  # a simulator may use one by itself
        meter = Meter(model, total)
        with (
            repeating(_REPORT_SECONDS, lambda: report(model.num_timesteps, recent_return(model))),
            repeating(_LOG_SECONDS, lambda: print(meter.text(), flush=True)),
        ):
            yield

    torch.set_num_threads(min(threads, torch.get_num_threads()))  # which follows OMP_NUM_THREADS
    try:
        spec = job.spec()
        if changed := job.sources.changed_files(spec.sources):
            return f"{', '.join(changed)} changed after the sweep began, so this run would belong to another arm."
        if is_unused(job.folder):
            train(spec, reporting, in_sweep=True)
        elif not spec.is_finished_in(job.folder):
            resume(
                job.folder,
                reporting,
                variant=job.variant,
                track=spec.settings["track"] or ("none" if "track" in job.given else None),
            )
    except (FolderInUse, FolderTaken):
        return BUSY
    except (UsageError, TrainingError, OSError) as error:
        return str(error)
    except Exception as error:
        traceback.print_exc()
        return describe(error)
    return None

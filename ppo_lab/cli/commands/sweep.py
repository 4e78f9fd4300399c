"""Train every combination of variants and flag values, with several seeds. Every flag of `train` takes several values.

Run again, it skips the runs that have finished and resumes the others.
"""

from __future__ import annotations

import os
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

from ppo_lab.cli.commands.train import options_for
from ppo_lab.cli.parser import Parser, take_values
from ppo_lab.cli.run_spec import NOT_IN_RUN_NAME, RunSpec, make_run_spec, safe_name
from ppo_lab.errors import TrainingError, UsageError
from ppo_lab.runs.config import read_config
from ppo_lab.settings import readers
from ppo_lab.settings.rules import COUNT, NOT_NEGATIVE, require
from ppo_lab.settings.schema import GROUPS, SETTINGS, Setting, check_settings
from ppo_lab.utils.cgroups import usable_cores

if TYPE_CHECKING:
    from ppo_lab.cli.sweeping.jobs import Runner, SweepJob

_OWN = (
    Setting("seeds", readers.whole, 5, "how many, from 0; --seed names them instead"),
    Setting("jobs", readers.whole, None, "runs at once on this machine; by default one a core"),
    Setting("dry_run", readers.boolean, False, "list the runs, and train none"),
    Setting("ray", readers.text, None, "the address of a Ray cluster to run on, or auto"),
    Setting("cpus_per_run", readers.number, 1.0, "on Ray"),
    Setting("gpus_per_run", readers.number, 0.0, "on Ray; may be a fraction"),
)
_MOST_RUNS, _LINE_SECONDS = 100_000, 30.0


def command(argv: Sequence[str], prog: str) -> None:
    peek = Parser(prog, add_help=False)
    peek.add_argument("--variant", nargs="+", action="extend")
    named = peek.parse_known_args(argv)[0].variant
    options = {variant: options_for(variant) for variant in named} if named else {"ppo": {}}
    parser, taken = Parser(prog, __doc__, usage="%(prog)s --env ID [flags]"), {*SETTINGS, *(flag.name for flag in _OWN)}
    parser.add_flags("this command", _OWN)
    option_flags = {name: flag for each in options.values() for name, flag in each.items() if name not in taken}
    for title, flags in {"the variants' options": tuple(option_flags.values()), **GROUPS}.items():
        parser.add_flags(title, flags, several=True)
    given = parser.read(argv)
    if "seeds" in given and "seed" in given:
        raise UsageError("Give --seeds, a count, or --seed with the seeds themselves, but not both.")
    own = take_values(given, _OWN)
    require("--seeds", own["seeds"], COUNT)
    named_seeds = list(dict.fromkeys(map(partial(_seed, SETTINGS["seed"]), given.pop("seed", ()))))
    seeds = named_seeds or range(own["seeds"])
    arms, runner = _arms(given, options, len(seeds)), _runner(own)
    for arm in arms:
        _check(arm, is_local=own["ray"] is None)
    jobs, done, clashes = _jobs(arms, seeds, picked=not named_seeds)
    print(f"{len(arms)} arms by {len(seeds)} seeds: {len(jobs)} runs to do, {done} finished already.", flush=True)
    for line in (*clashes, *(job.folder for job in jobs if own["dry_run"])):
        print(line)
    if own["dry_run"]:
        return
    failed = len(clashes) + (_follow(jobs, runner, arms[0].settings["progress"]) if jobs else 0)
    folders = dict.fromkeys(str(arm.arm_folder.parent) for arm in arms)
    print(f"To compare: ppo-lab compare {shlex.join(folders)}")
    if failed:
        raise TrainingError(f"{failed} of {len(arms) * len(seeds)} runs failed.")


def _seed(flag: Setting, text: str) -> int:
    seed = flag.read(text)
    check_settings({"seed": -1 if seed is None else seed})
    return seed


def _arms(given: Mapping[str, Any], options: Mapping[str, dict[str, Setting]], seeds: int) -> list[RunSpec]:
    """One spec for each combination of values. A variant's option applies only to the variants that have it."""
    if "remote" in given:
        raise UsageError("A server takes one client, so a sweep cannot share it among its runs.")
    for name in given.keys() & NOT_IN_RUN_NAME - {"name", "runs_dir"}:
        if len(given[name]) > 1:
            raise UsageError(f"{SETTINGS[name].flag} does not make a new arm, so it takes one value.")
    arms: dict[Any, RunSpec] = {}
    other_options = {name for own in options.values() for name in own}
    for variant, own in options.items():
        flags = own | SETTINGS
        axes = {
            name: [texts] if flags[name].many else texts
            for name, texts in given.items()
            if name in flags and name != "variant"
        }
        for texts in product(*axes.values()):
            point = dict(zip(axes, texts, strict=True))
            spec = make_run_spec(
                {name: text for name, text in point.items() if name != "name"}, variant, own, other_options
            )
            if "name" in point:
                spec = make_run_spec(
                    point | {"name": safe_name(f"{point['name']},{spec.name}")}, variant, own, other_options
                )
            first = arms.setdefault(spec.arm_folder, spec)
            if (first.request_hash, first.sources.imports) != (spec.request_hash, spec.sources.imports):
                raise UsageError(f"Two different arms would share the folder {first.arm_folder}. Rename one's file.")
            if len(arms) * seeds > _MOST_RUNS:
                raise UsageError(f"A sweep may have {_MOST_RUNS:,} runs at most.")
    return list(arms.values())


def _check(arm: RunSpec, is_local: bool) -> None:
    """Raise now for what would fail in every run of an arm. A cluster may have environments that this machine lacks."""
    from ppo_lab.envs.registry import find_spec
    from ppo_lab.variant.combined import CombinedVariant

    CombinedVariant(arm.settings["variant"], arm.settings["variant_kwargs"])
    if not is_local and arm.settings["tensorboard_log"] is not None:
        raise UsageError("--tensorboard-log would stay on the cluster. Each run's folder has its events.")
    if is_local and ":" not in arm.settings["env"]:
        find_spec(arm.settings["env"])


def _jobs(arms: Sequence[RunSpec], seeds: Sequence[int], picked: bool) -> tuple[list[SweepJob], int, list[str]]:
    """The jobs that are left, the number of finished runs, and a line for each folder that holds another run."""
    from ppo_lab.cli.sweeping.jobs import SweepJob

    jobs, done, clashes = [], 0, []
    for seed, arm in product(seeds, arms):
        folder = arm.arm_folder / f"seed-{seed}"
        try:
            finished = arm.is_finished_in(folder)
        except (UsageError, OSError) as error:
            clashes.append(f"Failed: {folder}: {error}")
            continue
        done += finished
        if not finished:
            given = arm.given | {"name": arm.name, "seed": seed}
            variant, total = arm.settings["variant"], arm.settings["total_timesteps"]
            jobs.append(SweepJob(given, variant, folder, total, picked, arm.sources))
    return jobs, done, clashes


def _runner(own: Mapping[str, Any]) -> Runner:
    if own["ray"] is None:
        from ppo_lab.cli.sweeping.local import run_here

        if (own["cpus_per_run"], own["gpus_per_run"]) != (1, 0):
            raise UsageError("--cpus-per-run and --gpus-per-run need --ray. Here, --jobs shares the cores out.")
        at_once = usable_cores() if own["jobs"] is None else own["jobs"]
        require("--jobs", at_once, COUNT)
        return partial(run_here, at_once=at_once, cores=usable_cores())
    from ppo_lab.cli.sweeping.cluster import run_on_ray
    from ppo_lab.utils.imports import require_extra

    require_extra("Ray", "--ray", "ray")
    if (os.environ.get("RAY_ADDRESS", "") if own["ray"] == "auto" else own["ray"]).startswith("ray://"):
        raise UsageError(
            "Ray Client (ray://) cannot stream a run's progress and checkpoints back. Run the sweep on a node of the "
            "cluster, with --ray auto or --ray HOST:PORT."
        )
    require("--gpus-per-run", own["gpus_per_run"], NOT_NEGATIVE)
    if own["gpus_per_run"] > 1 and not own["gpus_per_run"].is_integer():
        raise UsageError("--gpus-per-run is a fraction of one GPU, or a whole number.")
    if not own["cpus_per_run"] > 0 or own["jobs"] is not None:
        raise UsageError("On Ray, --cpus-per-run must be above 0, and takes the place of --jobs.")
    return partial(run_on_ray, address=own["ray"], cpus=own["cpus_per_run"], gpus=own["gpus_per_run"])


def _follow(jobs: list[SweepJob], runner: Runner, shown: bool) -> int:
    """Run the jobs under one progress bar, and print a line as each ends. Returns how many failed."""
    from rich.console import Console

    from ppo_lab.cli.progress import new_bar

    console, steps, total = Console(), dict.fromkeys(jobs, 0), sum(job.total for job in jobs)
    ended, failed, said = 0, 0, time.monotonic()
    stream: Any = runner(jobs)
    try:
        with new_bar(shown and console.is_terminal) as bar, closing(stream):
            task = bar.add_task("starting", total=total)
            for job, taken, error in stream:
                steps[job] = job.total if taken is None else min(taken, job.total)
                if taken is None:
                    ended, failed = ended + 1, failed + (error is not None)
                    print(f"[{ended}/{len(jobs)}] {_outcome(job, error)}", flush=True)
                text = f"{ended} of {len(jobs)} runs ended, {failed} failed, {sum(steps.values()) / total:.0%}"
                bar.update(task, completed=sum(steps.values()), description=text, refresh=True)
                if shown and not console.is_terminal and time.monotonic() - said > _LINE_SECONDS:
                    said = time.monotonic()
                    print(text, flush=True)
    except KeyboardInterrupt:
        print("To resume, run the same command again.", file=sys.stderr)
        raise
    return failed


def _outcome(job: SweepJob, error: str | None) -> str:
    if error is not None:
        return f"Failed: {job.folder}: {' '.join(error.split())}"
    try:
        found = read_config(job.folder)["evaluation"]
    except (UsageError, OSError):
        return f"{job.folder}: the folder has moved; {job.folder.name}.log says where"
    return f"{job.folder}" + (f": evaluation {found['return']:.1f}" if "return" in found else "")

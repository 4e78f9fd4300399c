"""Trains a new run or resumes a stored one, and prints its progress and its result."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.utils import set_random_seed

from ppo_lab.algorithm import PPO, parts_of, record_into
from ppo_lab.cli.building import build_callbacks, checked_model
from ppo_lab.cli.experiment_file import note_resumed
from ppo_lab.cli.presets.zoo import has_tuned
from ppo_lab.cli.progress import recent_return, score_text
from ppo_lab.cli.run_spec import RunSpec
from ppo_lab.cli.threads import on_threads
from ppo_lab.distributed import ranks
from ppo_lab.errors import Diverged, TrainingError, UsageError
from ppo_lab.runs.checkpoints import checkpoints_of
from ppo_lab.runs.config import read_config, require_unused
from ppo_lab.runs.describe import to_json
from ppo_lab.runs.resuming import continue_training, reopen
from ppo_lab.runs.tracking import require_tracker, send_stored
from ppo_lab.settings import schema
from ppo_lab.utils.memory import keep_jax_from_preallocating

Display = Callable[[PPO, int], AbstractContextManager[None]]


def train(spec: RunSpec, display: Display | None, in_sweep: bool = False) -> None:
    """A sweep's run has its preset's values as flags, so it says nothing about presets."""
    keep_jax_from_preallocating()
    with ExitStack() as stack:
        if spec.settings["seed"] is None:
            claimed = stack.enter_context(_claimed_seed(spec)) if ranks().rank == 0 else None
            spec = replace(spec, settings=spec.settings | {"seed": ranks().gather(claimed)[0]}, picked_seed=True)
        if ranks().rank == 0:
            require_unused(spec.folder)
        require_tracker(spec.settings["track"])
        stack.enter_context(on_threads(spec.settings["threads"]))
        set_random_seed((spec.settings["seed"] + ranks().rank) % 2**32)  # for the constructors of the user's classes
        callbacks, total = build_callbacks(spec.settings["callback"]), spec.settings["total_timesteps"]
        model = stack.enter_context(checked_model(spec))
        if ranks().rank == 0 and not in_sweep and spec.settings["preset"] is None and has_tuned(spec.settings["env"]):
            print("Settings without a flag have their defaults. See docs/learning.md for what --preset tuned reaches.")
        if ranks().rank == 0 and spec.preset_note:
            print(spec.preset_note)
        with _reported(model, spec.folder, total, display):
            model.learn(total, callbacks or None, run_dir=spec.folder, **spec.pick(schema.RUN_OPTIONS))


def resume(
    folder: Path,
    display: Display | None,
    total_timesteps: int | None = None,
    variant: str | None = None,
    allow_changed_variant: bool = False,
    device: str | None = None,
    callback: Sequence[Any] | None = None,
    track: str | None = None,
    **remote: Any,
) -> None:
    """The arguments are the flags of `ppo-lab resume`. In `remote`, a flag that was not given is None."""
    keep_jax_from_preallocating()
    servers = schema.remote_keywords({name: value for name, value in remote.items() if value is not None})
    config = read_config(folder)
    total = config["settings"]["total_timesteps"] if total_timesteps is None else total_timesteps
    tracker = None if track == "none" else track or config["recording"].get("track")
    if config["status"] == "finished" and total == config["settings"]["total_timesteps"]:
        if track and tracker and ranks().rank == 0:
            require_tracker(tracker)
            if not send_stored(tracker, folder):
                raise TrainingError(f"{folder} could not be sent to {tracker}.")
            print(f"{tracker} has all of {folder}.")
            return
        print(f"{folder} has finished. To extend it, pass a larger --total-timesteps.")
        return
    with (
        on_threads(schema.SETTINGS["threads"].read(config["command"].get("threads", 1))),
        reopen(PPO, record_into, folder, None, total, variant, allow_changed_variant, device, servers) as (
            model,
            recorder,
        ),
    ):
        assert model.env is not None
        recording = {name: x for name, x in config["recording"].items() if name != "track"}
        recorder.folder.config["recording"] = recording | ({"track": tracker} if tracker else {})
        named = config["command"].get("callback") if callback is None else callback
        if callback is not None:
            stored = recorder.folder.config
            if stored["settings"]["callback"] != to_json(callback):
                recorder.changes.note(model, "callback", stored["settings"]["callback"])
            stored["command"]["callback"] = stored["settings"]["callback"] = to_json(callback)
        with closing(model.env):
            callbacks = None if named is None else build_callbacks(schema.SETTINGS["callback"].read(named))
            if ranks().rank == 0:
                note_resumed(folder, recorder.folder.config, model.num_timesteps)
            with _reported(model, folder, total, display):
                continue_training(model, recorder, callbacks)


@contextmanager
def _claimed_seed(spec: RunSpec) -> Iterator[int]:
    """Yield a free seed. It is claimed by making its folder, so a command started at the same moment gets another.

    If no run starts in the folder, it is removed again, with the folders that were made above it.
    """
    made = [folder for folder in (spec.arm_folder, *spec.arm_folder.parents) if not folder.exists()]
    while True:
        free = spec.with_free_seed()
        try:
            free.folder.mkdir(parents=True)
            break
        except OSError as error:
            if not os.path.lexists(free.folder):
                raise UsageError(f"Cannot make the run folder {free.folder}: {error.strerror}.") from error
    try:
        yield free.settings["seed"]
    finally:
        with suppress(OSError):  # it is not empty
            for each in (free.folder, *made):
                each.rmdir()


@contextmanager
def _reported(model: PPO, folder: Path, total: int, display: Display | None) -> Iterator[None]:
    """A context around training that prints its start, its progress and its end. Only rank 0 prints."""
    parts_of(model).loop().announce(print if ranks().rank == 0 else lambda line: None)
    if ranks().rank > 0:
        yield
        return
    parts, start, first = parts_of(model), time.perf_counter(), model.num_timesteps
    print(f"Writing {folder}" + (f", from step {first:,}" if first else ""), flush=True)

    def folder_now() -> Path | None:
        """The run folder's current path, since it may have been renamed. None if this process never began the run."""
        if parts.recorder is None or not parts.recorder.folder.config:
            return None
        return folder if (path := parts.recorder.folder.path) == folder.absolute() else path

    try:
        with nullcontext() if display is None else display(model, total):
            yield
    except Diverged:  # resuming would only diverge again
        raise
    except BaseException:
        if (now := folder_now()) is not None and (now / "config.json").exists() and checkpoints_of(now):
            launcher = "ppo-lab" if ranks().size == 1 else f"torchrun --nproc-per-node {ranks().size} -m ppo_lab"
            print(f"To resume: {launcher} resume {shlex.quote(str(now))}", file=sys.stderr)
        raise
    assert parts.recorder is not None
    if folder_now() != folder:
        print(f"The run is saved in {folder_now()}")
    seconds, steps, result = (
        time.perf_counter() - start,
        model.num_timesteps,
        parts.recorder.folder.config["evaluation"],
    )
    final = f", {score}" if (score := score_text(result)) else ""
    rate = (steps - first) / seconds
    print(f"Done: {steps:,} steps in {seconds:.1f} s, {rate:,.0f} steps/s, {recent_return(model)}{final}")

"""Training a planned run, or a stored one on, with progress and a last line."""

from __future__ import annotations

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppo_lab.algorithm import PPO
from ppo_lab.core.errors import Diverged, UsageError
from ppo_lab.core.ranks import ranks
from ppo_lab.lab import flags
from ppo_lab.lab.building import build_callbacks, checked_model
from ppo_lab.lab.plan import Plan
from ppo_lab.lab.presets.zoo import has_tuned
from ppo_lab.lab.progress import recent_return
from ppo_lab.storage.checkpoints import checkpoints_of
from ppo_lab.storage.config import read_config, require_unused
from ppo_lab.storage.describe import plain

Display = Callable[[PPO, int], AbstractContextManager[None]]


def train(plan: Plan, display: Display | None) -> None:
    with ExitStack() as stack:
        if plan.settings["seed"] is None:
            claimed = stack.enter_context(_claimed_seed(plan)) if ranks().rank == 0 else None
            plan = replace(plan, settings=plan.settings | {"seed": ranks().gather(claimed)[0]}, picked_seed=True)
        if ranks().rank == 0:
            require_unused(plan.folder)
        callbacks, total = build_callbacks(plan.settings["callback"]), plan.settings["total_timesteps"]
        model = stack.enter_context(checked_model(plan))
        if ranks().rank == 0 and plan.settings["preset"] is None and has_tuned(plan.settings["env"]):
            print("Settings without a flag are SB3's defaults. This environment has --preset tuned.")
        with _reported(model, plan.folder, total, display):
            model.learn(total, callbacks or None, run_dir=plan.folder, **plan.pick(flags.KEEPING))


def resume(
    folder: Path,
    display: Display | None,
    total_timesteps: int | None = None,
    variant: str | None = None,
    allow_changed_variant: bool = False,
    device: str | None = None,
    callback: Sequence[Any] | None = None,
    **remote: Any,
) -> None:
    """`remote` holds the values of the flags for remote environments, or None."""
    servers = flags.remote_keywords({name: value for name, value in remote.items() if value is not None})
    config = read_config(folder)
    total = config["settings"]["total_timesteps"] if total_timesteps is None else total_timesteps
    if config["status"] == "finished" and total == config["settings"]["total_timesteps"]:
        print(f"{folder} has finished. To extend it, pass a larger --total-timesteps.")
        return
    with PPO._reopened(folder, None, total, variant, allow_changed_variant, device, servers) as model:
        assert model.env is not None
        named = config["command"].get("callback") if callback is None else callback
        if callback is not None and model._last_run is not None:
            stored = model._last_run.config
            stored["command"]["callback"] = stored["settings"]["callback"] = plain(callback)
        with closing(model.env):
            callbacks = None if named is None else build_callbacks(flags.FLAGS["callback"].read(named))
            with _reported(model, folder, total, display):
                model._carry_on(callbacks)


@contextmanager
def _claimed_seed(plan: Plan) -> Iterator[int]:
    """A free seed. Making its folder claims it, also against a command that was started at the same moment.

    If no run starts in the folder, it is removed again, with the folders that were made above it.
    """
    made = [folder for folder in (plan.arm_folder, *plan.arm_folder.parents) if not folder.exists()]
    while True:
        free = plan.with_free_seed()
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
    if ranks().rank > 0:
        model._announce(lambda line: None)
        yield
        return
    model._announce(print)
    start, first = time.perf_counter(), model.num_timesteps
    print(f"Writing {folder}" + (f", from step {first:,}" if first else ""), flush=True)

    def folder_now() -> Path:
        run = model._last_run
        return folder if run is None or run.path == folder.absolute() else run.path

    try:
        with nullcontext() if display is None else display(model, total):
            yield
    except Diverged:  # it would only happen again
        raise
    except BaseException:
        if model._last_run is not None and (folder_now() / "config.json").exists() and checkpoints_of(folder_now()):
            launcher = "ppo-lab" if ranks().size == 1 else f"torchrun --nproc-per-node {ranks().size} -m ppo_lab"
            print(f"To resume: {launcher} resume {shlex.quote(str(folder_now()))}", file=sys.stderr)
        raise
    assert model._last_run is not None
    if folder_now() != folder:
        print(f"The run is saved in {folder_now()}")
    seconds, steps, found = time.perf_counter() - start, model.num_timesteps, model._last_run.config["evaluation"]
    final = f", evaluation {found['return']:.1f}" if "return" in found else ""
    rate = (steps - first) / seconds
    print(f"Done: {steps:,} steps in {seconds:.1f} s, {rate:,.0f} steps/s, {recent_return(model)}{final}")

"""Double the replicas until throughput stops rising or memory would run out, and recommend a count."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ppo_lab.core.errors import UsageError
from ppo_lab.core.settings import COUNT, require
from ppo_lab.lab import values
from ppo_lab.lab.flags import Flag
from ppo_lab.lab.plan import Plan
from ppo_lab.lab.train import read_flags

_OWN = (
    Flag("max_envs", values.whole, 2**24, "never try more replicas"),
    Flag("seconds", values.number, 1.0, "time each count for at least this long"),
)
# What suits many replicas, in place of SB3's defaults. Without --batch-size a rollout has _MINIBATCHES of them.
_DEFAULTS = {"backend": "tensor", "n_envs": "16", "n_steps": "16", "n_epochs": "4", "seed": "0"}
_MINIBATCHES = 4
# A smaller gain is noise.
_GAIN = 1.05


class Trial(NamedTuple):
    n_envs: int
    rate: float
    grown_bytes: float
    """How far the process's peak has grown since before the first trial."""
    free_bytes: float


def command(argv: Sequence[str], prog: str) -> None:
    epilog = (
        "It starts from --n-envs 16, with --backend tensor --n-steps 16 --n-epochs 4 and four minibatches an epoch."
    )
    asked = read_flags(argv, prog, f"{__doc__} {epilog}", own=_OWN)
    require("max_envs", asked.own["max_envs"], COUNT)
    plan = asked.plan(_DEFAULTS | asked.given)
    if plan.settings["n_envs"] > asked.own["max_envs"]:
        raise UsageError(f"--max-envs must be at least the first count, --n-envs {plan.settings['n_envs']}.")
    runner = _Runner(plan, asked.own["seconds"], fixed_batch="batch_size" in asked.given)
    trials: list[Trial] = []
    for found in doubling(runner, plan.settings["n_envs"], asked.own["max_envs"]):
        if isinstance(found, str):
            print(f"Stopped: {found}.")
            continue
        if not trials:
            print(f"{'replicas':>10} {'steps/s':>12} {'MiB more':>9}")
        trials.append(found)
        print(f"{found.n_envs:>10,} {found.rate:>12,.0f} {found.grown_bytes / 2**20:>9,.0f}", flush=True)
    if trials:
        print(f"Recommended: --n-envs {recommend(trials)}, the fewest within 5% of the best rate.")


def doubling(run: Callable[[int], Trial], first: int, most: int) -> Iterator[Trial | str]:
    """The trials, then the reason to stop. One flat doubling may be noise, so it takes two."""
    best, flat, n_envs = 0.0, 0, first
    while True:
        try:
            trial = run(n_envs)
        except MemoryError:
            yield f"{n_envs:,} replicas do not fit in memory"
            return
        yield trial
        flat, best = 0 if trial.rate > _GAIN * best else flat + 1, max(best, trial.rate)
        n_envs *= 2
        reasons = {
            "throughput has stopped rising": flat == 2,
            f"{n_envs:,} replicas would run out of memory": 2 * trial.grown_bytes > 0.8 * trial.free_bytes,
            "--max-envs is reached": n_envs > most,
        }
        if any(reasons.values()):
            yield next(reason for reason, holds in reasons.items() if holds)
            return


def recommend(trials: Sequence[Trial]) -> int:
    best = max(trial.rate for trial in trials)
    return next(trial.n_envs for trial in trials if _GAIN * trial.rate >= best)


class _Runner:
    def __init__(self, plan: Plan, seconds: float, fixed_batch: bool) -> None:
        self._plan = plan
        self._seconds = seconds
        self._fixed_batch = fixed_batch
        self._baseline: int | None = None

    def __call__(self, n_envs: int) -> Trial:
        import torch

        from ppo_lab.core.memory import available_bytes, resident_bytes
        from ppo_lab.lab.building import checked_model

        settings = self._plan.settings | {"n_envs": n_envs}
        if not self._fixed_batch:
            settings["batch_size"] = max(2, n_envs * settings["n_steps"] // _MINIBATCHES)
        plan = replace(self._plan, settings=settings)
        try:
            with checked_model(plan) as model:
                if self._baseline is None:
                    model._announce(print)
                model.learn(1)  # compiles and captures
                self._baseline = self._baseline or resident_bytes(model.device)
                start, first, updates = time.perf_counter(), model.num_timesteps, 1
                while model.num_timesteps == first or time.perf_counter() - start < self._seconds:
                    model.learn(updates * n_envs * model.n_steps, reset_num_timesteps=False)
                    updates *= 2
                rate = (model.num_timesteps - first) / (time.perf_counter() - start)
                return Trial(n_envs, rate, resident_bytes(model.device) - self._baseline, available_bytes(model.device))
        except (torch.OutOfMemoryError, UsageError) as error:
            if isinstance(error, UsageError) and not isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
            raise MemoryError from None

"""Double the replicas until throughput stops rising or memory would run out, and recommend a count."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ppo_lab.cli.commands.train import read_flags
from ppo_lab.cli.run_spec import RunSpec
from ppo_lab.errors import UsageError
from ppo_lab.settings import readers
from ppo_lab.settings.rules import COUNT, require
from ppo_lab.settings.schema import Setting

_OWN = (
    Setting("max_envs", readers.whole, 2**24, "never try more replicas"),
    Setting("seconds", readers.number, 1.0, "time each count for at least this long"),
)
# Defaults that suit many replicas better than SB3's. Without --batch-size, an epoch has _MINIBATCHES minibatches.
_DEFAULTS = {"backend": "tensor", "n_envs": "16", "n_steps": "16", "n_epochs": "4", "seed": "0"}
_MINIBATCHES = 4
# A smaller gain is noise.
_GAIN = 1.05


class Measurement(NamedTuple):
    """The speed, in steps per second, and the memory of training with one number of replicas."""

    n_envs: int
    rate: float
    grown_bytes: float
    """How much the process's peak memory has grown since the first measurement."""
    free_bytes: float


def command(argv: Sequence[str], prog: str) -> None:
    epilog = (
        "It starts from --n-envs 16, with --backend tensor --n-steps 16 --n-epochs 4 and four minibatches an epoch."
    )
    args = read_flags(argv, prog, f"{__doc__} {epilog}", own=_OWN)
    require("max_envs", args.own["max_envs"], COUNT)
    spec = args.spec(_DEFAULTS | args.given)
    if spec.settings["n_envs"] > args.own["max_envs"]:
        raise UsageError(f"--max-envs must be at least the first count, --n-envs {spec.settings['n_envs']}.")
    runner = _Runner(spec, args.own["seconds"], fixed_batch="batch_size" in args.given)
    measurements: list[Measurement] = []
    for found in doubling(runner, spec.settings["n_envs"], args.own["max_envs"]):
        if isinstance(found, str):
            print(f"Stopped: {found}.")
            continue
        if not measurements:
            print(f"{'replicas':>10} {'steps/s':>12} {'MiB more':>9}")
        measurements.append(found)
        print(f"{found.n_envs:>10,} {found.rate:>12,.0f} {found.grown_bytes / 2**20:>9,.0f}", flush=True)
    if measurements:
        print(f"Recommended: --n-envs {recommend(measurements)}, the fewest within 5% of the best rate.")


def doubling(run: Callable[[int], Measurement], first: int, most: int) -> Iterator[Measurement | str]:
    """Yield a measurement for each doubling of the replicas, and then the reason to stop.

    It stops after two doublings without a gain, or at the limit of memory or of `most`.
    """
    best, flat, n_envs = 0.0, 0, first
    while True:
        try:
            measurement = run(n_envs)
        except MemoryError:
            yield f"{n_envs:,} replicas do not fit in memory"
            return
        yield measurement
        flat, best = 0 if measurement.rate > _GAIN * best else flat + 1, max(best, measurement.rate)
        n_envs *= 2
        reasons = {
            "throughput has stopped rising": flat == 2,
            f"{n_envs:,} replicas would run out of memory": 2 * measurement.grown_bytes > 0.8 * measurement.free_bytes,
            "--max-envs is reached": n_envs > most,
        }
        if any(reasons.values()):
            yield next(reason for reason, holds in reasons.items() if holds)
            return


def recommend(measurements: Sequence[Measurement]) -> int:
    best = max(measurement.rate for measurement in measurements)
    return next(measurement.n_envs for measurement in measurements if _GAIN * measurement.rate >= best)


class _Runner:
    """Trains with a given number of replicas for a few seconds, and measures that."""

    def __init__(self, spec: RunSpec, seconds: float, fixed_batch: bool) -> None:
        self._spec = spec
        self._seconds = seconds
        self._fixed_batch = fixed_batch
        self._baseline: int | None = None

    def __call__(self, n_envs: int) -> Measurement:
        import torch

        from ppo_lab.algorithm import parts_of
        from ppo_lab.cli.building import checked_model
        from ppo_lab.utils.memory import available_bytes, resident_bytes

        settings = self._spec.settings | {"n_envs": n_envs}
        if not self._fixed_batch:
            settings["batch_size"] = max(2, n_envs * settings["n_steps"] // _MINIBATCHES)
        spec = replace(self._spec, settings=settings)
        try:
            with checked_model(spec) as model:
                if self._baseline is None:
                    parts_of(model).loop().announce(print)
                model.learn(1)  # compiles and captures
                self._baseline = self._baseline or resident_bytes(model.device)
                start, first, updates = time.perf_counter(), model.num_timesteps, 1
                while model.num_timesteps == first or time.perf_counter() - start < self._seconds:
                    model.learn(updates * n_envs * model.n_steps, reset_num_timesteps=False)
                    updates *= 2
                rate = (model.num_timesteps - first) / (time.perf_counter() - start)
                return Measurement(
                    n_envs, rate, resident_bytes(model.device) - self._baseline, available_bytes(model.device)
                )
        except (torch.OutOfMemoryError, UsageError) as error:
            if isinstance(error, UsageError) and not isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
            raise MemoryError from None

"""What starting up, compiling and recording a run cost."""

import io
import json
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, redirect_stdout
from itertools import cycle, islice, permutations
from statistics import median
from typing import Any

from benchmarks.common import in_own_process, peak_mib, publish, table
from benchmarks.workloads import WORKLOADS


def first_update() -> dict[str, float]:
    """Seconds that the first update takes beyond a later one, with torch and SB3 already loaded."""
    import stable_baselines3 as sb3

    import ppo_lab

    sb3.PPO("MlpPolicy", "CartPole-v1", device="cpu")  # torch loads more when it makes its first optimizer
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        ppo_lab.PPO("MlpPolicy", "CartPole-v1", n_steps=256, batch_size=256, device="cpu").learn(1)
        seconds.append(time.perf_counter() - start)
    return {"seconds": seconds[0] - seconds[1], "peak_mib": peak_mib()}


def recording(workload: str, steps: int, rounds: int) -> list[str]:
    """The slowdown from the bar, TensorBoard and episodes.csv, then with checkpoints too, with 95% intervals."""
    import numpy as np
    from scipy import stats

    import ppo_lab
    from ppo_lab.cli.progress import showing_progress

    def seconds(recorded: bool, checkpoint_seconds: float | None) -> float:
        work = WORKLOADS[workload]
        model = ppo_lab.PPO("MlpPolicy", ppo_lab.make_env(work.env, work.n_envs), seed=0, device="cpu", **work.settings)
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            start = time.perf_counter()
            with showing_progress(model, steps) if recorded else nullcontext():
                run_dir = folder if recorded else None
                model.learn(steps, run_dir=run_dir, eval_episodes=0, checkpoint_seconds=checkpoint_seconds)
            return time.perf_counter() - start

    def slowdown(way: tuple[bool, float | None]) -> str:
        ratios = np.log([each[way] / each[ways[0]] for each in timed])
        mean, low, high = np.expm1([ratios.mean(), *stats.ttest_1samp(ratios, 0).confidence_interval()])
        return f"{mean:.1%} ({low:.1%} to {high:.1%})"

    ways = [(False, None), (True, None), (True, 300.0)]
    seconds(*ways[-1])
    timed = [{way: seconds(*way) for way in order} for order in islice(cycle(permutations(ways)), rounds)]
    return [slowdown(way) for way in ways[1:]]


def guarding(workload: str, steps: int) -> float:
    """The share of a run that goes to looking for bad numbers and keeping the way back, timed call by call.

    It leaves out each step's check, which is a part of the compiled call that acts.
    """
    from timeit import repeat

    import ppo_lab
    from ppo_lab.training.rollout.finite import looks_finite

    work = WORKLOADS[workload]
    model = ppo_lab.PPO("MlpPolicy", ppo_lab.make_env(work.env, work.n_envs), seed=0, device="cpu", **work.settings)
    model.learn(1)
    start = time.perf_counter()
    model.learn(steps)
    iteration = (time.perf_counter() - start) * work.rollout / model.num_timesteps
    earned = model.rollout_buffer.rewards

    def update() -> None:
        trainer = model._lab_parts.trainer
        with trainer.divergence.guarding_rollout(model), trainer.divergence.guarding_update(model, trainer.weights()):
            looks_finite(earned)

    return median(repeat(update, number=100)) / 100 / iteration


def diagnosing(workload: str, steps: int) -> float:
    """The share of a run that goes to the diagnostics that are measured before each update, timed call by call."""
    from unittest.mock import patch

    import ppo_lab
    from ppo_lab.training.update.diagnostics import diagnostics

    def timed(*arguments: Any) -> Any:
        start, found = time.perf_counter(), diagnostics(*arguments)
        spent.append(time.perf_counter() - start)
        return found

    work, spent = WORKLOADS[workload], []
    model = ppo_lab.PPO("MlpPolicy", ppo_lab.make_env(work.env, work.n_envs), seed=0, device="cpu", **work.settings)
    model.learn(1)
    with patch("ppo_lab.training.iteration.diagnostics", timed):
        start = time.perf_counter()
        model.learn(steps)
    return sum(spent) / (time.perf_counter() - start)


def calls_in_an_iteration() -> str:
    """On `cartpole-8` with tensors, in an iteration that has no check of the graphs."""
    from collections import Counter

    import ppo_lab

    work, events = WORKLOADS["cartpole-8"], Counter[str]()
    env = ppo_lab.make_env(work.env, work.n_envs, backend="tensor")
    model = ppo_lab.PPO("MlpPolicy", env, seed=0, device="cpu", **work.settings).learn(10 * work.rollout)
    counts = []
    for iterations in (1, 11):  # the difference leaves out what `learn` does once
        sys.setprofile(lambda frame, event, _: events.update([event]))
        model.learn(iterations * work.rollout, reset_num_timesteps=False)
        sys.setprofile(None)
        counts.append((events.pop("call"), events.pop("c_call")))
    python, built_in = ((long - short) / 10 for short, long in zip(*counts, strict=True))
    return f"{python:,.0f} of Python functions, and {built_in:,.0f} of built-in ones"


def seconds_per_run(variant: str) -> float:
    """What each further run adds to a sweep of runs that take one gradient step."""
    flags = "--env CartPole-v1 --n-steps 64 --n-epochs 1 --total-timesteps 64 --eval-episodes 0 --jobs 1 --variant"

    def seconds(runs: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            return command_seconds("sweep", *flags.split(), variant, "--seeds", str(runs), "--runs-dir", folder)

    seconds(1)  # it may compile
    return median((seconds(21) - seconds(1)) / 20 for _ in range(3))


def command_seconds(*words: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "ppo_lab", *words], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    def measure(env: dict[str, str], function: str, **request: Any) -> Any:
        return in_own_process("benchmarks.speed.overheads", env=env, function=function, **request)

    with tempfile.TemporaryDirectory() as cache:
        installed = {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}  # an install has its bytecode
        cold, *warm = (measure(installed, "first_update") for _ in range(6))
    rows = [
        ("compiling, the first time", f"{cold['seconds']:.1f} s, with a peak of {cold['peak_mib']:.0f} MiB"),
        ("loading the compiled kernels, after that", f"{median(each['seconds'] for each in warm):.2f} s"),
        ("`ppo-lab train --help`", f"{median(command_seconds('train', '--help') for _ in range(5)):.2f} s"),
        ("starting and ending a run of a sweep", f"{seconds_per_run('ppo'):.2f} s"),
        ("the same with captures, for `ppo_layer_norm`", f"{seconds_per_run('ppo_layer_norm'):.2f} s"),
        ("calls in an iteration of `cartpole-8` on `tensor`", measure({}, "calls_in_an_iteration")),
    ]
    for workload in ("cartpole-1", "cartpole-8"):
        terminal = {"TTY_COMPATIBLE": "1", "TERM": "xterm"}
        logs, everything = measure(terminal, "recording", workload=workload, steps=30_000, rounds=60)
        rows.append((f"the bar, TensorBoard and `episodes.csv` on `{workload}`", logs))
        rows.append(("the same with checkpoints", everything))
        for name, what in (("guarding", "checks for bad numbers"), ("diagnosing", "diagnostics")):
            rows.append((f"the {what} on `{workload}`", f"{measure({}, name, workload=workload, steps=30_000):.1%}"))
    publish("overheads", table(("", "costs"), rows))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asked = json.loads(sys.argv[1])
        print(json.dumps(globals()[asked.pop("function")](**asked)))
    else:
        main()

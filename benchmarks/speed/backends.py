"""Environments alone, under random actions: our backends beside SB3's, interleaved."""

import json
import sys
import time
from statistics import median

import numpy as np

from benchmarks.common import in_own_process, publish, spread, table
from benchmarks.measure import our_env, sb3_env
from benchmarks.workloads import WORKLOADS

STEPS = {"cartpole-8": 5000, "pong-16": 300}
BACKENDS = ("DummyVecEnv", "SubprocVecEnv", "sync", "workers")
REPEATS = 5


def rates(workload: str, backends: list[str], steps: int, repeats: int) -> dict[str, list[float]]:
    work = WORKLOADS[workload]
    envs = {
        name: sb3_env(work, name == "SubprocVecEnv") if name.endswith("VecEnv") else our_env(work, name)
        for name in backends
    }
    space = envs[backends[0]].action_space
    space.seed(0)
    actions = np.array([[space.sample() for _ in range(work.n_envs)] for _ in range(min(steps, 100))])
    found: dict[str, list[float]] = {name: [] for name in backends}
    for env in envs.values():
        env.reset()
    for _ in range(repeats):
        for name, env in envs.items():
            start = time.perf_counter()
            for step in range(steps):
                env.step(actions[step % len(actions)])
            found[name].append(steps * work.n_envs / (time.perf_counter() - start))
    for env in envs.values():
        env.close()
    return found


def main() -> None:
    rows = []
    for workload, steps in STEPS.items():
        found = in_own_process(
            "benchmarks.speed.backends", workload=workload, backends=BACKENDS, steps=steps, repeats=REPEATS
        )
        for name, values in found.items():
            ratios = (f"{median(values) / median(found[base]):.2f}" for base in BACKENDS[:2])
            rows.append((workload, name, spread(values), *ratios))
    publish(
        "backends",
        table(("workload", "backend", "steps/s, median (range)", "times DummyVecEnv", "times SubprocVecEnv"), rows),
    )


if __name__ == "__main__":
    print(json.dumps(rates(**json.loads(sys.argv[1])))) if len(sys.argv) > 1 else main()

"""The built-in tensor environments at 10,000 and 100,000 replicas: whole training, with a run folder."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.common import in_own_process, peak_mib, publish, table

SETTINGS: dict[str, Any] = {"n_steps": 16, "batch_size": 16_000, "n_epochs": 4}
COUNTS = (10_000, 100_000)


def measure(name: str, n_envs: int, updates: int, device: str = "cpu", **settings: Any) -> dict[str, float]:
    import ppo_lab
    from ppo_lab.training.rollout.device_collector import DeviceCollector

    spans: dict[str, list[tuple[float, float]]] = {"collect_rollouts": [], "train": [], "finish": []}

    def timed(kind: Any, method: str) -> Any:
        original = getattr(kind, method)

        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = original(self, *args, **kwargs)
            spans[method].append((start, time.perf_counter()))
            return result

        return call

    def model(kind: Any, count: int) -> Any:
        env = ppo_lab.make_env(name, count, backend="tensor")
        return kind("MlpPolicy", env, seed=0, device=device, **SETTINGS | settings)

    model(ppo_lab.PPO, min(n_envs, 1000)).learn(1)  # loads all code
    before = peak_mib()
    stages = {method: timed(ppo_lab.PPO, method) for method in ("collect_rollouts", "train")}
    trained = model(type("Timed", (ppo_lab.PPO,), stages), n_envs)
    reporting_episodes = mock.patch.object(DeviceCollector, "finish", timed(DeviceCollector, "finish"))
    with tempfile.TemporaryDirectory() as folder, reporting_episodes:
        trained.learn((1 + updates) * n_envs * trained.n_steps, run_dir=folder, eval_episodes=0)
        size = Path(folder, "episodes.csv").stat().st_size
    seconds = spans["train"][-1][1] - spans["train"][0][1]
    collecting, updating, reporting = (sum(end - start for start, end in each[1:]) for each in spans.values())
    return {
        "rate": updates * n_envs * trained.n_steps / seconds,
        "peak_mib": peak_mib(),
        "bytes_each": (peak_mib() - before) * 2**20 / n_envs,
        "logging": 1 - (collecting + updating - reporting) / seconds,
        "csv_kib": size / 2**10 / (1 + updates),
    }


def main() -> None:
    from ppo_lab.envs.tensor.classic import BUILT_IN

    rows = []
    for env in BUILT_IN:
        for n_envs in COUNTS:
            found = in_own_process(
                "benchmarks.speed.replicas", name=env, n_envs=n_envs, updates=max(1, 50_000 // n_envs)
            )
            memory = f"{found['peak_mib']:.0f}", f"{found['bytes_each']:,.0f}"
            rows.append(
                (
                    env,
                    f"{n_envs:,}",
                    f"{found['rate']:,.0f}",
                    *memory,
                    f"{found['logging']:.2%}",
                    f"{found['csv_kib']:.0f}",
                )
            )
    publish(
        "replicas",
        table(
            ("", "replicas", "steps/s", "peak MiB", "bytes a replica", "logging", "episodes.csv, KiB a rollout"), rows
        ),
    )


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1])))) if len(sys.argv) > 1 else main()

"""Each stage's time on `cpu_graph` and on `eager`, from which `auto`'s rules are set. Interleaved, in one process."""

import time
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import nn

import ppo_lab
from benchmarks.common import publish, table
from benchmarks.networks import SmallCnn
from benchmarks.workloads import Frames

_SECONDS = 2.0


def cnn(side: int, batch: int, n_envs: int, extractor: type[nn.Module] | None = None) -> dict[str, Any]:
    env = partial(ppo_lab.make_env, partial(Frames, spaces.Box(0, 255, (4, side, side), np.uint8)), n_envs)
    keywords = {"features_extractor_class": extractor} if extractor else {}
    return {"policy": "CnnPolicy", "env": env, "batch_size": batch, "policy_kwargs": keywords}


CASES = {
    **{f"CNN on 10 by 10, batch {batch:,}": cnn(10, batch, 8, SmallCnn) for batch in (8, 64, 2048)},
    **{f"Nature CNN, batch {batch:,}": cnn(84, batch, 8) for batch in (8, 64, 256)},
}


def speedups(settings: dict[str, Any]) -> list[str]:
    """The time of `eager` over `cpu_graph`'s: for collecting with the values, and for the update."""
    models = []
    for engine in ("eager", "cpu_graph"):
        env = settings["env"]()
        steps = max(settings["batch_size"], 128) // env.num_envs
        models.append(ppo_lab.PPO(**settings | {"env": env}, n_steps=steps, n_epochs=2, engine=engine).learn(1))
    ratios, deadline = [], time.perf_counter() + _SECONDS
    while time.perf_counter() < deadline:
        logs = [model.learn(1, log_interval=None, reset_num_timesteps=False).logger.name_to_value for model in models]
        theirs, ours = (np.array([log["time/collect_s"] + log["time/values_s"], log["time/update_s"]]) for log in logs)
        ratios.append(theirs / ours)
    return [f"{median(column):.2f}" for column in zip(*ratios, strict=True)]


def main() -> None:
    rows = [(name, "`eager`", *speedups(settings)) for name, settings in CASES.items()]
    publish("engines", table(("`cpu_graph`'s speed", "over", "collecting", "update"), rows))


if __name__ == "__main__":
    main()

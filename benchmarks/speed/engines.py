"""The time of each stage on each CPU engine, from which the rules of `auto` are set. Interleaved, in one process."""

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


def mlp(width: int, batch: int, n_envs: int, **settings: Any) -> dict[str, Any]:
    env = partial(ppo_lab.make_env, "CartPole-v1", n_envs, backend=settings.pop("backend", "sync"))
    return {
        "policy": "MlpPolicy",
        "env": env,
        "batch_size": batch,
        "policy_kwargs": {"net_arch": [width] * 2},
    } | settings


def cnn(side: int, batch: int, n_envs: int, extractor: type[nn.Module] | None = None) -> dict[str, Any]:
    env = partial(ppo_lab.make_env, partial(Frames, spaces.Box(0, 255, (4, side, side), np.uint8)), n_envs)
    keywords = {"features_extractor_class": extractor} if extractor else {}
    return {"policy": "CnnPolicy", "env": env, "batch_size": batch, "policy_kwargs": keywords}


# name: the engine that `cpu_graph` is compared with, and the model
CASES = {
    **{
        f"MLP of {width}, batch {batch:,}": ("cpu_kernels", mlp(width, batch, n_envs))
        for width in (64, 256, 1024)
        for batch, n_envs in ((8, 1), (64, 4), (256, 8), (4096, 64))
    },
    "MLP of 64, batch 64, `spo`": ("cpu_kernels", mlp(64, 64, 4, variant="spo")),
    "MLP of 1024, batch 64, `spo`": ("cpu_kernels", mlp(1024, 64, 4, variant="spo")),
    "MLP of 64, batch 64, `tensor`": ("cpu_kernels", mlp(64, 64, 4, backend="tensor")),
    **{f"CNN on 10 by 10, batch {batch:,}": ("eager", cnn(10, batch, 8, SmallCnn)) for batch in (8, 64, 2048)},
    **{f"Nature CNN, batch {batch:,}": ("eager", cnn(84, batch, 8)) for batch in (8, 64, 256)},
}


def speedups(other: str, settings: dict[str, Any]) -> list[str]:
    """The other engine's time over `cpu_graph`'s: for collecting with the values, and for the update."""
    models = []
    for engine in (other, "cpu_graph"):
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
    rows = [(name, f"`{other}`", *speedups(other, settings)) for name, (other, settings) in CASES.items()]
    publish("engines", table(("`cpu_graph`'s speed", "over", "collecting", "update"), rows))


if __name__ == "__main__":
    main()

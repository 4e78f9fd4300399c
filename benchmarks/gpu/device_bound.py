"""Both sides of the rule behind `device="auto"`: MLPs of growing size on the CPU kernels, and in CUDA graphs.

As a script, it prints a line of JSON for each shape.
"""

import json
import math
import sys
from collections.abc import Sequence
from typing import Any

from benchmarks.measure import our_env, train
from benchmarks.workloads import Workload

# Widths of the two hidden layers, with minibatch sizes, in the order of parameters times minibatch size.
SHAPES = [(64, 64), (64, 256), (128, 128), (256, 64), (64, 1024), (256, 128), (256, 256), (512, 64), (64, 4096)]
SHAPES += [(256, 1024), (512, 256), (1024, 64)]


def time_shape(width: int, batch_size: int, gpu_engine: str, small: bool) -> dict[str, Any]:
    """Whole training on CartPole at SB3's ten epochs, with as many environments as give a rollout four minibatches."""
    import ppo_lab

    settings = {"n_steps": 8 if small else 256, "batch_size": batch_size, "policy_kwargs": {"net_arch": [width] * 2}}
    workload = Workload("CartPole-v1", max(8, batch_size // 64), 1 if small else 2, settings)
    rates = {
        side: train(ppo_lab.PPO, our_env(workload, "sync"), workload, {"engine": engine})["rate"]
        for side, engine in (("cpu", "cpu_graph"), ("gpu", gpu_engine))
    }
    policy = ppo_lab.PPO("MlpPolicy", workload.env, engine="eager", device="cpu", **settings).policy
    size = batch_size * sum(parameter.numel() for parameter in policy.parameters())
    return {"width": width, "batch_size": batch_size, "size": size, **rates}


def best_bounds(timed: Sequence[dict[str, Any]]) -> tuple[float, float]:
    """The range of bounds that give the highest geometric mean of the rates. The CPU takes sizes up to the bound."""
    ordered = sorted(timed, key=lambda shape: shape["size"])
    gains = [math.log(shape["cpu"] / shape["gpu"]) for shape in ordered]
    on_cpu = max(range(len(ordered) + 1), key=lambda count: sum(gains[:count]))
    edges = [0, *(shape["size"] for shape in ordered), math.inf]
    return edges[on_cpu], edges[on_cpu + 1]


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    for shape in SHAPES[:2] if request["small"] else SHAPES:
        print(json.dumps(time_shape(*shape, **request)), flush=True)

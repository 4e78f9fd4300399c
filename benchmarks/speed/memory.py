"""Peak memory of one update of a wide network, over what the process held before it."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.common import in_own_process, peak_mib, publish, table

WIDTHS, BATCH = [1024] * 3, 16_384
ARMS = {
    "`ppo`": {},
    "`ppo_split_optim`": {"variant": "ppo_split_optim"},
    "`ppo`, micro-batches of 1,024": {"micro_batch_size": 1024},
}


def update_mib(settings: dict[str, Any]) -> float:
    import torch

    import ppo_lab

    env = ppo_lab.make_env("CartPole-v1", 64)
    shape: Any = {"n_steps": BATCH // 64, "batch_size": BATCH, "n_epochs": 1, "policy_kwargs": {"net_arch": WIDTHS}}
    ppo_lab.PPO("MlpPolicy", env, n_steps=2, n_epochs=1, **settings).learn(1)  # loads what an update imports
    model = ppo_lab.PPO("MlpPolicy", env, **shape, **settings)
    model.collect_rollouts(env, model._setup_learn(BATCH)[1], model.rollout_buffer, model.n_steps)
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model.train()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from what is held now
    before_mib = peak_mib()
    model.train()
    return peak_mib() - before_mib


def main() -> None:
    import torch

    engines = ["eager", "cuda_graph"] if torch.cuda.is_available() else ["eager", "cpu_graph"]
    env = {"MALLOC_MMAP_THRESHOLD_": "65536"}  # freed tensors go back to the system at once
    rows = [
        (
            name,
            *(f"{in_own_process('benchmarks.speed.memory', env=env, **arm, engine=engine):.0f}" for engine in engines),
        )
        for name, arm in ARMS.items()
    ]
    publish("memory", table(("", *(f"`{engine}`, MiB" for engine in engines)), rows))


if __name__ == "__main__":
    print(json.dumps(update_mib(json.loads(sys.argv[1])))) if len(sys.argv) > 1 else main()

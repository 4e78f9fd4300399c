"""Launches and waits per environment step and per minibatch, counted by the recorder on a CPU.

A launch is an operator that computes or copies, or one replay of a graph. A wait is a read of a device's result or a
blocking copy to it. Each figure is the growth of a count when the rollout doubles.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import stable_baselines3 as sb3
import torch
from torch.utils._python_dispatch import _disable_current_modes

import ppo_lab
from benchmarks.common import publish, table
from ppo_lab.capture import rehearsal
from ppo_lab.capture.tracer import OpTracer

WAITS = ("a host sync", "a host tensor (made from")
STEPS, BATCH = 32, 8


def count(fn: Callable[[], Any]) -> Counter[str]:
    counts: Counter[str] = Counter()
    replay = rehearsal.replay

    def one_launch(steps: Any) -> None:
        counts["launches"] += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            replay(steps)

    ops = rehearsal.OpList()
    tracer = OpTracer(torch.device("cpu"), run_op=ops.run)
    waiting = mock.patch.object(rehearsal.Rehearsal, "wait", side_effect=lambda: counts.update(["waits"]))
    with mock.patch.object(rehearsal, "replay", one_launch), waiting:
        tracer.run(fn)
    # Adam reads its step counts, which stay on the host.
    waits = [hazard for hazard in tracer.hazards if hazard.startswith(WAITS) and "optimizer.py" not in hazard]
    counts.update(launches=len(ops), waits=len(waits))
    return counts


def stages(kind: Any, env: str, n_steps: int, **settings: Any) -> tuple[Counter[str], Counter[str]]:
    model = kind("MlpPolicy", env, n_steps=n_steps, batch_size=BATCH, n_epochs=1, seed=0, device="cpu", **settings)
    model.learn(2 * n_steps)  # the next rollout and update have no running check
    callback = model._init_callback(None)
    return count(lambda: model.collect_rollouts(model.env, callback, model.rollout_buffer, n_steps)), count(model.train)


def figures(kind: Any, env: str, **settings: Any) -> list[float]:
    """Launches and waits per step, then per minibatch."""
    short, long = (stages(kind, env, n_steps, **settings) for n_steps in (STEPS, 2 * STEPS))
    grown = zip(short, long, (STEPS, STEPS // BATCH), strict=True)
    return [(more[name] - less[name]) / units for less, more, units in grown for name in ("launches", "waits")]


def main() -> None:
    contenders = {
        "SB3": (sb3.PPO, {}),
        "`eager`": (ppo_lab.PPO, {"engine": "eager"}),
        "graphs": (ppo_lab.PPO, {"engine": "rehearsal"}),
        "graphs, `target_kl`": (ppo_lab.PPO, {"engine": "rehearsal", "target_kl": 1e9}),
    }
    rows = [
        (env, name, *(f"{figure:.0f}" for figure in figures(kind, env, **settings)))
        for env in ("CartPole-v1", "Pendulum-v1")
        for name, (kind, settings) in contenders.items()
    ]
    publish(
        "launches",
        table(("", "", "launches a step", "waits a step", "launches a minibatch", "waits a minibatch"), rows),
    )


if __name__ == "__main__":
    main()

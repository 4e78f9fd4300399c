"""One contender on one workload, in this process. Prints its figures as JSON."""

import json
import sys
import time
from dataclasses import replace
from typing import Any

from benchmarks.common import children_mib, peak_mib
from benchmarks.workloads import FREE_ROBOT, WORKLOADS, Workload


def sb3_env(workload: Workload, parallel: bool = False) -> Any:
    from stable_baselines3.common import env_util, vec_env

    kind = vec_env.SubprocVecEnv if parallel else vec_env.DummyVecEnv
    if workload.env.startswith("ALE/"):
        env_id, kwargs = f"ale_py:{workload.env}", {"frameskip": 1}
        env = env_util.make_atari_env(env_id, workload.n_envs, seed=0, env_kwargs=kwargs, vec_env_cls=kind)
    else:
        env = env_util.make_vec_env(workload.env, workload.n_envs, seed=0, vec_env_cls=kind)
    env = vec_env.VecNormalize(env) if workload.normalize else env
    return vec_env.VecFrameStack(env, 4) if workload.images else env


def our_env(workload: Workload, backend: str) -> Any:
    import ppo_lab

    atari, frames = workload.env.startswith("ALE/"), 4 if workload.images else 1
    wrapping: dict[str, Any] = {"atari": atari, "frame_stack": frames, "normalize": workload.normalize}
    return ppo_lab.make_env(workload.env, workload.n_envs, backend=backend, seed=0, **wrapping)


def env_for(workload: Workload, backend: str | None, device: str = "cpu") -> Any:
    """None and "subproc" are SB3's own environments. The other backends are ours. A simulator is on the `device`."""
    if workload.env == FREE_ROBOT:
        from benchmarks.simulators import FreeRobot
        from ppo_lab.envs import from_rsl_rl

        return from_rsl_rl(FreeRobot(workload.n_envs, device))
    return sb3_env(workload, backend == "subproc") if backend in (None, "subproc") else our_env(workload, backend)


def algorithm_for(contender: str, workload: Workload) -> Any:
    package = {"sb3": "stable_baselines3", "ours": "ppo_lab"}.get(contender, contender)
    return getattr(__import__(package), workload.algorithm)


def build(kind: Any, env: Any, workload: Workload, settings: dict[str, Any]) -> Any:
    from benchmarks.networks import NETWORKS

    network, settings = NETWORKS[workload.network], workload.settings | settings
    if "policy_kwargs" in network:
        settings["policy_kwargs"] = network["policy_kwargs"] | settings.get("policy_kwargs", {})
    return kind(env=env, seed=0, **{"policy": workload.policy} | network | settings)


def train(kind: Any, env: Any, workload: Workload, settings: dict[str, Any]) -> dict[str, Any]:
    """The clock is read around each update, so that no contender pays for a callback."""
    import torch

    marks = []

    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    class Timed(kind):
        def train(self) -> None:
            start = now()
            super().train()
            marks.append((start, now()))

    model = build(Timed, env, workload, settings)
    model.learn((1 + workload.iterations) * workload.rollout)
    peak = peak_mib() + children_mib()
    env.close()
    seconds, updating = marks[-1][1] - marks[0][1], sum(end - start for start, end in marks[1:])
    minibatches = workload.iterations * model.n_epochs * -(-workload.rollout // model.batch_size)
    return {
        "rate": workload.iterations * workload.rollout / seconds,
        "step_us": 1e6 * (seconds - updating) / (workload.iterations * model.n_steps),
        "minibatch_us": 1e6 * updating / minibatches,
        "gpu_mib": torch.cuda.max_memory_reserved() / 2**20 if torch.cuda.is_initialized() else None,
        "peak_mib": peak,
        "engines": getattr(model, "engines", None),
    }


def measure(
    contender: str,
    workload: str,
    threads: int | None = None,
    backend: str | None = None,
    settings: dict[str, Any] | None = None,
    resize: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """`backend` None gives us SB3's own environments, as a script that only changes its import has."""
    import torch

    if threads is not None:
        torch.set_num_threads(threads)
    work = replace(WORKLOADS[workload], **resize or {})
    device = (settings or {}).get("device", "cpu")
    if contender == "rsl_rl":
        return time_rsl_rl(work, device)
    return train(algorithm_for(contender, work), env_for(work, backend, device), work, settings or {})


def rsl_rl_for(workload: Workload, device: str) -> Any:
    from benchmarks.networks import NETWORKS
    from benchmarks.simulators import FreeRobot, rsl_rl_runner

    widths = NETWORKS[workload.network]["policy_kwargs"]["net_arch"]
    return rsl_rl_runner(FreeRobot(workload.n_envs, device), workload.settings, widths)


def time_rsl_rl(workload: Workload, device: str) -> dict[str, Any]:
    """Each of its iterations ends by waiting for the device."""
    runner = rsl_rl_for(workload, device)
    runner.learn(1)
    start = time.perf_counter()
    runner.learn(workload.iterations)
    return {"rate": workload.iterations * workload.rollout / (time.perf_counter() - start)}


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))

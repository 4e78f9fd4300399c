"""One contender on one workload, in this process. Prints its figures as JSON."""

import json
import os
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.common import children_mib, peak_mib
from benchmarks.workloads import WORKLOADS, Workload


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


def env_for(workload: Workload, backend: str | None) -> Any:
    """None and "subproc" are SB3's own environments. The other backends are ours."""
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


def timing_physics(spans: list[tuple[float, float]]) -> Any:
    """A context that notes when each step of `mujoco.batch` starts and ends. That is `mj_step`, on all threads."""
    from mujoco.batch import Batch

    def step(*arguments: Any, bare: Any = Batch.step) -> None:
        start = time.perf_counter()
        bare(*arguments)
        spans.append((start, time.perf_counter()))

    return mock.patch.object(Batch, "step", step)


def train(kind: Any, env: Any, workload: Workload, settings: dict[str, Any]) -> dict[str, Any]:
    """The clock is read around each update, so that no contender pays for a callback."""
    import torch

    marks, values_s, physics = [], [], []

    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    class Timed(kind):
        def train(self) -> None:
            start = now()
            super().train()
            if hasattr(self.policy, "actor_state"):  # JAX works on in the background
                sys.modules["jax"].block_until_ready((self.policy.actor_state.params, self.policy.vf_state.params))
            marks.append((start, now()))

        def collect_rollouts(self, *args: Any, **kwargs: Any) -> bool:
            go_on = super().collect_rollouts(*args, **kwargs)
            values_s.append(self.logger.name_to_value.get("time/values_s", 0.0))
            return go_on

    model = build(Timed, env, workload, settings)
    with timing_physics(physics) if getattr(env.unwrapped, "is_batched", False) else nullcontext():
        model.learn((1 + workload.iterations) * workload.rollout)
    children = children_mib()
    env.close()
    seconds, updating = marks[-1][1] - marks[0][1], sum(end - start for start, end in marks[1:])
    minibatches = workload.iterations * model.n_epochs * -(-workload.rollout // model.batch_size)
    return {
        "rate": workload.iterations * workload.rollout / seconds,
        "first_update_at": marks[0][1],
        "update_share": updating / seconds,
        "values_share": sum(values_s[1:]) / seconds,
        "physics_share": sum(end - start for start, end in physics if start > marks[0][1]) / seconds,
        "step_us": 1e6 * (seconds - updating) / (workload.iterations * model.n_steps),
        "minibatch_us": 1e6 * updating / minibatches,
        "gpu_mib": torch.cuda.max_memory_reserved() / 2**20 if torch.cuda.is_initialized() else None,
        "children_mib": children,
        "engines": getattr(model, "engines", None),
    }


def train_rejax(workload: Workload) -> dict[str, Any]:
    """Its own JAX environment, with the whole loop compiled."""
    import jax
    import rejax

    settings = {"gamma": 0.99, "gae_lambda": 0.95} | workload.settings
    algorithm = rejax.PPO.create(
        env=workload.env, num_envs=workload.n_envs, num_steps=settings["n_steps"], num_epochs=settings["n_epochs"],
        num_minibatches=workload.rollout // settings["batch_size"], gamma=settings["gamma"], ent_coef=0.0,
        gae_lambda=settings["gae_lambda"], learning_rate=3e-4, max_grad_norm=0.5,
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
    )  # fmt: skip
    run = jax.jit(lambda state, count: jax.lax.fori_loop(0, count, lambda _, s: algorithm.train_iteration(s), state))
    state = jax.block_until_ready(run(algorithm.init_state(jax.random.PRNGKey(0)), 1))
    first = time.perf_counter()
    state = jax.block_until_ready(run(state, 1))  # compiles again, if the first step changed a type
    start = time.perf_counter()
    jax.block_until_ready(run(state, workload.iterations))
    rate = workload.iterations * workload.rollout / (time.perf_counter() - start)
    return {"rate": rate, "first_update_at": first, "children_mib": 0}


def train_rltools(workload: Workload) -> dict[str, Any]:
    """Its C++ loop on Gymnasium's environments, with MKL. Its networks have two hidden layers of 64, with ReLU."""
    import gymnasium
    import rltools

    def make() -> Any:
        """It takes only actions from -1 to 1. Declaring those bounds spares it the cost of a wrapper that rescales."""
        env = gymnasium.make(workload.env)
        env.action_space = gymnasium.spaces.Box(-1, 1, env.action_space.shape)
        return env

    settings = workload.settings
    module = rltools.PPO(
        make, enable_evaluation=False, N_ENVIRONMENTS=workload.n_envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=settings["n_steps"], BATCH_SIZE=settings["batch_size"], GAMMA=settings["gamma"],
        N_EPOCHS=settings["n_epochs"], ACTION_ENTROPY_COEFFICIENT=0.0, OPTIMIZER_ALPHA=3e-4, INITIAL_ACTION_STD=1.0,
        EPISODE_STEP_LIMIT=gymnasium.spec(workload.env).max_episode_steps, STEP_LIMIT=1 + workload.iterations,
    )  # fmt: skip
    state = module.State(0)
    state.step()
    start = time.perf_counter()
    for _ in range(workload.iterations):
        state.step()
    rate = workload.iterations * workload.rollout / (time.perf_counter() - start)
    return {"rate": rate, "first_update_at": start, "children_mib": 0}


def step_alone(env: Any, workload: Workload) -> dict[str, Any]:
    """The ceiling: the environments under random actions, for about two seconds."""
    actions = [np.array([env.action_space.sample() for _ in range(workload.n_envs)]) for _ in range(16)]
    env.reset()
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < 2:
        if workload.algorithm == "MaskablePPO":
            env.env_method("action_masks")
        env.step(actions[steps % len(actions)])
        steps += 1
    return {
        "rate": steps * workload.n_envs / (time.perf_counter() - start),
        "first_update_at": start,
        "children_mib": 0,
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
    start = time.perf_counter()
    work = replace(WORKLOADS[workload], **resize or {})
    if threads is not None and contender in ("sbx", "rejax"):  # JAX sizes its pool by the cores that it may use
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    if contender in ("rejax", "rltools"):  # RLtools must not share a process with torch
        result = train_rejax(work) if contender == "rejax" else train_rltools(work)
    else:
        import torch

        if threads is not None:
            torch.set_num_threads(threads)
        env = env_for(work, backend)
        if contender == "alone":
            result = step_alone(env, work)
        else:
            result = train(algorithm_for(contender, work), env, work, settings or {})
    return result | {
        "first_update_s": result["first_update_at"] - start,
        "peak_mib": peak_mib() + result["children_mib"],
    }


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))

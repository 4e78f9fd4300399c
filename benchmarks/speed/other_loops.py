"""The contenders that have no `learn`. Each loop is endless, and yields the number of steps that it has taken."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import gymnasium
import numpy as np

from benchmarks.measure import env_for, rsl_rl_for
from benchmarks.workloads import Workload


def rejax_loop(workload: Workload) -> Iterator[int]:
    """Its own JAX environment, with the whole loop compiled, and many iterations in each call."""
    import jax
    import rejax

    settings = {"gamma": 0.99, "gae_lambda": 0.95} | workload.settings
    algorithm = rejax.PPO.create(
        env=workload.env, num_envs=workload.n_envs, num_steps=settings["n_steps"], num_epochs=settings["n_epochs"],
        num_minibatches=workload.rollout // settings["batch_size"], gamma=settings["gamma"], ent_coef=0.0,
        gae_lambda=settings["gae_lambda"], learning_rate=3e-4, max_grad_norm=0.5,
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
    )  # fmt: skip
    run = jax.jit(lambda state, times: jax.lax.fori_loop(0, times, lambda _, s: algorithm.train_iteration(s), state))
    state = jax.block_until_ready(run(algorithm.init_state(jax.random.PRNGKey(0)), 1))
    for calls in count():
        yield (1 + calls * workload.iterations) * workload.rollout
        state = jax.block_until_ready(run(state, workload.iterations))


def rltools_loop(workload: Workload) -> Iterator[int]:
    """Its C++ loop on Gymnasium's environments, with MKL. Its networks have two hidden layers of 64, with ReLU."""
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
        EPISODE_STEP_LIMIT=gymnasium.spec(workload.env).max_episode_steps, STEP_LIMIT=10**6,
    )  # fmt: skip
    state = module.State(0)
    for iterations in count(1):
        state.step()
        yield iterations * workload.rollout


def rsl_rl_loop(workload: Workload) -> Iterator[int]:
    """Its own runner, without a log."""
    runner = rsl_rl_for(workload, "cpu")
    for iterations in count(1):
        runner.learn(1)
        yield iterations * workload.rollout


def environments_alone(workload: Workload) -> Iterator[int]:
    """SB3's environments under random actions, or a simulator through NumPy."""
    env = env_for(workload, None)
    actions = [np.array([env.action_space.sample() for _ in range(workload.n_envs)]) for _ in range(16)]
    env.reset()
    for rounds in count(1):
        for action in actions:
            if workload.algorithm == "MaskablePPO":
                env.env_method("action_masks")
            env.step(action)
        yield rounds * len(actions) * workload.n_envs


LOOPS = {"rejax": rejax_loop, "rltools": rltools_loop, "rsl_rl": rsl_rl_loop, "alone": environments_alone}

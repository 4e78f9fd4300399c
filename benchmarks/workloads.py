"""The work that is timed. Settings that are not named are SB3's defaults."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv


@dataclass(frozen=True)
class Workload:
    env: str
    n_envs: int
    iterations: int
    """Rollouts and updates that are timed, after a first one that is not."""
    settings: dict[str, Any] = field(default_factory=dict)
    images: bool = False
    network: str = "tanh"
    """A name in `networks.NETWORKS`."""
    normalize: bool = False
    algorithm: str = "PPO"
    """Or the name of one of sb3-contrib's classes, which we have too."""

    @property
    def policy(self) -> str:
        return "MlpLstmPolicy" if self.algorithm == "RecurrentPPO" else "CnnPolicy" if self.images else "MlpPolicy"

    @property
    def rollout(self) -> int:
        return self.n_envs * self.settings.get("n_steps", 2048)


class Frames(gymnasium.Env):
    """Stands in for Pong where Atari is not installed: frames of the same size, at no cost."""

    action_space = gymnasium.spaces.Discrete(6)

    def __init__(self, observation_space: gymnasium.spaces.Box | None = None) -> None:
        self.observation_space = observation_space or gymnasium.spaces.Box(0, 255, (84, 84, 1), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._frame = self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)
        return self._frame, {}

    def step(self, action: Any) -> Any:
        return self._frame, float(action == 0), False, False, {}


class CostlyPendulum(PendulumEnv):
    """The size of the torque is a cost, in `info`."""

    def step(self, action: Any) -> Any:
        return *super().step(action)[:4], {"cost": abs(float(action[0]))}


gymnasium.register("Frames-v0", Frames, max_episode_steps=800)
for _name, _shape in {"MinAtarFrames-v0": (4, 10, 10), "ProcgenFrames-v0": (3, 64, 64)}.items():
    _space = gymnasium.spaces.Box(0, 255, _shape, np.uint8)
    gymnasium.register(_name, Frames, max_episode_steps=800, kwargs={"observation_space": _space})
gymnasium.register("CostlyPendulum-v0", CostlyPendulum, max_episode_steps=200)

gymnasium.register(
    "InvalidActions-v0", "sb3_contrib.common.envs:InvalidActionEnvDiscrete", kwargs={"dim": 80, "n_invalid_actions": 60}
)

_SMALL_LSTM = {"lstm_hidden_size": 64, "net_arch": [64]}
# Those of rsl_rl's locomotion runs, with the batch of 512 environments.
ROBOT = {"n_steps": 24, "batch_size": 3072, "n_epochs": 5, "learning_rate": 1e-3, "ent_coef": 0.01, "vf_coef": 1.0}
ROBOT |= {"max_grad_norm": 1.0, "clip_range_vf": 0.2}
FREE_ROBOT = "FreeRobot"
_ATARI = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}
WORKLOADS = {
    "cartpole-1": Workload("CartPole-v1", 1, 4),
    "cartpole-8": Workload(
        "CartPole-v1", 8, 100, {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
    ),
    "cheetah-8": Workload("HalfCheetah-v5", 8, 5, {"n_steps": 256}),
    **{
        f"{name.lower()}-8": Workload(f"{name}-v5", 8, 3, {"n_steps": 256}, normalize=True)
        for name in ("Hopper", "Ant", "Humanoid")
    },
    "cartpole-1024": Workload("CartPole-v1", 1024, 5, {"n_steps": 32, "batch_size": 4096, "n_epochs": 4}),
    "robot-512": Workload(FREE_ROBOT, 512, 5, ROBOT, network="robot"),
    "elu-4": Workload("CartPole-v1", 4, 8, {"n_steps": 256}, network="ELU"),
    "extractor-4": Workload("CartPole-v1", 4, 8, {"n_steps": 256}, network="LayerNorm"),
    "subclass-4": Workload("CartPole-v1", 4, 8, {"n_steps": 256}, network="subclass"),
    "gsde-4": Workload("Pendulum-v1", 4, 8, {"n_steps": 256, "use_sde": True, "sde_sample_freq": 4}, normalize=True),
    "pendulum-4": Workload(
        "Pendulum-v1", 4, 16, {"n_steps": 1024, "batch_size": 256, "n_epochs": 2, "gamma": 0.9}, network="ReLU"
    ),
    "masked-4": Workload("benchmarks.workloads:InvalidActions-v0", 4, 8, {"n_steps": 256}, algorithm="MaskablePPO"),
    "lstm-8": Workload(
        "CartPole-v1",
        8,
        20,
        {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "policy_kwargs": _SMALL_LSTM},
        network="ReLU",
        algorithm="RecurrentPPO",
    ),
    "lstm-1": Workload("CartPole-v1", 1, 20, {"n_steps": 128}, algorithm="RecurrentPPO"),
    "costly-4": Workload("benchmarks.workloads:CostlyPendulum-v0", 4, 32, {"n_steps": 256}),
    "pong-16": Workload("ALE/Pong-v5", 16, 2, _ATARI, images=True),
    "minatar-16": Workload("benchmarks.workloads:MinAtarFrames-v0", 16, 16, _ATARI, network="small CNN"),
    "impala-16": Workload(
        "benchmarks.workloads:ProcgenFrames-v0", 16, 2, _ATARI | {"n_steps": 16}, network="IMPALA CNN"
    ),
    "frames-16": Workload("benchmarks.workloads:Frames-v0", 16, 2, _ATARI, images=True),
}

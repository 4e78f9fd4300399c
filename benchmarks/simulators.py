"""A simulator that costs nothing, and rsl_rl's runner with the settings of one of our models."""

from collections.abc import Mapping
from typing import Any

import torch


class FreeRobot:
    """A robot's sizes, in rsl_rl's interface."""

    num_actions, max_episode_length = 12, 1000

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        self.num_envs, self.device, self.cfg = num_envs, device, {}
        self.episode_length_buf = torch.randint(self.max_episode_length, (num_envs,), device=device)
        self._seen = torch.randn(8, num_envs, 48, device=device)
        self._steps = 0

    def get_observations(self) -> dict[str, torch.Tensor]:
        return {"policy": self._seen[self._steps % len(self._seen)]}

    def step(self, actions: torch.Tensor) -> Any:
        self._steps += 1
        self.episode_length_buf = (self.episode_length_buf + 1) % self.max_episode_length
        dones = self.episode_length_buf == 0
        return self.get_observations(), -0.01 * actions.square().mean(1), dones, {"time_outs": dones}


class InTensorDicts:
    """rsl_rl wants the groups of observations in a `TensorDict`."""

    def __init__(self, simulator: Any) -> None:
        from tensordict import TensorDict

        self._simulator, self._kind = simulator, TensorDict

    def __getattr__(self, name: str) -> Any:
        return getattr(self._simulator, name)

    def get_observations(self) -> Any:
        return self._kind(self._simulator.get_observations(), [self.num_envs])

    def step(self, actions: torch.Tensor) -> Any:
        observations, *rest = self._simulator.step(actions)
        return self._kind(observations, [self.num_envs]), *rest


def rsl_rl_runner(
    simulator: Any, settings: Mapping[str, Any], widths: list[int], is_adaptive: bool = False, normalize: bool = False
) -> Any:
    """`settings` are arguments of our `PPO`. Its layers are ELUs, and it logs nothing."""
    from rsl_rl.runners import OnPolicyRunner

    network = {"class_name": "MLPModel", "hidden_dims": widths, "activation": "elu", "obs_normalization": normalize}
    groups = simulator.get_observations()
    config = {
        "num_steps_per_env": settings["n_steps"],
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["critic" if "critic" in groups else "policy"]},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution", "std_type": "log"}},
        "critic": dict(network),
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": settings["n_epochs"],
            "num_mini_batches": settings["n_steps"] * simulator.num_envs // settings["batch_size"],
            "learning_rate": settings["learning_rate"],
            "schedule": "adaptive" if is_adaptive else "fixed",
            "entropy_coef": settings["ent_coef"],
            "value_loss_coef": settings["vf_coef"],
            "max_grad_norm": settings["max_grad_norm"],
            "use_clipped_value_loss": settings["clip_range_vf"] is not None,
        },
    }
    return OnPolicyRunner(InTensorDicts(simulator), config, None, str(simulator.device))

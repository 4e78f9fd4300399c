"""Small simulators whose every number is known. They rewrite their tensors in place, as Isaac Lab does."""

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from rsl_rl.env import VecEnv
from tensordict import TensorDict


class Counting(VecEnv):
    """Environment i sees (time, i, its last action), and earns 1 + i. A time limit ends it after 3 + i steps.

    The last one terminates instead. It cannot be reset.
    """

    num_actions = 1

    def __init__(self, num_envs=3, device="cpu", final_obs=False, groups=("policy",), scale=1.0):
        self.num_envs, self.device, self.cfg = num_envs, device, {}
        self.final_obs, self.groups, self.scale = final_obs, groups, scale
        self.ids = torch.arange(num_envs, device=device)
        self.max_episode_length = 3 + self.ids
        self.episode_length_buf = torch.zeros_like(self.ids)
        self.seen, self.rewards = torch.zeros(num_envs, 3, device=device), torch.zeros(num_envs, device=device)
        self.seen[:, 1] = self.ids
        self.actions = []

    def get_observations(self):
        return self.grouped(self.seen)

    def grouped(self, seen):
        parts = {name: seen if index == 0 else seen[:, :2] + index for index, name in enumerate(self.groups)}
        return TensorDict(parts, [self.num_envs])

    def step(self, actions):
        self.actions.append(actions)
        self.episode_length_buf += 1
        self.seen[:, 0], self.seen[:, 2:] = self.episode_length_buf, actions.clamp(-1, 1)
        dones = self.episode_length_buf >= self.max_episode_length
        extras = {"time_outs": dones & (self.ids < self.num_envs - 1), "cost": 2.0 * self.episode_length_buf}
        extras |= {"log": {"time": self.seen[:, 0], "task/scale": self.scale}}
        extras |= {"final_obs": self.grouped(self.seen.clone())} if self.final_obs else {}
        self.episode_length_buf *= ~dones
        self.seen[:, 0] = self.episode_length_buf
        return self.grouped(self.seen), self.rewards.copy_(self.scale * (1 + self.ids)), dones.long(), extras


class Older(Counting):
    """The form of rsl_rl 2: the actor's tensor, and the other groups in the extras."""

    def get_observations(self):
        groups = super().get_observations().to_dict()
        return groups["policy"], {"observations": groups}

    def reset(self):
        raise NotImplementedError

    def step(self, actions):
        groups, rewards, dones, extras = super().step(actions)
        return groups["policy"], rewards, dones, extras | {"observations": groups.to_dict()}


class TorchVector(VectorEnv):
    """Each sees its time, and earns 1. Action `time % 3` is forbidden. The time limit of environment i is 2 + i."""

    single_observation_space = spaces.Box(0, 9, (1,), np.float32)
    single_action_space = spaces.Discrete(3)

    def __init__(self, mode=AutoresetMode.SAME_STEP, num_envs=2, device="cpu"):
        self.num_envs, self.mode, self.metadata = num_envs, mode, {"autoreset_mode": mode}
        self.time, self.limit = torch.zeros(num_envs, 1, device=device), 2 + torch.arange(num_envs, device=device)
        self.forbidden = torch.zeros((), device=device)

    def infos(self):
        return {"action_mask": self.time % 3 != torch.arange(3, device=self.time.device)}

    def reset(self, *, seed=None, options=None):
        self.time[torch.as_tensor((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))] = 0
        return self.time, self.infos()

    def step(self, actions):
        was_over = self.time[:, 0] >= self.limit
        self.forbidden += ((actions == self.time[:, 0] % 3) & ~was_over).sum()
        self.time.add_(1).mul_(~was_over[:, None])
        is_over, more = self.time[:, 0] >= self.limit, {}
        if self.mode is AutoresetMode.SAME_STEP:
            more = {"final_observation": self.time.clone()}
            self.time.mul_(~is_over[:, None])
        return self.time, (~was_over).float(), torch.zeros_like(is_over), is_over, self.infos() | more

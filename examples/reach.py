"""A small simulator with rsl_rl's interface: point masses are pushed towards their targets. It needs only torch."""

import torch


class Reach:
    num_actions = 2
    max_episode_length = 50

    def __init__(self, num_envs: int = 256, device: str = "cpu") -> None:
        self.num_envs, self.device, self.cfg = num_envs, device, {}
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.offset, self.velocity = self._new_offsets(), torch.zeros(num_envs, 2, device=device)

    def get_observations(self) -> dict[str, torch.Tensor]:
        """The critic also sees the time."""
        seen = torch.cat([self.offset, self.velocity], dim=1)
        return {
            "policy": seen,
            "critic": torch.cat([seen, self.episode_length_buf[:, None] / self.max_episode_length], dim=1),
        }

    def step(self, actions: torch.Tensor):
        self.velocity = 0.9 * self.velocity + 0.3 * actions.clamp(-1, 1)
        self.offset = self.offset + 0.1 * self.velocity
        self.episode_length_buf += 1
        distance = self.offset.norm(dim=1)
        rewards = 0.1 * (torch.exp(-3 * distance) - 0.02 * actions.square().sum(dim=1))
        is_lost = distance > 3
        time_outs = (self.episode_length_buf >= self.max_episode_length) & ~is_lost
        dones = is_lost | time_outs
        self.offset = torch.where(dones[:, None], self._new_offsets(), self.offset)
        self.velocity.masked_fill_(dones[:, None], 0)
        self.episode_length_buf.masked_fill_(dones, 0)
        return self.get_observations(), rewards, dones, {"time_outs": time_outs, "log": {"task/distance": distance}}

    def _new_offsets(self) -> torch.Tensor:
        return 2 * torch.rand(self.num_envs, 2, device=self.device) - 1

"""Random network distillation: a bonus for observations on which a predictor cannot yet match a random network."""

from dataclasses import dataclass, replace

import gymnasium
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import Tensor, nn

import ppo_lab


@dataclass
class RND(ppo_lab.Variant):
    bonus_coef: float = 0.5
    """The weight of the bonus's advantages beside the reward's."""
    bonus_gamma: float = 0.99

    def setup(self, policy: ActorCriticPolicy) -> None:
        self.space, size = policy.observation_space, gymnasium.spaces.flatdim(policy.observation_space)
        self.target, self.predictor = (nn.Sequential(nn.Linear(size, 64), nn.ReLU(), nn.Linear(64, 32)) for _ in "ab")
        self.target.requires_grad_(False)
        self.head = nn.Linear(policy.mlp_extractor.latent_dim_vf, 1)
        policy.init_weights(self.head, gain=0.01)
        self.state.update(rollouts=torch.zeros(()), inputs=torch.zeros(2, size), returns=torch.zeros(2))

    def prepare_rollout(self, rollout: ppo_lab.Rollout) -> ppo_lab.Rollout:
        self.state["rollouts"] += 1
        seen = preprocess_obs(rollout.next_observations, self.space)
        parts = seen.values() if isinstance(seen, dict) else [seen]
        inputs = torch.cat([part.reshape(*rollout.dones.shape, -1) for part in parts], dim=2)
        mean, std = self._running("inputs", inputs[rollout.valid])
        inputs = ((inputs - mean) / std).clamp(-5, 5)
        bonus, zeros = self._error(inputs), torch.zeros_like(rollout.values)
        returns = rollout.gae(bonus, zeros, zeros, gamma=self.bonus_gamma, gae_lambda=1, episodic=False)
        bonus = bonus / self._running("returns", returns[rollout.valid])[1]
        values, next_values = (self.head(x)[..., 0] for x in (rollout.critic_latent, rollout.next_critic_latent))
        advantages = rollout.gae(bonus, values, next_values, gamma=self.bonus_gamma, episodic=False)
        extras = {"rnd_inputs": inputs, "bonus_advantages": advantages, "bonus_returns": advantages + values}
        return replace(rollout, extras=rollout.extras | extras)

    def adjust_advantages(self, rollout: ppo_lab.Rollout, advantages: Tensor) -> Tensor:
        return advantages + self.bonus_coef * rollout.extras["bonus_advantages"]

    def extra_loss(self, batch: ppo_lab.Batch) -> Tensor:
        return self._error(batch.extras["rnd_inputs"])

    def extra_value_loss(self, batch: ppo_lab.Batch) -> Tensor:
        return batch.vf_coef * (self.head(batch.critic_latent)[:, 0] - batch.extras["bonus_returns"]).square()

    def _error(self, inputs: Tensor) -> Tensor:
        return (self.predictor(inputs) - self.target(inputs)).square().mean(-1)

    def _running(self, name: str, samples: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the deviation over all rollouts so far."""
        moments = torch.stack([samples.mean(0), samples.square().mean(0)])
        mean, square = self.state[name].lerp_(moments, 1 / self.state["rollouts"])
        return mean, (square - mean**2).clamp(min=1e-12).sqrt()


if __name__ == "__main__":
    ppo_lab.main(RND)

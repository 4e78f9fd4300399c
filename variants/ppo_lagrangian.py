"""PPO-Lagrangian: the most return for which an episode's cost, from `info`, stays within a limit on average."""

from dataclasses import dataclass, replace

import torch
from stable_baselines3.common.policies import ActorCriticPolicy

import ppo_lab


@dataclass
class Lagrangian(ppo_lab.Variant):
    cost_limit: float = 25.0
    """The limit on the mean of an episode's summed cost."""
    cost_key: str = "cost"
    multiplier_rate: float = 0.1
    """How far a rollout moves the multiplier, for an excess as large as the cost itself."""
    multiplier_gain: float = 1.0
    """The share of the current excess that is added on top. It damps oscillation; 0 is plain gradient ascent."""

    def setup(self, policy: ActorCriticPolicy) -> None:
        self.head = torch.nn.Linear(policy.mlp_extractor.latent_dim_vf, 1)
        self.state.update({name: torch.zeros(()) for name in ("cost", "integral", "multiplier", "local/running")})

    def info_keys(self) -> tuple[str, ...]:
        return (self.cost_key,)

    def prepare_rollout(self, rollout: ppo_lab.Rollout) -> ppo_lab.Rollout:
        costs, state = rollout.infos[self.cost_key], self.state
        values, next_values = (self.head(x)[..., 0] for x in (rollout.critic_latent, rollout.next_critic_latent))
        advantages, ends = rollout.gae(costs, values, next_values), rollout.terminated | rollout.truncated
        # A step belongs to a finished episode if one ends at it or later. The others' costs wait in "running".
        finished, ended = ends.flip(0).cumsum(0).flip(0) > 0, ends.any(0)
        running = state["local/running"] if state["local/running"].shape == ended.shape else costs.new_zeros(())
        state["local/running"] = running * ~ended + (costs * ~finished).sum(0)
        if ended.any():
            cost = ((running * ended).sum() + (costs * finished).sum()) / ends.sum()
            excess = (cost - self.cost_limit) / cost.abs().clamp(min=abs(self.cost_limit) + 1e-8)
            integral = (state["integral"] + self.multiplier_rate * excess).clamp(min=0)
            state.update(cost=cost, integral=integral, multiplier=(integral + self.multiplier_gain * excess).relu())
        extras = {"cost_advantages": advantages, "cost_returns": advantages + values}
        return replace(rollout, extras=rollout.extras | extras)

    def adjust_advantages(self, rollout: ppo_lab.Rollout, advantages: torch.Tensor) -> torch.Tensor:
        # Each stream is divided by its deviation, so that the multiplier has no unit.
        reward, cost = (x / (x[rollout.valid].std() + 1e-8) for x in (advantages, rollout.extras["cost_advantages"]))
        return (reward - self.state["multiplier"] * cost) / (1 + self.state["multiplier"])

    def extra_value_loss(self, batch: ppo_lab.Batch) -> torch.Tensor:
        return batch.vf_coef * (self.head(batch.critic_latent)[:, 0] - batch.extras["cost_returns"]).square()

    def after_update(self, update: ppo_lab.Update) -> None:
        update.log("episode_cost", self.state["cost"])
        update.log("multiplier", self.state["multiplier"])


if __name__ == "__main__":
    ppo_lab.main(Lagrangian)

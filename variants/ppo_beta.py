"""PPO with a Beta distribution over bounded actions, so that no action is ever clipped."""

import gymnasium
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.distributions import AffineTransform, Beta, Distribution, Independent, TransformedDistribution

import ppo_lab


class BetaAtItsMean(Beta):
    """The deterministic action is the mean. The peak of a wide Beta can lie far from most of its samples."""

    @property
    def mode(self) -> torch.Tensor:
        return self.mean


class BetaPolicy(ppo_lab.Variant):
    def setup(self, policy: ActorCriticPolicy) -> None:
        space = policy.action_space
        if not isinstance(space, gymnasium.spaces.Box) or not space.is_bounded() or (space.low == space.high).any():
            raise ValueError(f"ppo_beta needs Box actions with finite bounds that differ, not {space}.")
        self.head = policy.action_net = nn.Linear(policy.mlp_extractor.latent_dim_pi, 2 * space.low.size)
        policy.init_weights(self.head, gain=0.01)
        del policy.log_std
        low, high = (torch.tensor(bound, dtype=torch.float32).flatten() for bound in (space.low, space.high))
        self.state.update(action_low=low, action_span=high - low)

    def action_distribution(self, latent: torch.Tensor) -> Distribution:
        # With both parameters above 1, the density is finite and has a single peak.
        alpha, beta = (1 + nn.functional.softplus(self.head(latent))).chunk(2, dim=1)
        onto_bounds = AffineTransform(self.state["action_low"], self.state["action_span"])
        return Independent(TransformedDistribution(BetaAtItsMean(alpha, beta), [onto_bounds]), 1)


if __name__ == "__main__":
    ppo_lab.main(BetaPolicy)

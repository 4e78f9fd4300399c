"""The base class of variants. Its own hooks are plain PPO."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ppo_lab import maths

if TYPE_CHECKING:
    from stable_baselines3.common.policies import ActorCriticPolicy

    from ppo_lab.variant.batch import Batch, Rollout
    from ppo_lab.variant.phase import Phase, Update


class Variant:
    """Subclass this, and override only the hooks that your idea changes.

    Annotated class attributes are the variant's options, with or without `@dataclass`. They become flags, and keys of
    `variant_kwargs`.
    """

    @cached_property
    def state(self) -> dict[str, Tensor]:
        """Tensors that live on the training device and are saved with the model."""
        return {}

    def setup(self, policy: ActorCriticPolicy) -> None:
        """Called once the policy is built. Layers added to it, or assigned to `self`, are trained and saved."""

    def policy_defaults(self) -> dict[str, Any]:
        """Defaults for `policy_kwargs`."""
        return {}

    def surrogate(self, batch: Batch) -> Tensor:
        """The actor's objective per sample, to be maximised."""
        return maths.clipped_surrogate(batch.ratio, batch.advantage, batch.clip_range)

    def value_loss(self, batch: Batch) -> Tensor:
        """The critic's loss, per sample or as a mean. `vf_coef` scales it."""
        return maths.value_error(batch.values, batch.old_values, batch.returns, batch.clip_range_vf)

    def extra_loss(self, batch: Batch) -> Tensor | None:
        """One more term in the actor's phase, per sample or as a mean."""
        return None

    def advantages(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """The advantages and the returns, each of shape (steps, n_envs)."""
        advantages = maths.gae(
            rollout.rewards, rollout.values, rollout.next_values, rollout.dones, rollout.gamma, rollout.gae_lambda
        )
        return advantages, advantages + rollout.values

    def phases(self, phases: list[Phase], update: Update) -> list[Phase]:
        """Return the phases of the coming update. `phases` starts as PPO's single one. Called before every update."""
        return phases

    def after_epoch(self, phase: Phase, stats: Mapping[str, float]) -> Phase | None:
        """React to an epoch's mean statistics. If a phase is returned, the remaining epochs run with it."""
        return None

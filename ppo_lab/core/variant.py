"""The base class of variants. By itself it is PPO."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ppo_lab.core import maths

if TYPE_CHECKING:
    from stable_baselines3.common.policies import ActorCriticPolicy

    from ppo_lab.core.batch import Batch
    from ppo_lab.core.phase import Phase, Update
    from ppo_lab.core.samples import Rollout


class Variant:
    """Override only what changes. Annotated class attributes are options, with or without `@dataclass`."""

    @cached_property
    def state(self) -> dict[str, Tensor]:
        """Tensors that live on the training device and are saved with the model."""
        return {}

    def setup(self, policy: ActorCriticPolicy) -> None:
        """Called once the policy is built. Layers put into it, and those assigned to `self`, are trained and saved."""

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
        """Advantages and returns, each (rows, n_envs)."""
        advantages = maths.gae(
            rollout.rewards, rollout.values, rollout.next_values, rollout.dones, rollout.gamma, rollout.gae_lambda
        )
        return advantages, advantages + rollout.values

    def phases(self, phases: list[Phase], update: Update) -> list[Phase]:
        """Transform the update, which starts as PPO's single phase. Called before every update."""
        return phases

    def after_epoch(self, phase: Phase, stats: Mapping[str, float]) -> Phase | None:
        """React to an epoch's mean statistics. A phase that is returned serves for the remaining epochs."""
        return None

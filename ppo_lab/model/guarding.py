"""Keeping bad numbers out of the model: what a stage has spoiled is put back before the error is raised."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import Tensor
from torch.optim import Optimizer

from ppo_lab.core.errors import Diverged
from ppo_lab.core.networks import Networks
from ppo_lab.envs.statistics import are_finite, read_statistics, write_statistics
from ppo_lab.model.saving import Saving
from ppo_lab.rollout.finite import FiniteCheck, is_refusal_of_nan, naming_bad_observation
from ppo_lab.update.undo import Undo


class Guarding(Saving):
    _undo: Undo | None = None
    _finite_check: FiniteCheck | None = None
    _TRANSIENT = (*Saving._TRANSIENT, "_undo", "_finite_check")

    def _takes_bad_observations(self) -> bool:
        """Whether the user's code in the policy might clamp an infinite observation, or fill in a NaN."""
        networks = Networks(self.policy) if self._team is None else self._team.networks
        return bool(networks.opaque or not networks.stock or self._recipe.actor_changes)

    def _new_finite_check(self, env: VecEnv) -> FiniteCheck:
        self._finite_check = FiniteCheck(unwrap_vec_normalize(env), self._takes_bad_observations())
        return self._finite_check

    @contextmanager
    def _guarding_rollout(self) -> Iterator[None]:
        """One bad number spoils a normaliser's statistics for good, so they are put back."""
        normalizer = self.get_vec_normalize_env()
        before = None if normalizer is None else read_statistics(normalizer)
        try:
            with naming_bad_observation("observation", lambda: self._last_obs, lambda: self.num_timesteps):
                yield
        except Exception:
            if normalizer is not None and before is not None:
                normalizer.returns = np.nan_to_num(normalizer.returns, nan=0, posinf=0, neginf=0)
                if not are_finite(read_statistics(normalizer)):
                    write_statistics(normalizer, before)
            raise

    @contextmanager
    def _guarding_weights(self) -> Iterator[None]:
        undo = self._undo = self._undo or Undo()
        undo.take(self.num_timesteps, self._weights(), self._all_optimizers())
        try:
            yield
        except Exception as error:  # torch's distributions refuse a NaN before we see it
            if (name := undo.spoiled()) is not None:
                raise self._roll_back(f"The weight {name} is no longer finite") from error
            if isinstance(error, Diverged) or is_refusal_of_nan(error):
                cause = str(error) if isinstance(error, Diverged) else "The policy's outputs are NaN"
                raise self._roll_back(cause) from error
            raise
        if (name := undo.spoiled()) is not None:
            raise self._roll_back(f"The weight {name} is no longer finite")

    def _roll_back(self, cause: str) -> Diverged:
        assert self._undo is not None
        self._undo.restore(self._all_optimizers())
        passed = None if self._finite_check is None else self._finite_check.passed
        return Diverged(
            f"{cause} in the update at step {self.num_timesteps}. The model is back as it was before that update. "
            + ("Try a lower learning rate, or normalise the rewards." if passed is None else str(passed))
        )

    def _weights(self) -> dict[str, Tensor]:
        networks = Networks(self.policy) if self._team is None else self._team.networks
        return self._recipe.tensors() | networks.tensors

    def _all_optimizers(self) -> list[Optimizer]:
        return [self.policy.optimizer, *self._optimizers.made()]

"""Keeps NaN and infinity out of the model. Whatever a failed stage has changed is put back before it raises."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from ppo_lab.engines.selector import EngineSelector
from ppo_lab.envs.normalization import are_finite, read_statistics, write_statistics
from ppo_lab.errors import Diverged, TrainingError
from ppo_lab.training.model import Model
from ppo_lab.training.rollout.finite import FiniteCheck, is_nan_error, naming_bad_observation
from ppo_lab.training.update.optimizers import PhaseOptimizers
from ppo_lab.utils.snapshots import Joined, TrainingCopy
from ppo_lab.variant.combined import CombinedVariant


class DivergenceCheck:
    """Wraps each rollout and each update, and owns the one copy of the weights that an update is rolled back to."""

    def __init__(self, variant: CombinedVariant, optimizers: PhaseOptimizers, engines: EngineSelector) -> None:
        self._variant = variant
        self._optimizers = optimizers
        self._engines = engines
        self._rollback = Rollback()
        self._finite_check: FiniteCheck | None = None

    @property
    def weight_norm(self) -> float:
        """The norm of all parameters after the latest update, whose check had to compute it anyway."""
        return self._rollback.weight_norm

    def may_repair_observations(self, model: Model) -> bool:
        """Whether the policy holds code of the user's, which might clamp an infinite observation or replace a NaN."""
        networks = self._engines.networks_of(model.policy)
        return networks.runs_users_code or bool(self._variant.actor_changes)

    def new_finite_check(self, model: Model, env: VecEnv) -> FiniteCheck:
        """The check of the coming rollout's observations and rewards."""
        self._finite_check = FiniteCheck(unwrap_vec_normalize(env), self.may_repair_observations(model))
        return self._finite_check

    @contextmanager
    def guarding_rollout(self, model: Model) -> Iterator[None]:
        """If collection fails, repair `VecNormalize`, whose statistics a single NaN would ruin for good."""
        normalizer = model.get_vec_normalize_env()
        before = None if normalizer is None else read_statistics(normalizer)
        try:
            with naming_bad_observation("observation", lambda: model._last_obs, lambda: model.num_timesteps):
                yield
        except Exception as error:
            if isinstance(error, TrainingError):  # the environments hold a bad number, so the next `learn` resets them
                model._last_obs = None
            if normalizer is not None and before is not None:
                normalizer.returns = np.nan_to_num(normalizer.returns, nan=0, posinf=0, neginf=0)
                if not are_finite(read_statistics(normalizer)):
                    write_statistics(normalizer, before)
            raise

    @contextmanager
    def guarding_update(self, model: Model, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """If the loss or a weight stops being finite, roll the update back and raise `Diverged`."""
        self._rollback.save(model.num_timesteps, weights, self._optimizers.all(model.policy))
        try:
            yield
        except Exception as error:  # torch's distributions raise at a NaN before we can see it
            if (name := self._rollback.non_finite_weight()) is not None:
                raise self._roll_back(model, f"The weight {name} is no longer finite") from error
            if isinstance(error, Diverged) or is_nan_error(error):
                cause = str(error) if isinstance(error, Diverged) else "The policy's outputs are NaN"
                raise self._roll_back(model, cause) from error
            raise
        if (name := self._rollback.non_finite_weight()) is not None:
            raise self._roll_back(model, f"The weight {name} is no longer finite")

    def undo_update_after(self, model: Model, step: int) -> None:
        """Roll back the latest update if it began after `step`, so that the weights match a checkpoint of that step."""
        if (self._rollback.step or 0) > step:
            self._rollback.restore(self._optimizers.all(model.policy))

    def forget_update_unless_at(self, step: int) -> None:
        """Discard the rollback copy unless it was taken at `step`. Any other predates a reset of the step count."""
        if self._rollback.step != step:
            self._rollback.step = None

    def _roll_back(self, model: Model, cause: str) -> Diverged:
        self._rollback.restore(self._optimizers.all(model.policy))
        tolerated = None if self._finite_check is None else self._finite_check.tolerated
        return Diverged(
            f"{cause} in the update at step {model.num_timesteps}. The model is back as it was before that update. "
            + ("Try a lower learning rate, or normalise the rewards." if tolerated is None else str(tolerated))
        )


class Rollback:
    """The weights and the optimizers' state from before an update."""

    def __init__(self) -> None:
        self.step: int | None = None
        """`num_timesteps` at the start of that update. None if there is no complete copy."""
        self.weight_norm = math.nan
        self._copy, self._joined = TrainingCopy(), Joined()

    def save(self, step: int, weights: Mapping[str, Tensor], optimizers: Sequence[Optimizer]) -> None:
        self.step, self._weights = None, weights
        self._copy.save(weights.values(), optimizers)
        self.step = step

    def restore(self, optimizers: Sequence[Optimizer]) -> None:
        self._copy.restore(optimizers)

    def non_finite_weight(self) -> str | None:
        """The name of a weight in which the update has made an entry NaN or infinite. It also sets `weight_norm`."""
        floats = list(filter(Tensor.is_floating_point, self._weights.values()))
        are_distinct_parameters = set(map(type, floats)) == {Parameter} and len(set(map(id, floats))) == len(floats)
        flat = self._joined(floats) if are_distinct_parameters else None
        if flat is not None and flat.is_cpu and flat.dtype == torch.float32:  # NumPy is several times quicker
            numbers = flat.numpy().astype(np.float64)
            self.weight_norm = total = math.sqrt(np.einsum("i,i", numbers, numbers))
        else:
            norms = torch.stack(torch._foreach_norm(list(map(Tensor.detach, floats)))).tolist()
            of_parameters = {id(x): norm for x, norm in zip(floats, norms, strict=True) if type(x) is Parameter}
            self.weight_norm, total = math.hypot(*of_parameters.values()), sum(norms)
        if math.isfinite(total):
            return None
        for (name, now), before in zip(self._weights.items(), self._copy.saved(), strict=False):
            # An entry may have been -inf all along, to mask a logit.
            if not (now.isfinite() | (now == before) | before.isnan()).all():
                return name
        return None

"""`PPO.predict`: from an environment's observations, and any masks, to its actions."""

from typing import Any

import numpy as np
import torch

from ppo_lab.errors import UsageError
from ppo_lab.policy.building import is_recurrent
from ppo_lab.policy.masking import MaskCheck, call_with_masks
from ppo_lab.policy.spaces import SpaceTranslation
from ppo_lab.runs.model import WholeModel
from ppo_lab.utils.trees import length

State = tuple[np.ndarray, ...] | None


class Predictor:
    """Calls the policy's own `predict`."""

    def __init__(self) -> None:
        self._dropped: tuple[object, State] = None, None

    def predict(
        self,
        model: WholeModel,
        translation: SpaceTranslation,
        observation: Any,
        state: State,
        episode_start: np.ndarray | None,
        deterministic: bool,
        action_masks: Any,
    ) -> tuple[Any, State]:
        policy, observation = model.policy, translation.to_policy(observation)
        if model.critic_only and isinstance(observation, dict):
            observation = {key: part for key, part in observation.items() if key not in model.critic_only}
        if action_masks is None:
            actions, state = policy.predict(observation, state, episode_start, deterministic)
            return translation.to_env(actions), state
        policy.set_training_mode(False)
        masks = _checked_masks(model, action_masks, length(policy.obs_to_tensor(observation)[0]))
        # sb3-contrib's evaluation with masks never passes a state back. Its loop is known by its `episode_start`, which
        # is one array that starts as all true and is then changed in place. In such a loop we carry the state.
        carries = state is None and episode_start is not None and is_recurrent(type(policy))
        if carries and episode_start is self._dropped[0]:
            state = self._dropped[1]
        else:
            carries = carries and bool(np.all(episode_start))
        actions, state = call_with_masks(
            policy, masks, policy.predict, observation, state, episode_start, deterministic
        )
        if carries:
            self._dropped = episode_start, state
        return translation.to_env(actions), state


def _checked_masks(model: WholeModel, given: Any, n: int) -> torch.Tensor:
    """(n, choices) booleans, from the masks for n observations."""
    check, given = MaskCheck(model.action_space), given.cpu().numpy() if torch.is_tensor(given) else given
    if n > 1 and (not hasattr(given, "__len__") or len(given) != n):
        raise UsageError(f"predict needs one mask for each of the {n} observations, not shape {np.shape(given)}.")
    return torch.as_tensor(check(given if n > 1 else [given], "in predict"), device=model.policy.device)

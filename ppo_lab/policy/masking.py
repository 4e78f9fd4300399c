"""Applies action masks to a policy's distribution, and checks masks. `envs/masks.py` gets them from environments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common import distributions as sb3
from torch import Tensor

from ppo_lab.errors import UsageError
from ppo_lab.policy.action_parts import Space, choices_of
from ppo_lab.policy.distributions import masked_bernoulli, masked_categorical
from ppo_lab.policy.heads import Heads


def apply_masks(distribution: Any, masks: Tensor | None) -> Any:
    """Restrict one of SB3's distributions, in place, to the actions that (n, choices) booleans allow."""
    if masks is None:
        return distribution
    if hasattr(distribution, "apply_masking"):
        distribution.apply_masking(masks)
    elif isinstance(distribution, sb3.CategoricalDistribution):
        distribution.distribution = masked_categorical(distribution.distribution.logits, masks)
    elif isinstance(distribution, sb3.MultiCategoricalDistribution):
        pairs = zip(distribution.distribution, masks.split(list(distribution.action_dims), 1), strict=True)
        distribution.distribution = [masked_categorical(part.logits, mask) for part, mask in pairs]
    elif isinstance(distribution, sb3.BernoulliDistribution):
        distribution.distribution = masked_bernoulli(distribution.distribution.logits, masks)
    else:
        raise UsageError(
            f"Masks cannot be applied to a {type(distribution).__name__}. Give it an apply_masking method."
        )
    return distribution


def call_with_masks(policy: Any, masks: Tensor | None, method: Callable[..., Any], *args: Any) -> Any:
    """Call a method of the policy so that the distribution that it makes is masked.

    Only sb3-contrib's maskable policies take masks. In any other, the step from the last hidden layer to the
    distribution is wrapped for the length of the call.
    """
    if masks is None:
        return method(*args)
    if isinstance(policy, MaskableActorCriticPolicy):
        return method(*args, action_masks=masks)
    heads, latents = Heads.of(policy), []
    owner, name = (heads, "distribution") if heads.owners else (policy, "_get_action_dist_from_latent")
    unmasked, patched = getattr(owner, name), vars(owner).get(name)

    def masked(latent: Tensor) -> Any:
        latents.append(latent)
        return apply_masks(unmasked(latent), masks)

    vars(owner)[name] = masked
    try:
        result = method(*args)
    finally:
        del vars(owner)[name]
        vars(owner).update({name: patched} if patched else {})
    if not latents:
        raise UsageError(
            f"Masks cannot be applied to {type(policy).__name__}, which does not call _get_action_dist_from_latent. "
            "Subclass sb3-contrib's MaskableActorCriticPolicy, whose methods are given the masks."
        )
    return result


class MaskCheck:
    """Turns the masks of n environments into an (n, choices) array of booleans, or says what is wrong with one."""

    def __init__(self, space: Space) -> None:
        self._space, counts = space, choices_of(space)
        if not counts:
            raise UsageError(f"Action masks need discrete actions, and the action space is {space}.")
        self.size, self._firsts = sum(counts), np.cumsum([0, *counts[:-1]])
        self._row_size = counts[0] if len(set(counts)) == 1 else self.size

    def __call__(self, given: Sequence[Any], when: str) -> np.ndarray:
        """`when` follows the environment's number in a message, as in "at step 12"."""
        masks = np.empty((len(given), self.size), bool)
        for env, mask in enumerate(given):
            masks[env] = self._entries(mask, f"environment {env} {when}")
        self.require_a_choice(masks, when)
        return masks

    def require_a_choice(self, masks: np.ndarray, when: str) -> None:
        if not (allows := np.logical_or.reduceat(masks, self._firsts, axis=1)).all():
            env, column = np.argwhere(~allows)[0]
            where = f" in discrete dimension {column}" if len(self._firsts) > 1 else ""
            raise UsageError(f"The action mask of environment {env} {when} allows no action{where}.")

    def _entries(self, mask: Any, whose: str) -> np.ndarray:
        if mask is None:
            raise UsageError(f"There is no action mask for {whose}.")
        try:
            array = np.asarray(mask)
        except ValueError:
            raise UsageError(f"The action mask of {whose} must be one flat array. Concatenate its parts.") from None
        # A row for each dimension is fine too. A row for each choice would be misread.
        if array.size != self.size or np.squeeze(array).shape[-1:] not in ((self.size,), (self._row_size,), ()):
            raise UsageError(
                f"The action mask of {whose} has shape {array.shape}, and {self._space} needs shape ({self.size},)."
            )
        # A list of allowed actions, or numbers to add to the logits, would be misread as booleans.
        if array.dtype != bool and (array.dtype.kind not in "iuf" or (array != array.astype(bool)).any()):
            raise UsageError(f"The action mask of {whose} must hold booleans, or 0 and 1, not {array}.")
        return array.reshape(-1)

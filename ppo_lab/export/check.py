"""Made-up inputs for an exported policy, and what `predict` makes of them."""

from __future__ import annotations

from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from ppo_lab.envs.normalization import observation_moments
from ppo_lab.errors import TrainingError, UsageError
from ppo_lab.export.module import Parts, parts_by_key
from ppo_lab.policy.action_parts import by_part, choices_of, is_hybrid
from ppo_lab.policy.building import is_recurrent
from ppo_lab.policy.sequences import state_shape

if TYPE_CHECKING:
    from ppo_lab.algorithm import PPO

Arrays = dict[str, Any]
_NO_BOUND = 6e4


def require_fitting_normalizer(model: PPO, normalizer: VecNormalize | None) -> None:
    """An observation may be several frames of the normaliser's shape, side by side."""
    shapes = {key: part.shape or (1,) for key, part in parts_by_key(model.observation_space).items()}
    for key, moments in _moments(normalizer).items():
        own, shape = np.shape(moments.mean) or (1,), shapes.get(key)
        if shape is None or shape[:-1] != own[:-1] or shape[-1] % own[-1]:
            raise UsageError(
                f"The normaliser has statistics of shape {own}{f' for {key!r}' * (key is not None)}, which do not fit "
                f"the model's observations, {model.observation_space}."
            )


def made_up_inputs(model: PPO, normalizer: VecNormalize | None, raw: Parts, n: int) -> Arrays:
    """The arguments of `ExportedPolicy` as arrays. Normalised observations are spread as those of training were."""
    rng, seen = np.random.default_rng(n), {}
    space: Any
    for key, space in deepcopy(raw).items():
        if space.dtype.kind == "f":  # the largest float stands for no bound
            low = np.where(space.low > -_NO_BOUND, space.low, -np.inf)
            high = np.where(space.high < _NO_BOUND, space.high, np.inf)
            space = spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype.type)
        space.seed(n)
        seen[key] = np.array([space.sample() for _ in range(n)], space.dtype)
        if moments := _moments(normalizer).get(key):
            frames = seen[key].size // n // np.size(moments.mean)
            drawn = [
                rng.normal(moments.mean, np.sqrt(moments.var), (n, *np.shape(moments.mean))) for _ in range(frames)
            ]
            seen[key] = np.concatenate(drawn, -1).astype(space.dtype)
    inputs: Arrays = {"obs": seen.get(None, seen)}
    if model.action_masks:
        counts = choices_of(model.action_space)
        masks = [
            (rng.random((n, count)) < 0.5) | np.eye(count, dtype=bool)[rng.integers(count, size=n)] for count in counts
        ]
        inputs["action_masks"] = np.hstack(masks)
    if is_recurrent(type(model.policy)):
        _, layers, hidden = state_shape(model.policy)
        inputs["h"], inputs["c"] = rng.uniform(-1, 1, (2, layers, n, hidden)).astype(np.float32)
        inputs["episode_start"] = rng.random(n) < 0.3
    return inputs


def predicted(model: PPO, normalizer: VecNormalize | None, inputs: Arrays) -> Arrays:
    """The outputs that an export must give, from `VecNormalize` and `predict`."""
    seen = dict(inputs["obs"]) if isinstance(inputs["obs"], dict) else {None: inputs["obs"]}
    for key in _moments(normalizer).keys() & seen.keys():
        assert normalizer is not None
        moments = _moments(normalizer)[key]
        frames = np.split(seen[key], seen[key][0].size // np.size(moments.mean), -1)
        scaled = [normalizer._normalize_obs(frame, moments) for frame in frames]
        # Whole numbers may be zero in all older frames by chance, and then they count as padding.
        is_real = np.cumsum([frame.reshape(len(frame), -1).any(1) for frame in frames], 0) > 0
        for frame, rows in zip(scaled[:-1], is_real, strict=False):
            frame[~rows] = 0
        seen[key] = np.concatenate(scaled, -1).astype(np.float32)
    observations = tuple(seen.values()) if isinstance(model.observation_space, spaces.Tuple) else seen.get(None, seen)
    state: Any = (inputs["h"], inputs["c"]) if "h" in inputs else None
    actions, state = model.predict(observations, state, inputs.get("episode_start"), True, inputs.get("action_masks"))
    if is_hybrid(model.action_space):
        actions = np.hstack([part.reshape(len(part), -1) for part in by_part(model.action_space, actions)])
    return {"action": actions} | ({} if state is None else {"next_h": state[0], "next_c": state[1]})


def require_agreement(found: list[np.ndarray], expected: Arrays) -> None:
    """One action in a hundred may differ, since rounding decides between two choices that are nearly tied."""
    for (name, wanted), got in zip(expected.items(), found, strict=True):
        if got.shape != wanted.shape:
            raise TrainingError(f"The export's {name} has shape {got.shape}, and predict's has {wanted.shape}.")
        differs = ~np.isclose(got, wanted, rtol=1e-4, atol=1e-4 * max(1, np.abs(wanted).max()))
        if differs.reshape(len(differs), -1).any(1).sum() > len(differs) // 100:
            gap = np.abs(got.astype(float) - wanted).max()
            raise TrainingError(
                f"The export's {name} differs from predict's by up to {gap:.3g}, so it was not written."
            )


def _moments(normalizer: VecNormalize | None) -> dict[Any, Any]:
    return observation_moments(normalizer) if normalizer is not None and normalizer.norm_obs else {}

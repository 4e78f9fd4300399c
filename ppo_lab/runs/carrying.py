"""Takes what the environment's wrappers have learnt along with a model: into its file, and its next environment."""

import pickle
import warnings
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from ppo_lab.envs.learned import Learned, as_data
from ppo_lab.envs.normalization import scale_alike, scaling_of
from ppo_lab.envs.tensor.on_device import OnDeviceVecEnv
from ppo_lab.errors import MissingNormalizer, UsageError
from ppo_lab.runs.config import read_config
from ppo_lab.runs.model_file import ModelExtras, PathOrFile, decoded, encoded, read_checkpoint_member, shows_normalizing


@dataclass
class Carried:
    """The state that a model was loaded with, or that its environment had when it was last asked."""

    learned: Learned = field(default_factory=Learned)
    scaling: list[list[float]] | None = None
    """From `scaling_of`: empty if it learnt from raw observations, and None if its file does not say."""
    lacks_normalizer: bool = False
    """Whether it learnt from normalised observations, and its file is one without the statistics."""

    @classmethod
    def of_file(cls, path: PathOrFile, extras: ModelExtras) -> Self:
        """An older file's normaliser is in its run's folder, or in the checkpoint that it is part of."""
        learned, checkpoint = Learned(**decoded(extras.state.get("learned", {}))), read_checkpoint_member(path) or {}
        if checkpoint.get("normalizer") is not None:  # after an error, these are from before the last rollout
            saved = {"settings": checkpoint["normalizer_settings"], "statistics": checkpoint["normalizer"]}
            learned = replace(learned, normalizer=(learned.normalizer or {}) | saved)
        elif "learned" not in extras.state and (file := _normalizer_beside(path)) is not None:
            learned = Learned(as_data(pickle.loads(file.read_bytes())))
        scaling = extras.settings.get("scaling")
        is_normalized = shows_normalizing(path) if scaling is None else bool(scaling)
        return cls(learned, scaling, is_normalized and learned.normalizer is None)

    def follow(self, env: VecEnv) -> None:
        self.learned, self.scaling = Learned.of(env, self.learned), scaling_of(unwrap_vec_normalize(env))
        self.lacks_normalizer = False

    def remember(self, env: VecEnv) -> None:
        """Call this after training. Users close their workers, and then save the model."""
        if not isinstance(env.unwrapped, (DummyVecEnv, OnDeviceVecEnv)):
            self.follow(env)

    def stored(self) -> dict[str, Any]:
        return encoded(asdict(self.learned))

    def may_have_had(self, normalizer: VecNormalize | None) -> bool:
        """For a model that `lacks_normalizer`. SB3's files do not say whether theirs scaled the observations."""
        return normalizer is not None and (self.scaling is None or normalizer.norm_obs)

    def given_to(self, env: VecEnv) -> VecEnv:
        """This environment with the saved state, and under `VecNormalize` if the model's was."""
        if self.lacks_normalizer and not self.may_have_had(unwrap_vec_normalize(env)):
            raise UsageError(
                "This model learnt under VecNormalize, and its file does not hold the statistics. Pass "
                "env=VecNormalize.load(its saved normaliser, env). Anything but a VecEnv goes through make_env first."
            )
        return self.learned.restored_in(env)

    def warn_of_other_inputs(self, env: VecEnv | None, has_trained: bool) -> None:
        """Warn if the loaded policy would see its observations scaled otherwise than in training."""
        found = [] if env is None else scaling_of(unwrap_vec_normalize(env))
        is_blank = bool(found) and np.allclose(found, [0, 1])
        needs_more = self.learned.scales_observations or (
            env is None and (self.lacks_normalizer or self.learned.shaping)
        )
        if needs_more and not found:
            message = "normalised observations, and acts wrongly on raw ones. Pass env= to load, or use ppo-lab export."
        elif (self.scaling and not scale_alike(self.scaling, found)) or (self.lacks_normalizer and is_blank):
            message = "normalised observations, with other statistics than this VecNormalize has."
        elif self.scaling == [] and found and has_trained:
            message = "raw observations, and this VecNormalize scales them."
        else:
            return
        warnings.warn(f"This model was trained on {message}", MissingNormalizer, stacklevel=3)


def _normalizer_beside(path: PathOrFile) -> Path | None:
    with suppress(TypeError, UsageError, OSError):  # it is an open file, or not in a run's folder
        model = Path(path)  # type: ignore[arg-type]
        file = model.with_name(f"{model.stem.removesuffix('model')}vecnormalize.pkl")
        if model.stem.endswith("model") and file.is_file() and read_config(file.parent)["settings"].get("normalize"):
            return file
    return None

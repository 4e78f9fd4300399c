"""The two loops that can run a model's stages, ours and SB3's, and the choice between them."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from ppo_lab.training.iteration import OwnLoop
from ppo_lab.training.rollout.buffer import Buffer
from ppo_lab.training.sb3_loop import Sb3Loop, require_plain_settings, require_unpatched_rollout, why_sb3_loop
from ppo_lab.training.trainer import Trainer


class Loop(Protocol):
    """The bodies of the model's `collect_rollouts` and `train`, and what goes with them."""

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, buffer: RolloutBuffer, n_steps: int) -> bool:
        """Fill the buffer with one rollout, its values and its advantages. False if the callback stopped training."""

    def train(self) -> None:
        """Update the networks on the rollout in the buffer, and log the update's statistics."""

    def prepare(self) -> None:
        """Raise now for anything that would keep training from starting."""

    def select_engines(self) -> None:
        """Choose the engines again, if the policy or a setting has changed."""

    def engine_notes(self) -> dict[str, dict[str, str]]:
        """The entries of a run's config.json that say which engine ran each stage, and why not a faster one."""

    def announce(self, say: Callable[[str], None] | None) -> None:
        """Say once which engines run. Without `say`, it is logged."""


def select_loop(trainer: Trainer, inherited: Any, bases: tuple[type, ...], buffer: RolloutBuffer | None = None) -> Loop:
    """Ours, unless the user has changed SB3's. Raises if SB3's loop is needed and cannot serve the settings.

    `inherited` has the model's methods from before we overrode them, and `bases` are the classes that define those.
    `buffer` is the one about to be filled, if that may not be the model's.
    """
    if (reason := why_sb3_loop(trainer.model, bases)) is not None:
        require_plain_settings(trainer.model, trainer.variant, trainer.translation, reason)
    elif buffer is None or isinstance(buffer, Buffer):
        return OwnLoop(trainer, partial(require_unpatched_rollout, trainer.model, bases))
    return Sb3Loop(trainer, inherited, reason or "")

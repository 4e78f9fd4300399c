"""Where our loop meets SB3's: falling back to SB3's loop, and warning of changes to it that ours does not follow."""

import inspect
import logging
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import sb3_contrib
import stable_baselines3
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from ppo_lab.distributed import ranks
from ppo_lab.engines.table import STAGES
from ppo_lab.errors import UsageError
from ppo_lab.policy.building import is_maskable, is_recurrent
from ppo_lab.policy.spaces import SpaceTranslation
from ppo_lab.training.model import Model
from ppo_lab.training.rollout.buffer import Buffer, replaced_method
from ppo_lab.training.rollout.finite import FiniteCheck
from ppo_lab.training.rollout.state import Episodes
from ppo_lab.training.trainer import Trainer
from ppo_lab.variant.combined import CombinedVariant

log = logging.getLogger("ppo_lab")
# The minor versions of SB3 against which our loop is tested.
TESTED_VERSIONS = ("2.9",)
_SB3_FOLDER = Path(stable_baselines3.__file__).parent


class Sb3Loop:
    """The `Loop` that runs SB3's own `collect_rollouts` and `train`, with our checks for NaN and our episode log.

    It serves a rollout buffer of the user's. Our loop bypasses the buffer's `add` and `get`, so it would ignore what
    the user has changed in them. With a maskable policy, it runs sb3-contrib's loop.
    """

    replaced_methods: tuple[str, ...] = ("learn",)

    def __init__(self, trainer: Trainer, inherited: Any, reason: str) -> None:
        self._trainer, self._inherited, self._reason = trainer, inherited, reason

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, buffer: RolloutBuffer, n_steps: int) -> bool:
        model, divergence = self._trainer.model, self._trainer.divergence
        proxy = CallbackProxy(callback, divergence.new_finite_check(model, env), self._trainer.collection.episodes)
        with divergence.guarding_rollout(model):
            if is_maskable(type(model.policy)):
                collect: Any = sb3_contrib.MaskablePPO.collect_rollouts
                return collect(model, env, proxy, buffer, n_steps, model.action_masks)
            return self._inherited.collect_rollouts(env, proxy, buffer, n_steps)

    def train(self) -> None:
        model = self._trainer.model
        with self._trainer.divergence.guarding_update(model, self._trainer.weights()):
            if is_maskable(type(model.policy)):
                sb3_contrib.MaskablePPO.train(model)  # type: ignore[arg-type]
            else:
                self._inherited.train()

    def prepare(self) -> None:
        """SB3's loop needs no preparation."""

    def select_engines(self) -> None:
        """SB3's loop is plain torch, and has no engines to choose."""

    def engine_notes(self) -> dict[str, dict[str, str]]:
        return {"engines": dict.fromkeys(STAGES, "eager"), "engine_reasons": dict.fromkeys(STAGES, self._reason)}

    def announce(self, say: Callable[[str], None] | None) -> None:
        self._trainer.say_once(say or log.warning, f"{self._reason}, with the eager engine.")


class CallbackProxy:
    """Wraps the user's callback on SB3's loop, to check and record each step as `HostCollector` does on ours."""

    def __init__(self, callback: BaseCallback, check: FiniteCheck, episodes: Episodes | None) -> None:
        self._callback = callback
        self._check = check
        self._episodes = episodes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callback, name)

    def update_locals(self, seen: dict[str, Any]) -> None:
        self._seen = seen
        self._callback.update_locals(seen | {"callback": self._callback})

    def on_step(self) -> bool:
        go_on, seen = self._callback.on_step(), self._seen
        self._check.step(seen["new_obs"], seen["rewards"], seen["self"].num_timesteps)
        if self._episodes is not None:
            self._episodes.observe(seen["self"].num_timesteps, seen["rewards"], seen["dones"], seen["infos"], None)
        return go_on


def why_sb3_loop(buffer: RolloutBuffer) -> str | None:
    """The reason why this buffer needs SB3's own loop, or None if ours can fill it."""
    if method := replaced_method(buffer):
        return f"A rollout buffer whose {method} was replaced runs on SB3's own loop"
    if not isinstance(buffer, Buffer):
        return f"The custom rollout_buffer_class {type(buffer).__name__} runs on SB3's own loop"
    return None


def require_plain_settings(model: Model, variant: CombinedVariant, translation: SpaceTranslation, reason: str) -> None:
    """Raise if the model asks for anything that SB3's loop would ignore."""
    asked = {
        f"variant={variant.name!r}": not variant.is_plain_ppo,
        f"engine={model.engine!r}": model.engine not in ("auto", "eager"),
        "a schedule for ent_coef": callable(model.ent_coef),
        "max_mult": model.max_mult != 1,
        "micro_batch_size": model.micro_batch_size is not None,
        "precision": model.precision != "fp32",
        "data-parallel training": ranks().size > 1,
        "an LSTM": is_recurrent(type(model.policy)),
        "action masks with this policy": model.action_masks and not is_maskable(type(model.policy)),
        "a space that SB3 misreads": translation.needed,
    }
    if features := [name for name, wanted in asked.items() if wanted]:
        raise UsageError(f"{reason}, which cannot serve {', '.join(features)}.")


@cache
def warn_of_untested_version(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in TESTED_VERSIONS:
        warnings.warn(
            f"PPO Lab has been tested with Stable-Baselines3 {' and '.join(TESTED_VERSIONS)}, and this is {version}. "
            "It runs a loop of its own, which does not follow later changes to SB3's.",
            stacklevel=3,
        )


def warn_of_skipped_methods(bases: Sequence[type], names: Collection[str]) -> None:
    """Warn if the user has changed one of these methods in a place where the change has no effect.

    `ppo_lab.PPO` overrides them without calling `super()`. So a patch on SB3's own class never runs, and neither does
    the method of another of the `bases`, which come after ours.
    """
    for kind in bases:
        for name in [name for name in names if name in vars(kind)]:
            method = vars(kind)[name]
            if not inspect.isfunction(method) or not Path(method.__code__.co_filename).is_relative_to(_SB3_FOLDER):
                warnings.warn(
                    f"{kind.__name__}.{name} was patched or overridden, and does not run: ppo_lab.PPO has a {name} of "
                    f"its own. Override {name} in a subclass of ppo_lab.PPO instead.",
                    stacklevel=3,
                )

"""SB3's own loop, which takes over when the user has changed something that only it would call."""

import logging
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from sb3_contrib.common.maskable import buffers as maskable_buffers
from sb3_contrib.common.recurrent import buffers as recurrent_buffers
from sb3_contrib.ppo_mask.ppo_mask import MaskablePPO
from sb3_contrib.ppo_recurrent.ppo_recurrent import RecurrentPPO
from stable_baselines3.common import buffers
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from ppo_lab.distributed import ranks
from ppo_lab.engines.table import STAGES
from ppo_lab.envs.gaps import gaps_of
from ppo_lab.errors import UsageError
from ppo_lab.policy.building import is_maskable, is_recurrent
from ppo_lab.policy.spaces import SpaceTranslation
from ppo_lab.training.model import Model
from ppo_lab.training.rollout.buffer import Buffer, replaced_method
from ppo_lab.training.rollout.buffer_choice import replace_buffer
from ppo_lab.training.rollout.finite import FiniteCheck
from ppo_lab.training.rollout.state import Episodes
from ppo_lab.training.trainer import Trainer
from ppo_lab.users_code import is_library_class, patched_method
from ppo_lab.utils.patches import callees_in
from ppo_lab.utils.trees import to_numpy, tree_map
from ppo_lab.variant.combined import CombinedVariant

log = logging.getLogger("ppo_lab")
# The minor versions of SB3 against which our loop is tested.
TESTED_VERSIONS = ("2.9",)
_OF_THE_MODEL = ("learn", "collect_rollouts", "train")
_OF_THE_BUFFER = ("add", "get", "_get_samples", "compute_returns_and_advantage", "swap_and_flatten", "to_torch")
_BUFFERS = buffers.BaseBuffer, buffers.RolloutBuffer, buffers.DictRolloutBuffer
_MASKABLE_BUFFERS = maskable_buffers.MaskableRolloutBuffer, maskable_buffers.MaskableDictRolloutBuffer
_RECURRENT_BUFFERS = recurrent_buffers.RecurrentRolloutBuffer, recurrent_buffers.RecurrentDictRolloutBuffer


class Sb3Loop:
    """The `Loop` that runs SB3's own `collect_rollouts` and `train`, with our checks for NaN and our episode log.

    It serves a rollout buffer of the user's, whose `add` and `get` our loop would bypass, and a patch on anything else
    that only SB3's loop calls. With a maskable policy, it runs sb3-contrib's loop.
    """

    def __init__(self, trainer: Trainer, inherited: Any, reason: str) -> None:
        self._trainer, self._inherited, self._reason = trainer, inherited, reason

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, buffer: RolloutBuffer, n_steps: int) -> bool:
        model, divergence = self._trainer.model, self._trainer.divergence
        self.announce(None)
        if buffer is model.rollout_buffer:
            buffer = self._sb3s_buffer()
        proxy = CallbackProxy(callback, divergence.new_finite_check(model, env), self._trainer.collection.episodes)
        with divergence.guarding_rollout(model):
            if is_maskable(type(model.policy)):
                collect: Any = MaskablePPO.collect_rollouts
                return collect(model, env, proxy, buffer, n_steps, model.action_masks)
            return self._inherited.collect_rollouts(env, proxy, buffer, n_steps)

    def train(self) -> None:
        model = self._trainer.model
        self.announce(None)
        self._sb3s_buffer()
        with self._trainer.divergence.guarding_update(model, self._trainer.weights()):
            if is_maskable(type(model.policy)):
                MaskablePPO.train(model)  # type: ignore[arg-type]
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

    def _sb3s_buffer(self) -> RolloutBuffer:
        """Put SB3's buffer in the place of ours, with any finished rollout. One whose own methods are patched stays."""
        model, ours = self._trainer.model, self._trainer.model.rollout_buffer
        if isinstance(ours, Buffer) and vars(ours).keys().isdisjoint(_OF_THE_BUFFER):
            theirs = replace_buffer(model, model.rollout_buffer_class)
            if ours.full:
                for name in vars(theirs).keys() & {"observations", *ours.fields}:
                    setattr(theirs, name, to_numpy(tree_map(torch.as_tensor, getattr(ours, name))))
                theirs.pos, theirs.full = ours.pos, True
        return model.rollout_buffer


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
        if (gaps := gaps_of(seen["env"])) is not None and not gaps.stepped.all():
            raise UsageError(
                "SB3's own loop would train on this step, in which some environments or agents did not act."
            )
        self._check.step(seen["new_obs"], seen["rewards"], seen["self"].num_timesteps)
        if self._episodes is not None:
            self._episodes.observe(seen["self"].num_timesteps, seen["rewards"], seen["dones"], seen["infos"], None)
        return go_on


def why_sb3_loop(model: Model, bases: tuple[type, ...]) -> str | None:
    """Why this model needs SB3's own loop, or None if ours does the same. `bases` are its classes after our `PPO`."""
    buffer = model.rollout_buffer
    if method := replaced_method(buffer):
        return f"A rollout buffer whose {method} was replaced runs on SB3's own loop"
    if name := _replaced(model, bases, (*_OF_THE_MODEL, *_OF_THE_BUFFER)):
        return f"{name} was replaced, so training runs on SB3's own loop"
    if not isinstance(buffer, Buffer):
        return f"The custom rollout_buffer_class {type(buffer).__name__} runs on SB3's own loop"
    return None


def require_unpatched_rollout(model: Model, bases: tuple[type, ...]) -> None:
    """Call this after a rollout on our loop. Raises if SB3's would have run a patch that was made meanwhile."""
    if name := _replaced(model, bases, ("collect_rollouts", "add")) or patched_method(model.rollout_buffer, ["add"]):
        raise UsageError(
            f"{name} was replaced in mid-rollout, too late to run. Do it before learn, or in on_rollout_end."
        )


def _replaced(model: Model, bases: tuple[type, ...], methods: tuple[str, ...]) -> str | None:
    """A patch on these methods of the model's or the buffer's classes, or on anything that they call."""
    if is_maskable(type(model.policy)):  # sb3-contrib's classes have all three methods of their own
        bases = (MaskablePPO, *_users(bases), *_MASKABLE_BUFFERS)
    elif is_recurrent(type(model.policy)):
        bases = (RecurrentPPO, *_users(bases), *_RECURRENT_BUFFERS)
    return callees_in((*bases, *_BUFFERS), methods).replaced()


def needs_sb3s_learn(model: Model, bases: tuple[type, ...], records: bool) -> bool:
    """Whether the user has changed the `learn` of one of these classes. Raises if that one cannot run.

    `records` says whether a run folder was asked for.
    """
    is_masked = is_maskable(type(model.policy))
    kinds = (MaskablePPO, *_users(bases)) if is_masked else bases
    if is_masked and (name := callees_in(_users(bases), _OF_THE_MODEL).replaced()):
        raise UsageError(f"{name} comes after ppo_lab.PPO among the model's classes, and cannot run with action masks.")
    if (name := callees_in(kinds, ("learn",)).replaced()) and (records or is_masked):
        wanted = "run_dir" if records else "action masks"
        raise UsageError(f"{name} was replaced, which cannot serve {wanted}. Override learn in a subclass instead.")
    return bool(name)


def _users(kinds: tuple[type, ...]) -> tuple[type, ...]:
    return tuple(kind for kind in kinds if kind is not object and not is_library_class(kind))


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

"""Building a model: SB3's policy, our buffer, the variant and the engines."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO as SB3PPO
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from ppo_lab.core.batch import Coefficients
from ppo_lab.core.catalog import VariantSpec
from ppo_lab.core.engine import Job
from ppo_lab.core.errors import UsageError
from ppo_lab.core.inspection import patched_method
from ppo_lab.core.networks import Networks
from ppo_lab.core.ranks import ranks
from ppo_lab.core.recipe import Recipe
from ppo_lab.core.settings import OWN_SETTINGS, as_number, check_settings, max_rows
from ppo_lab.core.spaces import Translation, translate
from ppo_lab.engines.choice import STAGES, Engines, Request
from ppo_lab.engines.device import device_for_engine, prefers_cpu
from ppo_lab.engines.eager import TorchStepper
from ppo_lab.envs.adapt import adapt_env
from ppo_lab.envs.tensor.vec_env import TensorVecEnv
from ppo_lab.rollout.buffer import Buffer, DictBuffer
from ppo_lab.rollout.resident import Resident
from ppo_lab.rollout.room import require_room
from ppo_lab.update.optimizers import Optimizers
from ppo_lab.update.updater import Updater, UpdateSettings

_BUFFER_METHODS = ("add", "get", "reset", "compute_returns_and_advantage", "_get_samples", "to_torch")
log = logging.getLogger("ppo_lab")


class Wiring(SB3PPO):
    variant: VariantSpec
    variant_kwargs: dict[str, Any] | None
    engine: str
    batch_values: bool
    max_mult: float
    tail: str
    micro_batch_size: int | None
    precision: str

    _asked_device: torch.device | str
    _recipe: Recipe
    _recipe_for: tuple[Any, Any]
    _optimizers: Optimizers
    _team: Engines | None = None
    _resident: Resident | None = None
    _translated: Translation | None = None
    _device_note = ""
    _announced = False
    _gradient_steps = 0
    # What a copy makes afresh, since it holds addresses, closures or open files.
    _TRANSIENT: tuple[str, ...] = ("_team", "_resident", "_translated", "_announced")

    @property
    def engines(self) -> dict[str, str]:
        """The engine that runs each of "act", "values" and "update"."""
        if self._on_sb3s_loop():
            return dict.fromkeys(STAGES, "eager")
        team = self._engines()
        team.follow_changes()
        return team.names

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        translation = self._translation()
        actions, state = super().predict(translation.to_policy(observation), state, episode_start, deterministic)
        return translation.to_env(actions), state

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._TRANSIENT}

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return SB3PPO._wrap_env(adapt_env(env), verbose, monitor_wrapper)

    def _choose_variant(self) -> None:
        self._recipe = Recipe(self.variant, self.variant_kwargs)
        self._recipe_for = (self.variant, dict(self.variant_kwargs or {}))

    def _variant_was_changed(self) -> bool:
        (variant, options), now = self._recipe_for, self.variant_kwargs or {}
        return variant != self.variant or options.keys() != now.keys() or any(now[k] is not options[k] for k in now)

    def _setup_model(self) -> None:
        self._check_own_settings()
        if self._variant_was_changed():
            self._choose_variant()  # `load` sets attributes between the constructor and this call
        device = device_for_engine(self.engine, self._asked_device)
        base = None if self.env is None else self.env.unwrapped
        if device is None and isinstance(base, TensorVecEnv):
            device = base.device
        self.device = device or torch.device("cpu")
        if str(self._asked_device).startswith("cuda") and self.device.type == "cpu":
            self._device_note = "; CUDA was asked for, and torch finds none"
        self._require_memory()
        self._team = self._resident = self._translated = None
        self._build_on_translated_spaces()
        if device is None:
            self._place_on_faster_device()
        self._recipe.setup(self.policy)
        self._optimizers = Optimizers(self.policy, self._recipe.stock.parameters, self._recipe.held_after_setup)
        self._on_sb3s_loop()

    def _build_on_translated_spaces(self) -> None:
        own, translation = (self.observation_space, self.action_space), self._translation()
        if isinstance(own[0], spaces.Tuple) and self.policy_class in (ActorCriticPolicy, ActorCriticCnnPolicy):
            self.policy_class = MultiInputActorCriticPolicy
        plain: Any = translation.observation_space, translation.action_space
        self.observation_space, self.action_space = plain
        try:
            super()._setup_model()
        finally:
            self.observation_space, self.action_space = own
        # `rollout_buffer_class` stays SB3's, since it is saved and plain SB3 must be able to load it.
        kind = {RolloutBuffer: Buffer, DictRolloutBuffer: DictBuffer}.get(type(self.rollout_buffer))
        if kind is not None and not patched_method(self.rollout_buffer, _BUFFER_METHODS):
            settings: Any = {"gamma": self.gamma, "gae_lambda": self.gae_lambda, "n_envs": self.n_envs}
            self.rollout_buffer = kind(self.n_steps, plain[0], plain[1], self.device, **settings)

    def _require_memory(self) -> None:
        """Refuse a rollout that cannot fit, before any of it is allocated."""
        base = None if self.env is None else self.env.unwrapped
        if base is not None:  # a model that only predicts fills no rollout
            rows, plain = max_rows(self.n_steps, self.max_mult), self._translation()
            device = self.device if isinstance(base, TensorVecEnv) else torch.device("cpu")
            require_room(rows, self.n_envs, plain.observation_space, plain.action_space, device)

    def _place_on_faster_device(self) -> None:
        if prefers_cpu(self.policy, self.batch_size, self.precision):
            self._device_note = "; so small an MLP trains faster here than on the GPU"
            return
        self.device = self.rollout_buffer.device = torch.device("cuda")
        self.policy.to(self.device)
        if self.seed is not None:  # as SB3's seeding does on CUDA
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False

    def _maybe_recommend_cpu(self, mlp_class_name: str = "ActorCriticPolicy") -> None:
        if self.engine == "eager":
            super()._maybe_recommend_cpu(mlp_class_name)

    def _check_own_settings(self) -> None:
        check_settings({name: getattr(self, name) for name in OWN_SETTINGS})

    def _translation(self) -> Translation:
        if self._translated is None:
            self._translated = translate(self.observation_space, self.action_space)
        return self._translated

    def _on_sb3s_loop(self) -> bool:
        """Whether the buffer is a user's, which only SB3's own loop can be trusted to serve."""
        if isinstance(self.rollout_buffer, Buffer):
            if not patched_method(self.rollout_buffer, _BUFFER_METHODS):
                return False
            self.rollout_buffer.estimate = None
        asked = {
            f"variant={self._recipe.name!r}": not self._recipe.is_plain_ppo,
            f"engine={self.engine!r}": self.engine not in ("auto", "eager"),
            "max_mult": self.max_mult != 1,
            "micro_batch_size": self.micro_batch_size is not None,
            "precision": self.precision != "fp32",
            "data-parallel training": ranks().size > 1,
            "a space that SB3 misreads": self._translation().needed,
        }
        if features := [name for name, wanted in asked.items() if wanted]:
            raise UsageError(f"{self._buffer_note()}, which cannot serve {', '.join(features)}.")
        return True

    def _buffer_note(self) -> str:
        if method := patched_method(self.rollout_buffer, _BUFFER_METHODS):
            return f"A rollout buffer whose {method} was replaced runs on SB3's own loop"
        return f"The custom rollout_buffer_class {type(self.rollout_buffer).__name__} runs on SB3's own loop"

    def _announce(self, say: Callable[[str], None] | None) -> None:
        """Say which engines run, once. With nothing to say it through, log it if one of them is a slower one."""
        if not self._on_sb3s_loop():
            self._engines().announce(say)
        elif not self._announced:
            self._announced = True
            (say or log.warning)(f"{self._buffer_note()}, with the eager engine.")

    def _engines(self) -> Engines:
        if self._team is None:
            model = weakref.proxy(self)  # no cycle, so a dropped model frees its device memory at once
            self._team = Engines(self._recipe, lambda: model._request(), lambda nets: model._stand_in_jobs(nets))
        return self._team

    def _request(self) -> Request:
        self._check_own_settings()
        rows, buffer = max_rows(self.n_steps, self.max_mult), self.rollout_buffer
        size = buffer.stored_bytes(rows) if isinstance(buffer, Buffer) else 0
        settings = (self.engine, bool(self.batch_values), self.micro_batch_size, self.precision)
        return Request(self.policy, *settings, self.n_envs, rows, size, self._device_note)

    def _resident_rollout(self, rows: int) -> Resident | None:
        team = self._engines()
        if not team.wants_resident_rollout:
            self._resident = None
        elif self._resident is None or self._resident.capacity != rows * self.n_envs:
            self._resident = Resident(team.networks.device, rows * self.n_envs)
        return self._resident

    def _updater(self, networks: Networks, clip_range: float, clip_range_vf: float | None) -> Updater:
        progress, normalize = max(0.0, self._current_progress_remaining), float(bool(self.normalize_advantage))
        given = (clip_range, clip_range_vf, self.ent_coef, self.vf_coef, progress, normalize)
        floats: Any = [None if value is None else float(as_number(value)) for value in given]
        limits = as_number(self.max_grad_norm), as_number(self.target_kl)
        settings = UpdateSettings(self.n_epochs, self.batch_size, *limits, Coefficients(*floats))

        def reached_by_value_loss_alone(job: Job) -> set[torch.Tensor]:
            return TorchStepper(job, networks, self._recipe, self.micro_batch_size).reached_by_value_loss_alone()

        return Updater(self._recipe, self._optimizers, networks, settings, reached_by_value_loss_alone)

    def _stand_in_jobs(self, networks: Networks) -> list[Job]:
        """Any clip range serves here, so the user's schedules are called only when SB3 would call them."""
        updater = self._updater(networks, 0.2, None if self.clip_range_vf is None else 0.2)
        return updater.stand_in_jobs(self.n_steps * self.n_envs)

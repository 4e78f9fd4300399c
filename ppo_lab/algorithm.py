"""The class, and its five stages: collect, values, advantages, update, log."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv

from ppo_lab.core.catalog import VariantSpec
from ppo_lab.core.errors import Diverged, UsageError, unknown
from ppo_lab.core.inspection import arguments_of
from ppo_lab.core.phase import MAIN
from ppo_lab.core.ranks import ranks
from ppo_lab.core.settings import SCHEDULES, as_number, check_settings
from ppo_lab.engines.device import device_for_engine
from ppo_lab.envs.registry import find_spec
from ppo_lab.model.compatibility import warn_of_skipped_methods, warn_of_untested_version
from ppo_lab.model.recording import Keeping, RunDir
from ppo_lab.model.resuming import Resuming
from ppo_lab.rollout.buffer import Buffer, FollowedSamples
from ppo_lab.rollout.collection import Collection
from ppo_lab.rollout.locals import Locals
from ppo_lab.rollout.onlooker import Onlooker
from ppo_lab.update.loop import PhaseRun
from ppo_lab.update.updater import scalars

Self = TypeVar("Self", bound="PPO")
# An array or a tensor given for one of these is kept, since a callback may change it in place.
_READ_EACH_UPDATE = ("gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm", "target_kl")
_TRIAL_ROWS = 32


class PPO(Resuming):
    """Stable-Baselines3's PPO on a faster loop. It takes all of SB3's arguments, and these keywords.

    :param variant: a name, the path of a .py file, or a `Variant` class; "spo+ppo_split_optim" combines two
    :param variant_kwargs: the variant's own options
    :param engine: "auto" takes the fastest that fits, stage by stage; a named engine runs every stage, or raises
    :param batch_values: run the critic once, in chunks, after collection
    :param max_mult: room to finish running episodes, as a multiple of `n_steps`; 1 is off
    :param tail: what becomes of the rows past `n_steps`: "train", "drop" or "pause"
    :param micro_batch_size: accumulate each minibatch's gradient in pieces, to cap memory
    :param precision: "bf16" runs the networks under autocast
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        variant: VariantSpec = "ppo",
        variant_kwargs: dict[str, Any] | None = None,
        engine: str = "auto",
        batch_values: bool = True,
        max_mult: float = 1,
        tail: str = "train",
        micro_batch_size: int | None = None,
        precision: str = "fp32",
    ) -> None:
        given = arguments_of(PPO.__init__, locals())
        del given["self"]
        check_settings(given)
        warn_of_untested_version(stable_baselines3.__version__)
        given |= {name: as_number(value) for name, value in given.items() if name not in _READ_EACH_UPDATE}
        given |= {name: float(given[name]) for name in SCHEDULES if isinstance(given[name], np.generic)}
        for name in PPO.__init__.__kwdefaults__ or ():
            setattr(self, name, given.pop(name))
        if isinstance(policy, str) and policy not in self.policy_aliases:
            raise unknown("policy", policy, self.policy_aliases)
        if isinstance(env, str):
            find_spec(env)
        ranks()  # under torchrun, this picks the GPU
        self._asked_device = device
        self._choose_variant()
        if defaults := self._recipe.decider("policy_defaults").policy_defaults():
            given["policy_kwargs"] = defaults | (policy_kwargs or {})
        given["device"] = device_for_engine(engine, device) or device
        super().__init__(**given)
        if isinstance(env, str) and self.env is not None:
            vars(self.env.unwrapped)["made_with"] = {"env": env}
        if _init_setup_model:
            self._check_ready()

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "PPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        run_dir: RunDir = None,
        checkpoint_seconds: float | None = 300,
        checkpoint_steps: int | None = None,
        eval_episodes: int = 10,
        eval_every: int | None = None,
        eval_env: GymEnv | None = None,
    ) -> Self:
        """As SB3's, and:

        :param run_dir: a new folder for this run's settings, curves, episodes and model. The rest applies to it
        :param checkpoint_seconds: the time between checkpoints; with `checkpoint_steps` None too, there are none
        :param checkpoint_steps: the steps between checkpoints
        :param eval_episodes: the episodes of an evaluation, which ends the run; 0 for none
        :param eval_every: also evaluate after this many steps, and keep the best model
        :param eval_env: where to evaluate, if another environment like the training one cannot be made
        """
        keeping = Keeping(checkpoint_seconds, checkpoint_steps, eval_episodes, eval_every, log_interval, tb_log_name)
        if self.env is None:
            raise UsageError("The model has no environment. Pass one to load, or call set_env.")
        self._check_ready()
        replaced = ["learn"] if self._on_sb3s_loop() else ["learn", "collect_rollouts", "train"]
        warn_of_skipped_methods(self, PPO, replaced)
        self._announce(print if self.verbose >= 1 else None)
        run, given_callback = self._folder_for(run_dir, reset_num_timesteps, keeping, eval_env), callback
        self._start_together()
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        iteration = 0
        with self._recording(run, keeping, eval_env, given_callback):
            callback.on_training_start(Locals(locals()), globals())
            while self.num_timesteps < total_timesteps:
                start = self.num_timesteps
                go_on = self.collect_rollouts(self.env, callback, self.rollout_buffer, n_rollout_steps=self.n_steps)
                if not self._join_rollouts(go_on, start):
                    break
                iteration += 1
                self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                logged = log_interval is not None and iteration % log_interval == 0
                if logged:
                    self.dump_logs(iteration)
                self.train()
                self._end_iteration(logged)
            callback.on_training_end()
        return self

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """The first three stages. False if the callback stopped training."""
        if self._on_sb3s_loop() or not isinstance(rollout_buffer, Buffer):
            onlooker: Any = Onlooker(
                callback, self._new_finite_check(env), None if self._run is None else self._observe_step
            )
            with self._guarding_rollout():
                return super().collect_rollouts(env, onlooker, rollout_buffer, n_rollout_steps)
        assert self._last_obs is not None, "Call learn, which resets the environment."
        self._check_own_settings()
        team = self._engines()
        self.policy.set_training_mode(False)
        rule = self._open(env, rollout_buffer, n_rollout_steps, self._last_obs)
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        team.start_rollout()
        rollout_buffer.resident, rollout_buffer.estimate = self._resident_rollout(rule.max_rows), team.advantages
        collector_for = self._collector_for(env, rollout_buffer, self._new_finite_check(env))
        rollout = Collection(self, env, callback, rollout_buffer, team, rule, collector_for)
        with team.running(), self._guarding_rollout():
            with self._timed("collect"):
                if not rollout.collect():
                    return False
            with self._timed("values"):
                rollout.compute_values()
                rollout.compute_advantages()
        rollout.end()
        for tag, value in rollout.summary().items():
            self.logger.record(tag, value)
        return True

    def train(self) -> None:
        """The update, and its log."""
        self._require_variant()
        if self._on_sb3s_loop():
            with self._guarding_weights():
                return super().train()
        buffer, team, progress = self.rollout_buffer, self._engines(), self._current_progress_remaining
        assert isinstance(buffer, Buffer)
        with self._timed("update"):
            team.follow_changes()
            team.repeat_trials(lambda: buffer.some_observations(_TRIAL_ROWS))
            team.announce()
            team.networks.set_training_mode(True)
            self._update_learning_rate(self.policy.optimizer)
            clip_range = self.clip_range(progress)  # type: ignore[operator]
            clip_range_vf = None if self.clip_range_vf is None else self.clip_range_vf(progress)  # type: ignore[operator]
            resident = self._resident_rollout(buffer.max_rows)
            if (samples := self._share_out(buffer.samples(resident))) is None:
                return
            may_be_edited = team.update_runs_users_code(self._all_optimizers())
            current = FollowedSamples(buffer, resident, samples) if may_be_edited else lambda: samples
            rate = self.policy.optimizer.param_groups[0]["lr"]
            with team.running(), self._guarding_weights():
                runs = self._updater(team.networks, clip_range, clip_range_vf).run(current, team)
                logged = scalars(runs)
                if not math.isfinite(logged.get("loss", 0.0)):
                    raise Diverged(f"The loss is {logged['loss']}")
            self._share_state()
        logged |= {"clip_range": clip_range, "explained_variance": buffer.explained_variance()}
        for run in runs:
            if run.phase.name == MAIN and run.phase.learning_rate != rate:  # the variant has set its own
                logged["learning_rate"] = run.phase.learning_rate
        self._log_update(runs, logged | ({} if clip_range_vf is None else {"clip_range_vf": clip_range_vf}))

    def _log_update(self, runs: list[PhaseRun], logged: dict[str, float]) -> None:
        if hasattr(self.policy, "log_std"):
            logged["std"] = self.policy.log_std.detach().exp().mean().item()
        for name, value in logged.items():
            self.logger.record(f"train/{name}", value)
        self._gradient_steps += sum(run.gradient_steps for run in runs)
        self._n_updates += len(runs[0].epochs) if runs else 0
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for run in runs:
            if run.stopped_at_kl is not None and self.verbose >= 1:
                print(f"Early stopping in epoch {len(run.epochs) - 1}: the KL reached {run.stopped_at_kl:.3g}.")

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        super()._update_current_progress_remaining(num_timesteps, total_timesteps)
        if self.max_mult > 1:  # a long last rollout can overshoot far
            self._current_progress_remaining = max(0.0, self._current_progress_remaining)

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.logger.record(f"time/{stage}_s", perf_counter() - start)

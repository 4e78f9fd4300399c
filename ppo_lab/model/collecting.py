"""Fitting the buffer and the collector to the environments: on the host, or as tensors on the device."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from ppo_lab.envs.stepping import stepper_for
from ppo_lab.envs.tensor.stack import TensorStack, stack_for, why_not_on_device
from ppo_lab.envs.tensor.vec_env import TensorVecEnv
from ppo_lab.model.recording import Recording
from ppo_lab.rollout.buffer import Buffer, DictBuffer
from ppo_lab.rollout.collection import Collector
from ppo_lab.rollout.finite import FiniteCheck
from ppo_lab.rollout.host import HostCollector, Outside
from ppo_lab.rollout.rig import TensorRig
from ppo_lab.rollout.stopping import UntilAllDone
from ppo_lab.rollout.tensor import Episodes, TensorCollector
from ppo_lab.rollout.tensor_buffer import TensorBuffer
from ppo_lab.rollout.values import Valuer

log = logging.getLogger("ppo_lab")


class Collecting(Recording):
    _stack: TensorStack | None = None
    _told_of_numpy = False
    _TRANSIENT = (*Recording._TRANSIENT, "_stack", "_told_of_numpy")

    def _check_ready(self) -> None:
        """Raise now whatever would keep training from starting."""
        self._require_variant()
        if self._on_sb3s_loop():
            return
        if self.env is not None:
            stepper_for(self.env, self.tail == "pause")
            self._fit_buffer(self.env)
        self._engines().follow_changes()
        buffer = self.rollout_buffer
        if isinstance(buffer, TensorBuffer) and self.env is not None:
            assert self._stack is not None
            first = self._stack.example()
            self._open(self.env, buffer, self.n_steps, first)
            rig = self._rig(buffer, first)
            rig.start(first, True)
            self._engines().check_rig(rig)

    def _open(self, env: VecEnv, buffer: Buffer, n_steps: int, first: Any) -> UntilAllDone:
        skips_steps = stepper_for(env, self.tail == "pause").skips_steps
        rule = UntilAllDone(n_steps, self.max_mult, self.tail, env.num_envs, skips_steps)
        buffer.open(rule.max_rows, rule.usual_count, self._translation().to_policy(first))
        return rule

    def _collector_for(self, env: VecEnv, buffer: Buffer, check: FiniteCheck) -> Callable[[Valuer], Collector]:
        team = self._engines()
        if isinstance(buffer, TensorBuffer):
            rig = self._rig(buffer, self._last_obs)
            return lambda valuer: TensorCollector(self, rig, buffer, team, valuer, self._report_episodes, check)
        observer = None if self._run is None else self._observe_step
        outside = Outside(env, stepper_for(env, self.tail == "pause").step, self._translation(), observer, check)
        return partial(HostCollector, self, outside, buffer, team)

    def _fit_buffer(self, env: VecEnv) -> None:
        base, old, on_device = env.unwrapped, self.rollout_buffer, False
        if isinstance(base, TensorVecEnv):
            if base._follow(self.device):
                self._last_obs = None
            reason = why_not_on_device(env) or self._why_no_rig(base)
            on_device = reason is None
            if reason is not None and not self._told_of_numpy:
                self._told_of_numpy = True
                log.warning("The rollout of this tensor environment goes through the host: %s.", reason)
        self._stack = stack_for(env, self._stack) if on_device else None
        if on_device != isinstance(old, TensorBuffer):
            kind: Any = (
                TensorBuffer if on_device else DictBuffer if isinstance(old.observation_space, spaces.Dict) else Buffer
            )
            spaces_and_device = (old.observation_space, old.action_space, self.device)
            self.rollout_buffer = kind(self.n_steps, *spaces_and_device, old.gae_lambda, old.gamma, self.n_envs)

    def _why_no_rig(self, base: TensorVecEnv) -> str | None:
        if base.device.type != self.device.type:
            return f"it is on {base.device}, and the model on {self.device}"
        return "its spaces must be translated for SB3's policies" if self._translation().needed else None

    def _rig(self, buffer: TensorBuffer, first: Any) -> TensorRig:
        rig, stack, pauses = buffer.rig, self._stack, self.tail == "pause" and self.max_mult > 1
        assert stack is not None
        if rig is None or (rig.simulator, rig.limit, rig.active is not None) != (
            stack,
            stack.env.max_episode_steps,
            pauses,
        ):
            rig = buffer.rig = TensorRig(stack, buffer, first, self.policy.squash_output, pauses)
        return rig

    def _observe_step(self, *outcome: Any) -> None:
        assert self._run is not None
        self._run.episodes.observe(self.num_timesteps, *outcome)

    def _report_episodes(self, episodes: Episodes) -> None:
        assert self.ep_info_buffer is not None
        self.ep_info_buffer.extend({"r": total, "l": length} for total, length in zip(*episodes[2:], strict=True))
        if self._run is not None:
            for row in zip(*episodes, strict=True):
                self._run.episodes.write(*row)

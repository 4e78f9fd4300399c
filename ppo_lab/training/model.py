"""The model, as training sees it."""

from collections import deque
from typing import Any, Protocol

import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize


class Model(Protocol):
    """A callback may change any of these attributes at any time, so each is read when it is needed, and never kept."""

    policy: ActorCriticPolicy
    env: VecEnv | None
    rollout_buffer: RolloutBuffer
    rollout_buffer_class: Any
    observation_space: Any
    action_space: Any
    device: torch.device
    n_envs: int
    seed: int | None
    verbose: int

    # SB3's settings
    n_steps: int
    batch_size: int
    n_epochs: int
    gamma: float
    clip_range: Any
    clip_range_vf: Any
    ent_coef: Any
    vf_coef: float
    max_grad_norm: float
    normalize_advantage: bool
    target_kl: float | None
    use_sde: bool
    sde_sample_freq: int

    # Ours
    engine: str
    batch_values: bool
    max_mult: float
    tail: str
    micro_batch_size: int | None
    precision: str
    action_masks: bool

    # Where training stands
    num_timesteps: int
    ep_info_buffer: deque[Any] | None
    _last_obs: Any
    _last_episode_starts: Any
    _current_progress_remaining: float
    _n_updates: int

    # SB3's methods, which a subclass may override

    @property
    def logger(self) -> Logger: ...
    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool: ...
    def train(self) -> None: ...
    def dump_logs(self, iteration: int = 0) -> None: ...
    def get_vec_normalize_env(self) -> VecNormalize | None: ...
    def set_logger(self, logger: Logger) -> None: ...
    def set_random_seed(self, seed: int | None = None) -> None: ...
    def _update_info_buffer(self, infos: Any, dones: Any = None) -> None: ...
    def _update_learning_rate(self, optimizers: Any) -> None: ...
    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None: ...

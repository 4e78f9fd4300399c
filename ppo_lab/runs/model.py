"""The model, as saving, evaluating and resuming see it."""

from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from stable_baselines3.common.vec_env import VecEnv

from ppo_lab.training.model import Model


class WholeModel(Model, Protocol):
    """What `runs/` and the model's construction use beyond what training does."""

    policy_aliases: ClassVar[dict[str, Any]]
    policy_class: Any
    rollout_buffer_class: Any
    variant: Any
    variant_kwargs: dict[str, Any] | None
    critic_only: Sequence[str]
    policy_kwargs: dict[str, Any]
    ep_success_buffer: deque[Any] | None
    _stats_window_size: int
    _total_timesteps: int

    def learn(self, *args: Any, **kwargs: Any) -> Any: ...
    def predict(self, *args: Any, **kwargs: Any) -> Any: ...
    def save(self, *args: Any, **kwargs: Any) -> None: ...
    def get_parameters(self) -> dict[str, Any]: ...
    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv: ...

"""On SB3's own loop: looking at each step as our collector does, through the callback."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from ppo_lab.rollout.finite import FiniteCheck


class Onlooker:
    """Stands in for the user's callback, and passes everything on to it."""

    def __init__(self, callback: BaseCallback, check: FiniteCheck, observer: Callable[..., None] | None) -> None:
        self._callback = callback
        self._check = check
        self._observer = observer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callback, name)

    def update_locals(self, seen: dict[str, Any]) -> None:
        self._seen = seen
        self._callback.update_locals(seen | {"callback": self._callback})

    def on_step(self) -> bool:
        go_on, seen = self._callback.on_step(), self._seen
        self._check.step(seen["new_obs"], seen["rewards"], seen["self"].num_timesteps)
        if self._observer is not None:
            self._observer(seen["rewards"], seen["dones"], seen["infos"], None)
        return go_on

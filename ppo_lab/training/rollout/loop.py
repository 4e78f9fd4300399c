"""The loop that collects one rollout, and the rule that says when it ends."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from ppo_lab.engines.selector import EngineSelector
from ppo_lab.settings.rules import max_steps
from ppo_lab.training.model import Model
from ppo_lab.training.rollout.buffer import Buffer
from ppo_lab.training.rollout.callbacks import Locals, is_idle
from ppo_lab.training.rollout.values import bootstrap
from ppo_lab.utils.trees import Tree, quick_view

# For fewer steps than this, preparing to take them at once costs more than it saves.
_FEWEST_AT_ONCE = 7


class Collector(Protocol):
    """Steps the environments for `RolloutLoop`: `HostCollector` NumPy ones, and `DeviceCollector` tensor ones."""

    def step(self, active: np.ndarray | None) -> int:
        """Act, and step the `active` environments, or all. Returns how many took a step."""

    def locals(self) -> dict[str, Any]:
        """That step's variables for the callback, under the names that they have in SB3's loop."""

    def commit(self) -> None:
        """Finish storing the step, once the callback has seen it."""

    def run(self, steps: int, after_step: Callable[[], None]) -> None:
        """After a `commit`, take up to so many more whole steps, with as little Python as it can. It may take none.

        It counts them in `num_timesteps`. It calls `after_step` after those that may have cut an episode.
        """

    def dones(self) -> np.ndarray:
        """(n_envs,) booleans: which episodes ended at the last step."""

    def last_inputs(self) -> Tree:
        """The observations after the last step, as the critic takes them: with an LSTM, in `Inputs`."""

    def finish(self) -> None:
        """Called once after the last step, also after an error."""

    def close(self) -> None:
        """Called once the values are complete, to bring each environment's transitions into consecutive rows."""


class StoppingRule:
    """Says when a rollout ends, and which environments take the next step. This is the done-until-all rule.

    An environment is finished at the first step, from its `n_steps`-th on, that ends an episode. The rollout ends when
    all are finished, or after `max_steps` steps. With `max_mult=1` that is always after `n_steps`.
    """

    def __init__(self, n_steps: int, max_mult: float, tail: str, n_envs: int, has_gaps: bool = False) -> None:
        self.n_steps = n_steps
        self.max_steps = max_steps(n_steps, max_mult)
        self._tail = tail
        self._finished = np.zeros(n_envs, dtype=bool)
        self.active: np.ndarray | None = None
        """The environments that take the next step, or None for all."""
        fixed = (tail == "drop" or self.max_steps == n_steps) and not has_gaps
        self.usual_count = n_steps * n_envs if fixed else None
        """The number of valid samples, if every rollout has the same."""

    def stops_after(self, steps: int, dones: Callable[[], np.ndarray]) -> bool:
        """`dones` may have to wait for the device, so it is called only when the answer depends on it."""
        if steps < self.n_steps or steps == self.max_steps:
            return steps == self.max_steps
        self._finished |= np.asarray(dones(), dtype=bool)
        if self._tail == "pause" and self._finished.any():
            self.active = ~self._finished
        return bool(self._finished.all())

    def mask(self, valid: np.ndarray) -> None:
        """Mark the steps that are not trained on."""
        if self._tail == "drop":
            valid[self.n_steps :] = False


class RolloutLoop:
    """Collects one rollout with a `Collector`, and calls the user's callback where SB3's loop would.

    One is made for each rollout. Call `collect`, then `close` once the values are complete, and then `end`.
    """

    def __init__(
        self,
        model: Model,
        env: VecEnv,
        callback: BaseCallback,
        buffer: Buffer,
        engines: EngineSelector,
        rule: StoppingRule,
        collector: Collector,
    ) -> None:
        self._model, self._callback, self._buffer = model, callback, buffer
        self._engines, self._rule, self._collector = engines, rule, collector
        self._has_callback = not is_idle(callback)
        self._locals = callback.locals if isinstance(callback.locals, Locals) else Locals()
        self._locals.update(
            {"self": model}, env=env, callback=callback, rollout_buffer=buffer, n_rollout_steps=rule.n_steps
        )

    def collect(self) -> bool:
        """Step until the rule says stop. Returns False if the callback stopped training."""
        model, collector, buffer = self._model, self._collector, self._buffer
        context = self._engines.context
        buffer.is_deferring, buffer.lacks_values = context.defers_values, not context.values_with_acting
        # Final observations wait for a batch to fill only if the values may. A device's are not counted on the host.
        most_waiting = context.chunk_size if context.defers_values else 0 if buffer.holds_tensors else 1
        is_unattended = not (self._has_callback or context.is_watched)

        def after_step() -> None:
            if len(buffer.truncations) >= most_waiting:
                bootstrap(buffer, self._engines)

        try:
            while True:
                redraws = model.use_sde and model.sde_sample_freq > 0
                if redraws and buffer.pos % model.sde_sample_freq == 0:
                    model.policy.reset_noise(buffer.n_envs)
                model.num_timesteps += collector.step(self._rule.active)
                if self._has_callback and not self._call_back():
                    return False
                if context.is_watched:
                    self._engines.follow_changes()
                collector.commit()
                after_step()
                if is_unattended:  # up to the next step at which the rule or gSDE has a say
                    free = self._rule.n_steps - buffer.pos
                    if (free := min(free, -buffer.pos % model.sde_sample_freq) if redraws else free) >= _FEWEST_AT_ONCE:
                        collector.run(free, after_step)
                if buffer.pos >= self._rule.n_steps and self._rule.stops_after(buffer.pos, collector.dones):
                    return True
        finally:
            buffer.is_deferring = False
            collector.finish()

    def close(self, last_values: Tensor) -> None:
        """Cut the buffer down to the steps that were taken, and mark those that are not trained on."""
        buffer, details = self._buffer, self._buffer.details
        details.last_values, details.last_dones = last_values, self._model._last_episode_starts
        buffer.close()
        if details.is_for_variant:
            details.stepped = torch.as_tensor(buffer.valid).clone()
        self._rule.mask(buffer.valid)
        self._collector.close()

    def end(self, last_values: Tensor) -> None:
        """Call `on_rollout_end` with the locals that SB3 has at that point, and log the rollout's size."""
        model, buffer = self._model, self._buffer
        if self._has_callback:
            values = last_values.to(self._engines.networks.device).reshape(-1, 1)
            actions = self._locals["actions"].reshape(buffer.n_envs, *(buffer.action_space.shape or (1,)))
            self._locals.update(values=values, actions=actions, n_steps=buffer.pos, done=self._collector.dones()[-1])
            self._callback.update_locals(self._locals)
        self._callback.on_rollout_end()
        ended = np.count_nonzero(model._last_episode_starts)
        model.logger.record("rollout/rows", buffer.pos)
        model.logger.record("rollout/cut_fraction", 1 - ended / buffer.n_envs)
        model.logger.record(
            "rollout/valid_fraction", int(quick_view(buffer.valid).sum()) / (buffer.pos * buffer.n_envs)
        )

    def _call_back(self) -> bool:
        self._locals.update(self._collector.locals())
        self._callback.update_locals(self._locals)
        return bool(self._callback.on_step())

"""A simulator as an ordinary SB3 `VecEnv`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from ppo_lab.envs.gaps import Gaps
from ppo_lab.envs.simulator.interface import Interface
from ppo_lab.envs.simulator.rsl_rl import Groups, RslRl
from ppo_lab.envs.simulator.running import RunningSimulator
from ppo_lab.envs.tensor.on_device import OnDeviceVecEnv
from ppo_lab.utils.trees import to_numpy


def from_rsl_rl(env: Any, *, actor: Groups = None, critic: Groups = None) -> "SimulatorVecEnv":
    """An SB3 `VecEnv` over an object with rsl_rl's `VecEnv` interface. `ppo_lab.PPO` trains on it on its device.

    If both networks see one group, the observation space is a `Box`. Otherwise it is a `Dict`.

    :param actor: the observation group that the actor sees, or several; by default "policy" or "actor"
    :param critic: the same for the critic; by default "critic" if there is one, and else the actor's
    """
    return SimulatorVecEnv(RslRl(env, actor, critic))


class SimulatorVecEnv(OnDeviceVecEnv):
    """`env` is the user's simulator."""

    batched: RunningSimulator

    def __init__(self, interface: Interface) -> None:
        self.display_name = f"The simulator {type(interface.simulator).__name__}"
        self.groups = interface.groups
        self.gaps = Gaps(interface.n) if interface.skips_steps else None
        running = RunningSimulator(interface)
        super().__init__(interface.simulator, running, interface.observation_space, interface.action_space)

    def reset(self) -> VecEnvObs:
        self.batched.reset(self._seeds[0], self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        if self.gaps is not None:
            self.gaps.note_reset(np.ones(self.num_envs, bool))
        return to_numpy(self.batched.observations)

    def step_wait(self) -> VecEnvStepReturn:
        outcome = super().step_wait()
        if self.gaps is not None:
            if self._last.stepped is not None:  # it may have been stepped on the device since our last step
                self.gaps.acting = to_numpy(self._last.stepped)
            self.gaps.note_step(outcome[2], to_numpy(self.batched.acting))
        return outcome

    def close(self) -> None:
        if callable(close := getattr(self.env, "close", None)):
            close()

    def has_whole_episodes(self) -> np.ndarray:
        """(n_envs,) booleans: where we have seen the start of the running episode."""
        return to_numpy(~self.batched.returns.isnan())

    def has_mask_method(self) -> bool:
        return self._offers_masks()

    def _offers_masks(self) -> bool:
        return self.batched.offered_masks() is not None

    def _call_mask_method(self) -> Sequence[Any]:
        return to_numpy(self.batched.action_masks())

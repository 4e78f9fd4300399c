"""The `VecEnv` interface of rsl_rl, which Isaac Lab, mjlab and MuJoCo Playground offer."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ppo_lab.envs.simulator.interface import NO_BOUND, Interface, Result, for_policy
from ppo_lab.utils.snapshots import RngState
from ppo_lab.utils.trees import Tree

Groups = str | Sequence[str] | None
_REQUIRED = ("num_envs", "num_actions", "get_observations", "step")


def resembles_rsl_rl(env: Any) -> bool:
    """Whether it has that interface, or so much of it that the user should hear what is missing."""
    if isinstance(env, gymnasium.Env) and not all(hasattr(env, name) for name in _REQUIRED):
        # Isaac Lab's are such, before their wrapper for rsl_rl.
        count = getattr(env.unwrapped, "num_envs", None)
        return isinstance(count, Integral) and int(count) > 1 and hasattr(env.unwrapped, "device")
    return hasattr(env, "get_observations") or hasattr(env, "num_envs")


class RslRl(Interface):
    """Observations come in named groups: as a `TensorDict`, or in the older form partly in the extras."""

    def __init__(self, simulator: Any, actor: Groups = None, critic: Groups = None) -> None:
        self.simulator, self._has_stepped = simulator, False
        if missing := [name for name in _REQUIRED if not hasattr(simulator, name)]:
            raise self.error(
                f"the attribute {' and '.join(missing)} of rsl_rl's VecEnv is missing. Isaac Lab's and mjlab's "
                "environments get that interface from their RslRlVecEnvWrapper"
            )
        self.n, actions = self._count("num_envs"), self._count("num_actions")
        self.action_space = spaces.Box(-NO_BOUND, NO_BOUND, (actions,), np.float32)
        found = self._current_groups()
        of_actor = self._chosen("actor", actor, found, [name for name in ("policy", "actor") if name in found][:1])
        of_critic = self._chosen("critic", critic, found, ["critic"] if "critic" in found else of_actor)
        self.groups = {"actor": of_actor, "critic": of_critic}
        self._spaces = {name: self._space_of(name, found[name]) for name in (*of_actor, *of_critic)}
        parts = [(name, for_policy(space)) for name, space in self._spaces.items()]
        self.observation_space = spaces.Dict(parts) if len(parts) > 1 else parts[0][1]
        declared = getattr(simulator, "device", None)
        self.device = found[of_actor[0]].device
        if declared is not None and str(torch.device(declared)) not in (str(self.device), self.device.type):
            raise self.error(f"device is {declared}, and the observations are on {self.device}")
        self.first_observations = self._observations("get_observations()", found)

    def reset(self, seed: int | None, options: Any) -> tuple[Tree, Tensor, Mapping[str, Any]]:
        """A new simulator is not reset, as in rsl_rl, so it keeps any `episode_length_buf` that it was given."""
        simulator = self.simulator
        if seed is not None and callable(getattr(simulator, "seed", None)):
            generators = RngState(self.device)  # it may seed these too, which the model's own seed has set
            simulator.seed(int(seed))
            generators.restore()
        if self._has_stepped and callable(getattr(simulator, "reset", None)):
            try:
                simulator.reset()
                self._has_stepped = False
            except NotImplementedError:  # the older interface demands the method, and rsl_rl never calls it
                pass
        observations = self._observations("get_observations()", self._current_groups())
        are_new = torch.full((self.n,), not self._has_stepped, device=self.device)
        if isinstance(lengths := getattr(simulator, "episode_length_buf", None), Tensor):
            are_new &= self.checked("episode_length_buf", lengths.to(self.device)) == 0
        return observations, are_new, {}

    def step(self, actions: Tensor) -> Result:
        self._has_stepped, names = True, ("observations", "rewards", "dones", "extras")
        observations, rewards, dones, extras = self.values("step", self.simulator.step(actions), *names)
        dones, time_outs, final = self.flags("dones", dones), extras.get("time_outs"), extras.get("final_obs")
        if final is not None:
            final = self._observations('extras["final_obs"]', self._groups('extras["final_obs"]', final, {}))
        return Result(
            self._observations(
                "the observations of step", self._groups("the observations of step", observations, extras)
            ),
            self.checked("rewards", rewards, floats=True),
            dones,
            torch.zeros_like(dones) if time_outs is None else self.flags('extras["time_outs"]', time_outs) & dones,
            final,
            {"log": extras.get("episode"), **extras},  # that was its name before rsl_rl 2
        )

    def _count(self, name: str) -> int:
        if not isinstance(value := getattr(self.simulator, name), Integral) or int(value) < 1:
            raise self.error(f"{name} must be a whole number of 1 or more, not {value!r}")
        return int(value)

    def _current_groups(self) -> dict[str, Any]:
        found = self.simulator.get_observations()
        if isinstance(found, (tuple, list, Tensor)):
            return self._groups("get_observations()", *self.values("get_observations", found, "observations", "extras"))
        return self._groups("get_observations()", found, {})

    def _groups(self, name: str, observations: Any, extras: Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(observations, Tensor):
            others = {key: each for key, each in extras.get("observations", {}).items() if each is not None}
            return others | {"policy": observations}
        if not hasattr(observations, "items"):
            raise self.error(f"{name} must be a TensorDict or a dict of tensors, not {type(observations).__name__}")
        return dict(observations.items())

    def _chosen(self, role: str, given: Groups, found: Mapping[str, Any], default: Sequence[str]) -> list[str]:
        names = list(default) if given is None else [given] if isinstance(given, str) else list(dict.fromkeys(given))
        if not names or not set(names) <= found.keys():
            lacking = " or ".join(repr(name) for name in names or ("policy", "actor") if name not in found)
            raise self.error(
                f"the {role} finds no observation group {lacking}. It has {', '.join(map(repr, found))}. Name the "
                "groups in ppo_lab.envs.from_rsl_rl(env, actor=..., critic=...)"
            )
        return names

    def _space_of(self, name: str, value: Any) -> spaces.Box:
        if not isinstance(value, Tensor) or value.ndim < 2:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise self.error(f"the group {name!r} must be one tensor of shape ({self.n}, ...), not {found}")
        is_image = value.dtype == torch.uint8 and value.ndim == 4
        shape = tuple(value.shape[1:])
        return spaces.Box(0, 255, shape, np.uint8) if is_image else spaces.Box(-np.inf, np.inf, shape, np.float32)

    def _observations(self, name: str, groups: Mapping[str, Any]) -> Tree:
        parts = {key: self.observed(f"{key!r} in {name}", groups.get(key), each) for key, each in self._spaces.items()}
        return parts if len(parts) > 1 else next(iter(parts.values()))

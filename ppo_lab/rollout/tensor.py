"""Collecting from environments on the device. The host only counts rows, unless someone asks it for more."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lab.core.devices import upload
from ppo_lab.core.engine import Team
from ppo_lab.core.settings import as_number
from ppo_lab.core.simulator import infos_of
from ppo_lab.core.trees import Tree, length, to_numpy, tree_map
from ppo_lab.rollout.finite import FiniteCheck, bad_number, first_bad
from ppo_lab.rollout.learner import Learner
from ppo_lab.rollout.locals import Later
from ppo_lab.rollout.rig import TensorRig
from ppo_lab.rollout.tensor_buffer import TensorBuffer
from ppo_lab.rollout.values import Valuer

# A rollout of 100,000 replicas can end as many episodes. An even sample of them is reported.
_MOST_EPISODES = 1000


class Episodes(NamedTuple):
    timesteps: list[int]
    envs: list[int]
    returns: list[float]
    lengths: list[int]


class TensorCollector:
    def __init__(
        self,
        learner: Learner,
        rig: TensorRig,
        buffer: TensorBuffer,
        team: Team,
        valuer: Valuer,
        report: Callable[[Episodes], None],
        check: FiniteCheck,
    ) -> None:
        self._check = check
        self._learner = learner
        self._rig = rig
        self._buffer = buffer
        self._team = team
        self._valuer = valuer
        self._report = report
        self._timesteps = [learner.num_timesteps]
        self._bootstrapped = 0
        valuer.more_truncations = self._truncations
        # At a reset, VecNormalize turns one infinity into NaN for every replica. This checks its raw input too.
        check.step(learner._last_obs, None, learner.num_timesteps)
        rig.start(learner._last_obs, learner._last_episode_starts)

    def step(self, active: np.ndarray | None) -> int:
        if active is not None and self._rig.active is not None:
            self._rig.active.copy_(upload(torch.from_numpy(active), self._rig.active.device))
        self._row = self._buffer.pos
        if self._team.roll(self._rig):
            self._valuer.acted(self._row, None)
        taken = self._buffer.n_envs if active is None else int(np.count_nonzero(active))
        self._timesteps.append(self._timesteps[-1] + taken)
        return taken

    def locals(self) -> dict[str, Any]:
        """Copies, made when read: the row is stored already, so edits belong in `on_rollout_end`."""
        rig, buffer, row = self._rig, self._buffer, self._row
        rig.simulator.save()  # an evaluation may want the normaliser as it is now

        def actions() -> Tensor:
            stored: Any = buffer.actions[row]
            space = self._learner.action_space
            return stored.view(-1, *space.shape).to(torch.float32 if hasattr(space, "low") else torch.int64)

        def values() -> Any:
            self._valuer.catch_up(row + 1)
            return torch.as_tensor(buffer.values[row, :, None]).clone()

        computed: dict[str, Callable[[], Any]] = {
            "actions": lambda: to_numpy(actions()),
            "clipped_actions": lambda: to_numpy(rig.within_bounds(actions())),
            "new_obs": lambda: to_numpy(rig.observations),
            "rewards": lambda: to_numpy(rig.last_step(row).rewards),
            "dones": lambda: to_numpy(rig.last_step(row).dones),
            "infos": lambda: infos_of(rig.last_step(row), 0.0),
            "obs_tensor": lambda: tree_map(
                lambda old, new: old.view_as(new).clone(), buffer.observations_between(row, row + 1), rig.observations
            ),
            "values": values,
            "log_probs": lambda: torch.as_tensor(buffer.log_probs[row]).clone(),
        }
        return {"n_steps": row} | {name: Later(compute) for name, compute in computed.items()}

    def commit(self) -> None:
        self._buffer.pos = self._row + 1

    def dones(self) -> np.ndarray:
        return to_numpy(self._rig.starts)

    def last_observations(self) -> Tree:
        return self._rig.observations

    def finish(self) -> None:
        """Bring the model and the wrappers up to date, and report the episodes that ended."""
        learner, rig = self._learner, self._rig
        rig.simulator.save()
        learner._last_obs, learner._last_episode_starts = to_numpy(rig.observations), self.dones()
        self._require_finite()
        ended = rig.episode_lengths[: len(self._timesteps) - 1].nonzero()
        if len(ended) > _MOST_EPISODES:
            ended = ended[torch.arange(_MOST_EPISODES, device=ended.device) * len(ended) // _MOST_EPISODES]
        rows, envs = ended.unbind(1)
        totals = (rig.episode_returns[rows, envs].tolist(), rig.episode_lengths[rows, envs].tolist())
        self._report(Episodes([self._timesteps[row + 1] for row in rows.tolist()], envs.tolist(), *totals))

    def _require_finite(self) -> None:
        """The steps ran without a look at their numbers. The earliest bad one is the cause of any others."""
        rows, rig = len(self._timesteps) - 1, self._rig
        observations, rewards = rig.stored(rows)
        last = tree_map(lambda leaf: leaf[None], rig.observations)
        # With the number of steps that had been taken when the first row of each arose.
        parts = [("observation", observations, 0), ("observation", last, rows), ("reward", rewards, 1)]
        found = [
            (first + bad[0][0], what, bad) for what, values, first in parts if (bad := first_bad(values, 2)) is not None
        ]
        for taken, what, ((_, env), value) in sorted(found, key=lambda each: each[:2]):
            error = bad_number(what, value, env, self._timesteps[taken])
            if what == "reward" or first_bad(self._buffer.log_probs[:rows]) is not None:
                raise error
            self._check.bad_observation(error)

    def _truncations(self) -> tuple[Tensor, Tensor, float, Tree] | None:
        start, self._bootstrapped = self._bootstrapped, self._buffer.pos
        if not self._rig.limit or start == self._buffer.pos:
            return None
        rows, envs, finals = self._rig.truncations(start, self._buffer.pos)
        if (bad := first_bad(finals)) is not None:
            [index], value = bad
            step = self._timesteps[int(rows[index]) + 1]
            self._check.bad_observation(bad_number("final observation", value, int(envs[index]), step))
        return (rows, envs, as_number(self._learner.gamma), finals) if length(finals) else None

"""A run's episodes.csv."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped, unwrap_vec_normalize

from ppo_lab.envs.arrays import reported_episode
from ppo_lab.runs.logs import EPISODE_COLUMNS

HEADER = ",".join(EPISODE_COLUMNS) + "\n"


class EpisodeLog:
    """Appends a line to episodes.csv for each finished episode, with its raw return.

    The return is the one that a monitor reports in `info`. Without a monitor, the rewards are added up here.
    """

    def __init__(self, path: Path, env: VecEnv, seconds: float = 0.0) -> None:
        self._file = path.open("ab")
        self.size = self._file.tell() or self._file.write(HEADER.encode())
        self._start = time.perf_counter() - seconds
        self._normalizer = unwrap_vec_normalize(env)
        self.adds_up_rewards = not reports_episodes(env)
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, dtype=np.int64)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A context whose time, such as an evaluation's, is not counted in `seconds`."""
        start = time.perf_counter()
        yield
        self._start += time.perf_counter() - start

    def observe(
        self,
        timesteps: int,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: Sequence[dict[str, Any]],
        stepped: np.ndarray | None,
    ) -> None:
        """Take one step's (n_envs,) outcome. `stepped` is the mask of a partial step."""
        if self.adds_up_rewards:
            self._returns += rewards if self._normalizer is None else self._normalizer.old_reward
            self._lengths += 1 if stepped is None else stepped
        if not np.count_nonzero(dones):
            return
        for env in np.flatnonzero(dones).tolist():
            if self.adds_up_rewards:
                episode = {"r": self._returns[env], "l": self._lengths[env]}
                self._returns[env] = self._lengths[env] = 0
            elif (episode := reported_episode(infos[env])) is None:  # type: ignore[assignment]
                continue  # a lost life in Atari, or an episode whose start was not seen
            self.write(timesteps, env, episode["r"], episode["l"])

    def write(self, timesteps: int, env: int, total: float, length: int) -> None:
        row = f"{timesteps},{env},{float(total):.9g},{int(length)},{self.seconds:.3f}\n"
        self.size += self._file.write(row.encode())

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def reports_episodes(env: VecEnv) -> bool:
    """Whether the environment puts each finished episode into `info["episode"]`."""
    try:
        return is_vecenv_wrapped(env, VecMonitor) or bool(env.env_is_wrapped(Monitor)[0])
    except (AttributeError, NotImplementedError, IndexError, TypeError):
        return False

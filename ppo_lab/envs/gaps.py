"""Environments in which not every slot acts at every step, and SB3's wrappers around them.

A slot is one of a `VecEnv`'s `num_envs`. It has a gap while a `VectorEnv` spends a step on resetting it, while its
agent is not in the game, and while it is another agent's turn.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecMonitor, VecNormalize

from ppo_lab.envs.arrays import Outcome
from ppo_lab.envs.normalization import observation_moments
from ppo_lab.envs.wrappers import frame_stacks, layers


class Gaps:
    """Says which slots count. Such an environment keeps one in its attribute `gaps`. The arrays are (n,) booleans."""

    acting: np.ndarray
    """The slots whose next action is used. The others' observations mean nothing."""
    stepped: np.ndarray
    """Those whose latest action was used."""
    completed: np.ndarray
    """Those for which the latest step returned the outcome of an action. Without turns, they are `stepped`."""
    episode_starts: np.ndarray
    """Those that have not acted in their episode yet."""

    def __init__(self, n: int, has_turns: bool = False) -> None:
        self.has_turns = has_turns
        self.note_reset(np.ones(n, bool))

    def note_reset(self, acting: np.ndarray) -> None:
        self.acting, self.episode_starts = acting, np.ones_like(acting)
        self.stepped = self.completed = np.zeros_like(acting)

    def note_step(self, dones: np.ndarray, acting: np.ndarray, completed: np.ndarray | None = None) -> None:
        self.stepped, self.acting = self.acting, acting
        self.completed = self.stepped if completed is None else completed
        self.episode_starts = dones | (self.episode_starts & ~self.stepped)


def gaps_of(env: VecEnv) -> Gaps | None:
    gaps = getattr(env.unwrapped, "gaps", None)
    return gaps if isinstance(gaps, Gaps) else None


def step_over_gaps(env: VecEnv, actions: Any) -> Outcome:
    """`env.step`, in which the wrappers that count or remember steps leave out the gaps."""
    if (gaps := gaps_of(env)) is None:
        return env.step(actions)
    with ExitStack() as stack:
        for layer in list(layers(env)):
            for kind, rule in _RULES.items():
                if isinstance(layer, kind):
                    stack.enter_context(rule(layer, gaps))
        return env.step(actions)


class _Overheard:
    """Stands in for the environments inside a wrapper, and calls `hook` with an outcome before the wrapper sees it."""

    def __init__(self, wrapper: Any, hook: Callable[[Outcome], None]) -> None:
        self._wrapper, self._inner, self._hook = wrapper, wrapper.venv, hook

    def __enter__(self) -> None:
        self._wrapper.venv = self

    def __exit__(self, *error: object) -> None:
        self._wrapper.venv = self._inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def step_wait(self) -> Outcome:
        self._hook(outcome := self._inner.step_wait())
        return outcome


@contextmanager
def _normalizing(env: VecNormalize, gaps: Gaps) -> Iterator[None]:
    """The wrapper only scales. Its statistics are updated here, from the slots that count."""

    def update(outcome: Outcome) -> None:
        observations, rewards, acting, completed = *outcome[:2], gaps.acting, gaps.completed
        if is_training and env.norm_obs and acting.any():
            for key, moments in observation_moments(env).items():
                moments.update((observations if key is None else observations[key])[acting])
        if is_training and completed.any():
            env.returns = np.where(completed, env.returns * env.gamma + rewards, env.returns)
            env.ret_rms.update(env.returns[completed])

    is_training, env.training = env.training, False
    try:
        with _Overheard(env, update):
            yield
    finally:
        env.training = is_training


@contextmanager
def _stacking(env: VecFrameStack, gaps: Gaps) -> Iterator[None]:
    """An episode's first observation finds an empty stack, and a slot that waits keeps its frames."""
    stacks, kept = frame_stacks(env), []

    def prepare(outcome: Outcome) -> None:
        for stack in stacks:
            frames = stack.stacked_obs = stack.stacked_obs.copy()  # the caller may still hold the old array
            frames[gaps.episode_starts & ~outcome[2]] = 0
            kept.append(frames[~gaps.acting])

    with _Overheard(env, prepare):
        yield
    for stack, frames in zip(stacks, kept, strict=False):
        stack.stacked_obs[~gaps.acting] = frames


def _monitoring(env: VecMonitor, gaps: Gaps) -> _Overheard:
    def uncount(outcome: Outcome) -> None:
        env.episode_lengths[~gaps.completed] -= 1

    return _Overheard(env, uncount)


_RULES: dict[type, Callable[[Any, Gaps], Any]] = {
    VecNormalize: _normalizing,
    VecFrameStack: _stacking,
    VecMonitor: _monitoring,
}

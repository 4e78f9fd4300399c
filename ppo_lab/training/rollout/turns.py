"""Rearranges the rollout of a turn-based game, so that each agent's transitions follow each other as in any other.

It is collected with one row for each move. An agent's action is in the row of its turn, and the reward in the row after
which its next turn comes, or its episode ends. Here each column is an agent, and an action's reward is its capital:

    a  .
    A  x        aA .
    b  X   ->   bB xX
    B  y

The last action, y, has no outcome yet. It is dropped, and its observation becomes the one that follows the rollout. The
columns are aligned at the end, where GAE starts, and are filled up with invalid rows.
"""

from typing import Any

import numpy as np
import torch

from ppo_lab.training.rollout.buffer import Buffer
from ppo_lab.training.rollout.details import Bootstraps
from ppo_lab.utils.trees import Inputs, take, tree_map


def join_turns(buffer: Buffer, acted: np.ndarray, completed: np.ndarray) -> None:
    """`acted` and `completed` are (steps, n_envs) booleans: the rows of the actions, and those of their outcomes."""
    details, envs = buffer.details, np.arange(buffer.n_envs)
    completed = completed & (acted.cumsum(0) > 0)  # any before is the outcome of the last rollout's dropped action
    counts = completed.sum(0)
    is_whole = acted & (acted.cumsum(0) <= counts)
    _end_at(buffer, *np.nonzero(acted & ~is_whole))
    rows = max(1, int(counts.max()))
    # A stable sort brings a column's marked rows to its end, in their order.
    of_actions, of_outcomes = (np.argsort(marks, axis=0, kind="stable")[-rows:] for marks in (is_whole, completed))
    is_filled = np.arange(rows)[:, None] >= rows - counts
    for name in ("observations", *buffer.fields):
        setattr(buffer, name, take(getattr(buffer, name), (of_outcomes if name == "rewards" else of_actions, envs)))
    buffer.valid &= is_filled
    buffer.rewards[~is_filled], buffer.episode_starts[~is_filled] = 0, True
    buffer.buffer_size = buffer.pos = rows
    details.infos = take(details.infos, (of_outcomes, envs))
    details.stepped = None if details.stepped is None else torch.as_tensor(is_filled)
    new_rows = completed.cumsum(0) - 1 + rows - counts
    details.final_observations = [
        (int(new_rows[step, env]), env, final)
        for step, env, final in details.final_observations
        if completed[step, env]
    ]
    if (cuts := details.joined_bootstraps(torch.device("cpu"))) is not None:
        kept, steps = (torch.as_tensor(each)[cuts.steps, cuts.envs] for each in (completed, new_rows))
        details.bootstraps = (
            [Bootstraps(*(take(each, kept) for each in cuts._replace(steps=steps)))] if kept.any() else []
        )


def _end_at(buffer: Buffer, steps: np.ndarray, envs: np.ndarray) -> None:
    """Make these rows the ones that follow the rollout."""
    details = buffer.details

    def replaced(last: Any, stored: np.ndarray) -> torch.Tensor:
        last = torch.as_tensor(last).clone()
        last[envs] = torch.as_tensor(stored[steps, envs]).to(last).reshape(-1, *last.shape[1:])
        return last

    stored: Any = buffer.observations
    if isinstance(details.last_inputs, Inputs):
        stored = Inputs(stored, None, buffer.lstm_states, buffer.episode_starts)
    details.last_inputs = tree_map(replaced, details.last_inputs, stored)
    details.last_values = replaced(details.last_values, buffer.values)
    details.last_dones = replaced(details.last_dones, buffer.episode_starts).numpy()

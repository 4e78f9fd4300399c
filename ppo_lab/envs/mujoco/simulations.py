"""The physics of several of Gymnasium's MuJoCo environments, in one `mujoco.batch.Batch`."""

import ctypes
import os
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any
from weakref import WeakSet

import mujoco
import numpy as np
from mujoco.batch import Batch

from ppo_lab.envs.mujoco.tasks import Task, Terms

# Gymnasium computes the contact forces after each step, with a function that the batch does not offer.
_FORCES = "cfrc_ext"


class Simulations:
    """Steps a task's copies. `load` takes a copy's state from Gymnasium's object, and `unload` gives it back.

    `qpos`, `qvel`, `ctrl` and each of the task's `fields` are attributes of shape (n, ...).
    """

    is_inherited = False
    """Whether it is from before a fork. Its threads are then gone, so it can no longer step."""

    def __init__(self, task: Task, envs: Sequence[Any], threads: int) -> None:
        """`envs` are without wrappers, and were all made with the same keywords."""
        self.task, self.threads, self._envs = task, threads, envs
        self.dt, self.body_id = envs[0].dt, cache(lambda name: envs[0].model.body(name).id)
        self._batch = batch = Batch(envs[0].model, len(envs), threads, persistent=True)
        _ALIVE.add(self)
        self.qpos, self.qvel, self.ctrl = map(batch.bind, ("qpos", "qvel", "ctrl"))
        # The batch's own arrays are read-only, and know nothing of a reset. So the tasks read copies.
        self._outputs = {name: batch.bind(name) for name in task.fields if name != _FORCES}
        self._fields = {name: np.stack([getattr(env.data, name) for env in envs]) for name in task.fields}
        vars(self).update(self._fields)
        self._is_ahead = np.zeros(len(envs), bool)  # whether Gymnasium's object lacks a copy's latest steps

    def load(self, index: int) -> None:
        env = self._envs[index]
        mujoco.mj_getState(env.model, env.data, self._batch.state[index], mujoco.mjtState.mjSTATE_INTEGRATION)
        for name, rows in self._fields.items():
            rows[index] = getattr(env.data, name)
        self._is_ahead[index] = False

    def unload(self, indices: Iterable[int]) -> None:
        for index in indices:
            if self._is_ahead[index]:
                env, self._is_ahead[index] = self._envs[index], False
                self._batch.get_data(index, env.data)
                mujoco.mj_rnePostConstraint(env.model, env.data)

    def step(self, actions: np.ndarray, mask: np.ndarray | None = None) -> tuple[np.ndarray, Terms]:
        """Step all copies, or those in `mask`. Returns the observations and the terms, of which only theirs count."""
        task, env, rows = self.task, self._envs[0], slice(None) if mask is None else mask
        before = task.before(self, env)
        self.ctrl[rows] = actions[rows]
        self._batch.step(mask, env.frame_skip)
        self._is_ahead[rows] = True
        for name, output in self._outputs.items():
            self._fields[name][rows] = output[rows]
        if _FORCES in self._fields:
            self.unload(range(len(self._envs)))
            self._fields[_FORCES][:] = [each.data.cfrc_ext for each in self._envs]
        return task.observe(self, env), task.terms(self, env, np.ascontiguousarray(actions), before)

    def infos(self, terms: Terms) -> list[dict[str, Any]]:
        """For the step that has just returned these terms."""
        return self.task.report(self, self._envs[0], terms)


def _after_fork() -> None:
    """Destroying a batch would wait for its threads for ever. So it gets a reference that outlasts even the exit."""
    for each in _ALIVE:
        each.is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each._batch))


_ALIVE: WeakSet[Simulations] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

"""The `VecEnv` of the `workers` backend."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.preprocessing import check_for_nested_spaces
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from ppo_lab.envs.arrays import copy_out, infos_from, layout
from ppo_lab.envs.factory import Env, is_sb3_monitor
from ppo_lab.envs.masks import METHOD, BackendWithMasks
from ppo_lab.envs.multiprocess.pool import WorkerPool
from ppo_lab.envs.multiprocess.transport import CALL, PARTIAL_STEP, STEP, SharedArrays
from ppo_lab.envs.registry import pickled_registry
from ppo_lab.errors import UsageError, WorkerError, describe
from ppo_lab.utils.cgroups import usable_cores


class WorkersVecEnv(BackendWithMasks):
    """Steps environments in worker processes, several in each. `factory` makes environment number i there."""

    def __init__(self, factory: Callable[[int], Env], n_envs: int, n_workers: int | None = None) -> None:
        if os.name != "posix":
            raise UsageError("The workers backend needs Linux or macOS. Use backend='sync'.")
        try:
            pickled = cloudpickle.dumps(factory)
        except Exception as error:
            raise UsageError(f"The environment cannot be sent to a worker: {describe(error)}") from error
        self.num_envs = n_envs
        self._is_partial = False
        self._has_mask_method: bool | None = None
        self._sent_masks: dict[int, Any] = {}  # by environment, for as long as they are current
        self._pool = WorkerPool(n_envs, min(n_workers or usable_cores(), n_envs))
        try:
            # An id travels as its spec. A factory may ask the registry for anything.
            registry = {} if isinstance(getattr(factory, "source", None), EnvSpec) else pickled_registry()
            made = self._call("make", None, pickled, registry, fatal=True)
            observation_space, action_space, metadata = made[0]
            _check_spaces([spaces[0] for spaces in made])
            self._shared = SharedArrays(self._pool.memory, n_envs, observation_space, action_space)
            self._pool.busy = self._shared.busy
            self._call("share", None, n_envs, fatal=True)
            super().__init__(n_envs, observation_space, action_space)
        except BaseException:
            self._pool.close()
            raise
        self.metadata = metadata

    def reset(self) -> VecEnvObs:
        self._was_reset, self._sent_masks = True, {}
        self.reset_infos = self._call("reset", None, self._seeds, self._options, fatal=True)
        self._reset_seeds()
        self._reset_options()
        return copy_out(self._shared.observations, self.observation_space)

    def step_async(self, actions: Any, mask: np.ndarray | None = None) -> None:
        pool = self._pool
        pool.discard_replies()
        shared, self._is_partial = self._shared, mask is not None
        self._sent_masks = {} if mask is None else {env: x for env, x in self._sent_masks.items() if not mask[env]}
        if mask is not None:
            shared.mask[:], shared.rewards[:], shared.dones[:] = mask, 0, False
        fits = isinstance(actions, np.ndarray) and actions.shape == shared.action_shape
        if fits and actions.dtype.kind in "biuf" and actions.itemsize <= 8:
            shared.actions(actions.dtype.char)[...] = actions
            message = (STEP if mask is None else PARTIAL_STEP) + actions.dtype.char.encode()
        else:
            message = CALL + cloudpickle.dumps(("step", (actions, mask is not None)))
        for worker in pool.workers:
            if mask is None or mask[worker.envs].any():
                pool.send(worker, message)

    def step_wait(self) -> VecEnvStepReturn:
        try:
            replies = self._pool.gather(fatal=True).values()
        except WorkerError:
            self._release()
            raise
        shared, events = self._shared, []
        for its_events, masks in filter(None, replies):
            events += its_events
            self._sent_masks |= masks
        dones, infos = shared.dones.copy(), infos_from(events, self.reset_infos)
        if not self._is_partial:
            self._note_infos(infos, dones)
        return copy_out(shared.observations, self.observation_space), shared.rewards.copy(), dones, infos

    def close(self) -> None:
        pool = self._pool
        try:
            if pool.close.alive and not any(worker.reply_pending for worker in pool.workers):
                self._call("close", None)  # however long it takes: an environment may be flushing a video
        finally:
            pool.close()
            self._release()

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode == "rgb_array":
            return self.env_method("render")
        warnings.warn(f"Images need the render mode rgb_array, not {self.render_mode}.", stacklevel=2)
        return [None] * self.num_envs

    def has_attr(self, attr_name: str) -> bool:
        return self._offers_masks() if attr_name == METHOD else all(self._call("has_attr", None, attr_name))

    def has_mask_method(self) -> bool:
        if self._has_mask_method is None:
            self._has_mask_method = all(self._call("has_attr", None, METHOD))
        return self._has_mask_method

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._call("get_attr", indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._has_mask_method, self._sent_masks = None, {}
        self._call("set_attr", indices, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        if self._answers(method_name, method_args, method_kwargs):
            return self._masks(indices)
        self._sent_masks = {}  # the call may change them
        return self._call("env_method", indices, method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._call("is_wrapped", indices, None if is_sb3_monitor(wrapper_class) else wrapper_class)

    def visit(self, function: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Call it with each environment's `chain_of` and that environment's arguments."""
        return self._call("visit", None, function, arguments)

    def _call_mask_method(self) -> Sequence[Any]:
        if len(self._sent_masks) < self.num_envs:
            self._sent_masks = dict(enumerate(self._call("action_masks", None)))
        return [self._sent_masks[env] for env in range(self.num_envs)]

    def _latest_observations(self) -> Mapping[Any, Any]:
        return self._shared.observations

    def _call(self, name: str, indices: VecEnvIndices, *args: Any, fatal: bool = False) -> list[Any]:
        wanted = [indices] if isinstance(indices, np.integer) else self._get_indices(indices)
        return self._pool.call(name, [range(self.num_envs)[index] for index in wanted], *args, fatal=fatal)

    def _release(self) -> None:
        """Drop our arrays on the shared memory, which unmaps it."""
        self._pool.busy = self._pool.busy.copy()
        vars(self).pop("_shared", None)


def _check_spaces(spaces: list[gymnasium.Space[Any]]) -> None:
    check_for_nested_spaces(spaces[0])
    shapes = [{key: part.shape for key, part in layout(space).items()} for space in spaces]
    if None in shapes[0].values():
        raise UsageError(f"Observations must have a fixed shape, and {spaces[0]} has none.")
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise UsageError(f"Environment {index} observes {spaces[index]}, and environment 0 {spaces[0]}.")
